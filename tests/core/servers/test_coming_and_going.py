"""What a server and its clients can do, on every transport."""

import asyncio
import os
import signal
import threading

import numpy as np
import psutil
import pytest
from support.children import DEADLINE, free_port, wait_until
from support.ranks import BRIEF, KIB, LARGE, MIB, SMALL, in_thread, is_pattern, pattern, ranks
from support.stars import connect, listen, star, transport_of

import tensorwire as tw
from tensorwire import lowlevel


@star(4)
def test_requests_of_every_size_are_answered(comm):
    sizes = [0, SMALL, 4 * KIB, 20 * KIB, 300 * KIB, LARGE, 9 * MIB] * 2
    if comm.rank == 0:
        assert comm.peers == {1, 2, 3} and comm.size == 4
        for _ in range(3 * len(sizes)):
            request, status = comm.recv_from()
            comm.isend({"echo": request, "to": status.source}, status.source)
        assert comm.stats()["messages_received"] == 3 * len(sizes)
        assert comm.stats()["peers"][2]["bytes_received"] == sum(sizes)
        assert comm.transport(2) == transport_of(comm.side) and comm.hosts == (0, 0, 0, 0)
    else:
        assert comm.transport(0) == transport_of(comm.side) and comm.size == comm.rank + 1
        for nbytes in sizes:
            answer = comm.sendrecv(pattern(nbytes, comm.rank), 0, 0)
            assert answer["to"] == comm.rank and is_pattern(answer["echo"], nbytes, comm.rank)
        assert comm.stats()["messages_received"] == len(sizes)


@pytest.mark.parametrize("nbytes", [SMALL, 200 * KIB, LARGE])
@star(3)
def test_a_buffer_is_filled_from_any_client(comm, nbytes):
    if comm.rank > 0:
        return comm.send(pattern(nbytes, comm.rank), 0, 5)
    out = np.empty(nbytes, np.uint8)
    for _ in range(2):
        assert is_pattern(out, nbytes, comm.recv_into(out, tag=tw.ANY).source)


@ranks(1, joins=False)
def test_ranks_are_never_reused_and_what_arrived_stays(side):
    with listen() as server:
        waiting = server.irecv()
        with pytest.raises(tw.TimeoutError):
            server.recv(tag=1, timeout=BRIEF)
        for rank in range(1, 300):  # More than it remembers.
            with connect(server) as client:
                assert client.rank == rank and rank in server.peers
                client.send(rank, 0)
                client.send(-rank, 0, 1)
        wait_until(lambda: not server.peers)
        assert server.lost == set(range(1, 300))
        assert [waiting.wait(), *(server.recv() for _ in range(298))] == [*range(1, 300)]
        for rank in (1, 299):
            assert server.recv(rank, 1) == -rank
            for call in (server.recv, lambda rank: server.send(0, rank)):
                with pytest.raises(tw.PeerLostError) as caught:
                    call(rank)
                assert caught.value.rank == rank
        with pytest.raises(tw.TimeoutError, match="from rank 2 on tag 1"):
            server.recv(timeout=BRIEF)
        with pytest.raises(ValueError, match="ranks are 0 to 299"):
            server.send(0, 300)
        assert server.stats()["messages_received"] == 301
        assert len(server.stats()["peers"]) < 290


@ranks(1, joins=False)
def test_accept_gives_each_client_once_and_in_order(side):
    with listen() as server:
        with pytest.raises(tw.TimeoutError, match="waiting to accept a client"):
            server.accept(timeout=BRIEF)
        cancelled, first = server.iaccept(), server.iaccept()
        assert cancelled.cancel()
        connect(server).close()
        assert first.wait() == 1
        with connect(server), connect(server):
            assert server.probe(tw.ANY, tw.ANY) is None
            assert [server.accept(), server.accept()] == [2, 3]
        never = server.iaccept()
    with pytest.raises(tw.ClosedError):
        never.wait()


@ranks(1, joins=False, paths=["shm"])
def test_an_accept_that_is_given_up_too_late_leaves_its_client_for_the_next(side):
    with listen() as server:
        server.group([0]).close()
        request = server.iaccept()
        with connect(server):
            lowlevel.abandon(request)
            assert server.accept() == 1


@ranks(1, joins=False)
def test_a_client_may_start_first_and_outlive_its_server(side):
    address = f"tcp://127.0.0.1:{free_port()}"
    with pytest.raises(tw.TimeoutError, match=f"connecting to {address}.*refused"):
        tw.connect(address, timeout=BRIEF)
    for _ in range(2):
        early = in_thread(tw.connect, address, timeout=DEADLINE)
        with tw.listen(address) as server:
            server.send("last words", server.accept())
        with early.result() as client:
            assert client.rank == 1 and client.recv() == "last words"
            with pytest.raises(tw.PeerLostError, match="rank 0 was lost"):
                client.recv()
            assert client.lost == {0}


@star(3)
def test_groups_and_channels_work_at_both_ends(comm):
    for client in [1, 2] if comm.rank == 0 else [comm.rank]:
        with comm.group([0, client]) as pair:
            assert (pair.rank, pair.size, pair.hosts) == (min(comm.rank, 1), 2, (0, 0))
            for count in (3, MIB):
                assert (pair.all_reduce(np.full(count, comm.rank + 1.0)) == client + 2).all()
            assert pair.all_gather(comm.rank) == [0, client]
            pair.barrier()
        with tw.Channel(comm, client if comm.rank == 0 else 0) as channel:
            if comm.rank == 0:
                assert [*channel] == [client] * 20
            else:
                for _ in range(20):
                    channel.send(client)


@star(3)
def test_what_a_star_cannot_do_is_refused(comm):
    for call in (comm.barrier, comm.ibarrier, lambda: comm.all_reduce(np.ones(3)), comm.broadcast):
        with pytest.raises(ValueError, match=r"no collectives.*group\(\[0, k\]\)"):
            call()
    if comm.rank != 1:
        with pytest.raises(ValueError, match="one client"):
            comm.group([0, 1, 2])
    if comm.rank == 2:
        with pytest.raises(ValueError, match="talks only to its server"):
            comm.send(1, 1)
        with pytest.raises(ValueError, match="one client"):
            comm.group([1, 2])
    assert comm.sendrecv("to myself", comm.rank, comm.rank) == "to myself"


@ranks(1, joins=False)
def test_a_duplicate_takes_later_clients_and_has_its_own_tags(side):
    with listen() as server, connect(server) as early:
        sent_first = lowlevel.duplicate(early, "x")
        sent_first.send("early", 0)
        duplicate = lowlevel.duplicate(server, "x")
        with connect(server) as late, lowlevel.duplicate(late, "x") as other:
            other.send("late", 0)
            found = {duplicate.recv_from()[1].source for _ in range(2)}
            assert found == {1, 2} and server.probe() is None
            assert [duplicate.accept(), server.accept()] == [1, 1]
        duplicate.close()
        with connect(server) as too_late:
            for one in (sent_first, lowlevel.duplicate(too_late, "x")):
                with pytest.raises(tw.PeerLostError, match="closed this group"):
                    one.recv(0)


@ranks(1, joins=False)
def test_a_disconnected_client_learns_why(side):
    with listen() as server, connect(server) as client:
        server.disconnect(client.rank, "out of quota")
        assert server.peers == set()
        with pytest.raises(tw.PeerLostError, match="out of quota"):
            client.recv(0)
        with pytest.raises(ValueError, match="only a client"):
            server.disconnect(0)


@ranks(1, joins=False)
def test_both_ends_run_under_asyncio(side):
    address = f"tcp://127.0.0.1:{free_port()}"

    async def ask(number):
        async with await tw.aconnect(address, timeout=DEADLINE) as client:
            await client.isend(pattern(LARGE, number), 0)
            return is_pattern(await client.irecv(0), LARGE, number)

    async def answer(server, client):
        await server.isend(await server.irecv(client), client)

    async def main():
        # More than the loop's executor has threads, and all before the server.
        asking = asyncio.gather(*map(ask, range(12)))
        await asyncio.sleep(BRIEF)
        async with tw.listen(address) as server, asyncio.TaskGroup() as tasks:
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(server.irecv(tag=9), BRIEF)
            for _ in range(12):
                tasks.create_task(answer(server, await server.iaccept()))
        assert all(await asking)

    asyncio.run(main())


@ranks(1, joins=False, paths=["shm"])
def test_a_cancelled_aconnect_stops_trying(side):
    async def main():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(tw.aconnect(f"tcp://127.0.0.1:{free_port()}"), BRIEF)

    asyncio.run(main())
    wait_until(lambda: threading.active_count() == 1)


@ranks(2, joins=False)
def test_clients_leave_no_threads_descriptors_or_groups_behind(side):
    if side.rank == 1:
        address = side.hear(0)
        for count in (1, 40):
            clients = [tw.connect(address) for _ in range(count)]
            for client in clients:
                client.group([0, client.rank], "the server never makes it").close()
                assert client.sendrecv(client.rank, 0, 0) == -client.rank
            side.meet()
            side.meet()
            for client in clients:
                client.close()
            side.meet()
        return
    process, counts = psutil.Process(), []
    with listen() as server:
        side.tell(1, server.address)
        for count in (1, 40):
            for _ in range(count):
                rank = server.recv()
                server.send(-rank, rank)
            side.meet()
            counts.append(process.num_threads())
            side.meet()
            wait_until(lambda: server._occupancy()[0] == 0)
            if count == 1:
                descriptors = process.num_fds()
            side.meet()
        assert counts[0] == counts[1] and len(server._groups()) == 1
        wait_until(lambda: process.num_fds() <= descriptors)


@ranks(1, joins=False, paths=["shm"])
def test_parked_clients_are_heard_and_their_cells_are_freed(side):
    def resident_link_bytes():
        maps = psutil.Process().memory_maps(grouped=False)
        return sum(one.rss for one in maps if "tensorwire-link" in one.path)

    with listen() as server:
        clients = [connect(server) for _ in range(12)]
        for _ in range(3):
            for client in clients:
                with pytest.raises(tw.TimeoutError):
                    server.recv(timeout=0.005)
                client.send(pattern(400 * KIB, client.rank), 0)
                server.send(server.recv(), client.rank)
                assert is_pattern(client.recv(), 400 * KIB, client.rank)
            # Both ends' mappings are in this process.
            wait_until(lambda: resident_link_bytes() < 2 * 12 * 128 * KIB)
        for client in clients:
            client.close()


@ranks(1, joins=False)
def test_a_forked_child_can_be_a_client_and_does_not_hold_the_port(side):
    with listen() as server:
        if (pid := os.fork()) == 0:
            try:
                with connect(server) as client:
                    client.send(pattern(LARGE), 0)
                signal.pause()
            finally:
                os._exit(1)
        try:
            assert is_pattern(server.recv(), LARGE)
            server.close()
            tw.listen(server.address).close()
        finally:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
