"""A client that is slow, stopped, killed, floods or sends junk harms no other."""

import contextlib
import os
import resource
import socket
import time

import numpy as np
import psutil
import pytest
from support.children import wait_until
from support.ranks import BRIEF, KIB, LARGE, MIB, NO_BUDGET, in_thread, is_pattern, pattern, ranks
from support.stars import connect, listen, star

import tensorwire as tw
from tensorwire._bootstrap.net.hosts import split_endpoint

# With cross-memory attach, the server fetches a message without its sender.
NEEDS_SENDER = ["shm-no-attach", "tcp", "tls"]


def offer_and_stop(comm, count=1):
    """Client 1 offers, and the server stops it before any receive."""
    if comm.rank == 1:
        sends = [comm.isend(pattern(LARGE, number), 0) for number in range(count)]
        comm.side.tell(0)
        return sends
    comm.side.hear(1)
    wait_until(lambda: comm.stats()["unmatched"] == count)
    return comm.side.stopped(1)


def ask_when_told(comm, times=3):
    comm.side.hear(0)
    for number in range(times):
        assert comm.sendrecv(pattern(LARGE, 10 + number), 0, 0) == number


@pytest.mark.parametrize("into", [False, True])
@star(3, paths=NEEDS_SENDER, env=NO_BUDGET)
def test_a_client_that_stops_in_a_transfer_holds_up_nobody(comm, into):
    def receive(**options):
        if not into:
            return comm.recv_from(**options)
        return out, comm.recv_into(out, **options)

    out = np.zeros(LARGE, np.uint8)
    if comm.rank == 1:
        tw.wait_all(offer_and_stop(comm, 2))
    elif comm.rank == 2:
        ask_when_told(comm)
    else:
        with offer_and_stop(comm, 2):
            with pytest.raises(tw.TimeoutError):
                receive(timeout=BRIEF)
            assert not out.any()
            comm.side.tell(2)
            for number in range(3):
                value, status = receive()
                assert status.source == 2 and is_pattern(value, LARGE, 10 + number)
                comm.send(number, 2)
        for number in range(2):
            assert is_pattern(receive()[0], LARGE, number)


@star(3, paths=NEEDS_SENDER, env=NO_BUDGET)
def test_a_receive_that_has_begun_with_a_stopped_client_takes_another(comm):
    if comm.rank == 1:
        tw.wait_all(offer_and_stop(comm))
    elif comm.rank == 2:
        ask_when_told(comm, 1)
    else:
        with offer_and_stop(comm):
            request = comm.irecv()
            comm.side.tell(2)
            assert is_pattern(request.wait(), LARGE, 10)
            comm.send(0, 2)
        assert is_pattern(comm.recv(), LARGE, 0)


@star(3, paths=NEEDS_SENDER, env=NO_BUDGET, killed=[1])
def test_a_client_that_dies_in_a_transfer_fails_no_receive(comm):
    if comm.rank == 1:
        offer_and_stop(comm)
    elif comm.rank == 2:
        ask_when_told(comm, 2)
    else:
        with contextlib.suppress(ProcessLookupError), offer_and_stop(comm):
            first, second = (comm.irecv_into(np.empty(LARGE, np.uint8)) for _ in range(2))
            comm.side.tell(2)
            done = tw.wait_any([first, second])
            comm.side.kill(1)
        wait_until(lambda: comm.peers == {2})
        comm.send(0, done.wait().source)
        assert [status.source for status in tw.wait_all([first, second])] == [2, 2]
        comm.send(1, 2)


@star(2, paths=NEEDS_SENDER, env=NO_BUDGET, killed=[1])
def test_closing_does_not_wait_for_a_stopped_clients_request(comm):
    if comm.rank == 1:
        offer_and_stop(comm, 2)
        return
    with contextlib.suppress(ProcessLookupError), offer_and_stop(comm, 2):
        requests = [comm.irecv(), comm.irecv()]
        comm.timeout = None
        comm.close()
        comm.side.kill(1)
    for request in requests:
        with pytest.raises(tw.ClosedError):
            request.wait()


@star(2, paths=NEEDS_SENDER, env=NO_BUDGET)
def test_two_receives_of_a_stopped_clients_messages_both_time_out(comm):
    if comm.rank == 1:
        return tw.wait_all(offer_and_stop(comm, 2))
    with offer_and_stop(comm, 2):
        for receive in [in_thread(comm.recv, timeout=BRIEF) for _ in range(2)]:
            assert isinstance(receive.exception(), tw.TimeoutError)
    for number in range(2):
        assert is_pattern(comm.recv(), LARGE, number)


@star(2, paths=["shm"], env=NO_BUDGET)
def test_what_a_disconnected_client_was_writing_to_is_freed_once_it_has_noticed(comm):
    def mapped():
        return psutil.Process().memory_info().vms

    nbytes = 512 * MIB
    if comm.rank == 1:
        with contextlib.suppress(tw.PeerLostError):
            comm.send(np.zeros(nbytes, np.uint8), 0)
        return
    comm.probe(timeout=None)
    before, request = mapped(), comm.irecv()
    comm.disconnect(1)
    request.cancel()
    del request
    wait_until(lambda: mapped() < before + nbytes // 2)


@pytest.mark.parametrize("tag", [0, tw.ANY], ids=["one tag", "any tag"])
@star(3)
def test_clients_are_served_in_turn_and_a_flood_is_bounded(comm, tag):
    flood = 25_000  # Past its credit, and past what it may offer.
    if comm.rank == 1:
        sends = [comm.isend(number, 0) for number in range(flood)]
        comm.side.tell(0)
        tw.wait_all(sends)
    elif comm.rank == 2:
        comm.side.hear(0)
        for number in range(5):
            comm.send(-number, 0)
        comm.send("that is all", 0, 1)
    else:
        comm.side.hear(1)
        wait_until(lambda: comm.stats()["unmatched"] > 20_000)
        comm.side.tell(2)
        wait_until(lambda: comm.probe(2, 1))  # A call that waited would take offers in.
        comm.recv(2, 1)
        assert comm.stats()["unmatched"] < 21_000
        taken = [comm.recv_from(tag=tag) for _ in range(flood + 5)]
        assert [status.source for _, status in taken[:4]] == [1, 2, 1, 2]
        assert [value for value, status in taken if status.source == 1] == [*range(flood)]


@star(2)
def test_sends_that_are_held_back_can_be_cancelled_and_outlast_a_close(comm):
    if comm.rank == 1:
        sends = [comm.isend(number, 0) for number in range(25_000)]
        assert sends[-2].cancel()
        comm.side.tell(0)
        comm.close()
    else:
        comm.side.hear(1)
        assert [comm.recv(1) for _ in range(24_999)] == [*range(24_998), 24_999]


@star(3, env={"TENSORWIRE_BUDGET": "32MiB"})
def test_one_client_gets_a_quarter_of_the_budget(comm):
    if comm.rank == 1:
        tw.wait_all([comm.isend(pattern(3 * MIB + number), 0, 1) for number in range(12)])
    elif comm.rank == 2:
        comm.side.hear(0)
        comm.send(pattern(3 * MIB), 0, 1)  # Only taking it in lets the next one go.
        comm.send("next", 0)
    else:
        waiting = in_thread(comm.recv, 2)
        wait_until(lambda: comm.stats()["peers"][1]["taken_in"] == 2)
        comm.side.tell(2)
        assert waiting.result() == "next"
        assert comm.stats()["peers"][1]["taken_in"] == 2
        comm.recv(1, 1)
        waiting = in_thread(comm.recv, 0)
        wait_until(lambda: comm.stats()["peers"][1]["taken_in"] == 3)
        comm.send(None, 0)
        waiting.result()
        for number in range(1, 12):
            assert is_pattern(comm.recv(1, 1), 3 * MIB + number)
        assert is_pattern(comm.recv(2, 1), 3 * MIB)


@star(3)
def test_a_message_that_does_not_fit_takes_only_its_turn(comm):
    if comm.rank > 0:
        comm.side.hear(0)
        return comm.send("junk" if comm.rank == 1 else np.ones(3), 0)
    for client in (1, 2):
        comm.side.tell(client)
        comm.probe(client, timeout=None)
    with pytest.raises(tw.MismatchError):
        comm.recv_into(np.empty(3))
    assert comm.recv_into(np.empty(3)).source == 2


@ranks(1, joins=False)
def test_a_message_past_the_limit_is_refused_at_the_client(side):
    with listen(max_message_bytes=KIB) as server, connect(server) as client:
        for value in (pattern(KIB + 1), {"x": pattern(MIB)}):
            for send in (client.send, client.isend):
                with pytest.raises(ValueError, match="max_message_bytes is 1024"):
                    send(value, 0)
        with pytest.raises(ValueError, match="keys, numbers and shapes"):
            client.send({"k" * 16 * MIB: None}, 0)
        client.send(pattern(KIB), 0)
        assert is_pattern(server.recv(), KIB)
        # A collective's messages are not checked there, but here.
        ours, theirs = server.group([0, 1]), client.group([0, 1])
        theirs.ibroadcast(pattern(4 * KIB), 1)
        with pytest.raises(tw.PeerLostError, match="max_message_bytes"):
            ours.broadcast(None, 1)


@ranks(1, joins=False, env=NO_BUDGET)
def test_a_client_that_asks_and_never_receives_is_disconnected(side):
    with listen(max_backlog_bytes=5 * MIB) as server, connect(server) as deaf:
        for _ in range(30):
            deaf.send("more", 0)
        sends = [server.isend(pattern(LARGE), server.recv_from()[1].source) for _ in range(21)]
        for send in sends:
            with pytest.raises(tw.PeerLostError, match="max_backlog_bytes"):
                send.wait()
        with connect(server) as other:  # A burst that it did not ask for is no fault of its own.
            sends = [server.isend(pattern(LARGE), other.rank) for _ in range(30)]
            assert all(is_pattern(other.recv(0), LARGE) for _ in sends)
            tw.wait_all(sends)


@pytest.mark.slow
@ranks(1, joins=False, env=NO_BUDGET, paths=["shm"])
def test_a_client_that_stays_behind_and_takes_nothing_is_disconnected(side):
    with listen(max_backlog_bytes=MIB) as server, connect(server):
        began, update = time.monotonic(), pattern(LARGE)
        wait_until(lambda: server.isend(update, 1).done())
        assert server.lost == {1} and time.monotonic() - began >= 5


@ranks(1, joins=False, env={"TENSORWIRE_BUDGET": "32MiB"})
def test_what_clients_leave_behind_is_off_the_budget_and_can_be_discarded(side):
    with listen() as server, connect(server) as staying:
        staying.send("kept", 0, 1)
        waiting = in_thread(server.recv)
        with connect(server) as leaving:
            leaving.send(pattern(LARGE), 0, 1)
            leaving.group([0, 2], "never made").send(None, 0)
        wait_until(lambda: server._occupancy()[0] == 1)
        staying.send(None, 0)
        waiting.result()
        assert server.stats()["budget_used"] == 0 and server._occupancy()[1] > LARGE
        assert server.discard_leftovers() == 2 and server._occupancy()[1] == 0
        assert server.recv(tag=1) == "kept" and server.stats()["budget_used"] == 0


@ranks(1, joins=False)
def test_clients_past_the_limits_are_refused_until_there_is_room(side):
    with listen(max_clients=2, max_backlog_bytes=30 * KIB) as server:
        first, second = connect(server), connect(server)
        with pytest.raises(tw.Error, match="as many clients as its max_clients allows, 2"):
            connect(server)
        for client in (first, second):
            client.send(pattern(20 * KIB), 0)
            client.close()
        wait_until(lambda: server._occupancy()[0] == 0)
        with pytest.raises(tw.Error, match=r"left 40\.5 KiB of messages"):
            connect(server)
        server.recv()
        with connect(server) as third:
            assert third.rank == 3


@ranks(2, joins=False)
def test_a_server_without_descriptors_says_so_and_goes_on(side):
    if side.rank == 0:
        resource.setrlimit(resource.RLIMIT_NOFILE, (90, 90))
        with listen() as server:
            side.tell(1, server.address)
            server.send(server.recv(), 1)
            side.hear(1)
        return
    address, clients = side.hear(0), []
    with pytest.raises(tw.Error, match=r"no file descriptors left.*ulimit -n"):
        while len(clients) < 90:
            clients.append(tw.connect(address))
    assert clients[0].sendrecv("still here", 0, 0) == "still here"
    for client in clients:
        client.close()
    side.tell(0)


@ranks(1, joins=False)
def test_strangers_with_junk_or_nothing_get_no_rank(side):
    with listen() as server, contextlib.ExitStack() as stack:
        for junk in [b"", b"GET / HTTP/1.0\r\n\r\n", b"twcall", os.urandom(999)] * 20:
            stranger = socket.create_connection(split_endpoint(server.address))
            stack.enter_context(stranger).sendall(junk)
        with connect(server) as client:
            assert client.rank == 1 and server.peers == {1}
