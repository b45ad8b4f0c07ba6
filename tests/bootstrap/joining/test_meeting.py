"""Ranks find each other, whatever came before, and leave nothing open."""

import asyncio
import json
import os
import signal
import socket
import threading

import psutil
import pytest
from support.children import DEADLINE, Child, free_port, hear, tell, wait_until
from support.meshes import finish, join_and_greet, listening, meet, start

import tensorwire as tw
from tensorwire._bootstrap.joining import join
from tensorwire._bootstrap.peer_address import PeerAddress
from tensorwire.stores import FileStore, MemoryStore

LEADER_KEY = "tensorwire/default/leader"


@pytest.mark.parametrize("size", [1, 2, 3, 9])
@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_every_pair_gets_a_socket(size, transport):
    for rank, mesh in enumerate(meet(size, MemoryStore(), transport=transport)):
        assert mesh["unix"] == (set(range(size)) - {rank} if transport == "auto" else set())


@pytest.mark.parametrize("insists", range(4))
def test_a_pair_uses_tcp_if_either_asks(insists):
    store = MemoryStore()
    meshes = finish(
        [start(rank, 4, store, transport="tcp" if rank == insists else "auto") for rank in range(4)]
    )
    for rank, mesh in enumerate(meshes):
        assert mesh["unix"] == (set() if rank == insists else set(range(4)) - {rank, insists})


def test_names_keep_communicators_apart():
    store, names = MemoryStore(), ["", "a", "a/leader", "A", "ü \0", "\ud800"]
    meshes = finish([start(rank, 2, store, name=name) for rank in (0, 1) for name in names])
    assert len({mesh["job"] for mesh in meshes}) == len(names)


def test_joining_inside_a_running_event_loop():
    store = MemoryStore()
    other = start(1, 2, store)

    async def main():
        return join_and_greet(0, 2, store)

    assert asyncio.run(main())["job"] == other.result(DEADLINE)["job"]


@pytest.mark.slow
@pytest.mark.parametrize("store", ["launcher", "file", "tcp"])
def test_repeated_joins_leak_nothing(store, tmp_path):
    url = {"file": f"file://{tmp_path}", "tcp": f"tcp://127.0.0.1:{free_port()}"}.get(store)

    def cycle():
        jobs, usage = set(), set()
        for _ in range(100):
            jobs.add(join_and_greet(None, None, url)["job"])
            usage.add((len(os.listdir("/proc/self/fd")), threading.active_count()))
        return len(jobs), len(usage)

    assert tw.spawn(cycle, 3, timeout=DEADLINE) == [(100, 1)] * 3


@pytest.mark.slow
def test_64_ranks():
    meshes = tw.spawn(lambda: join_and_greet(None, None, None), 64, timeout=DEADLINE)
    assert [len(mesh["unix"]) for mesh in meshes] == [63] * 64


def address_at(listener):
    return json.dumps(PeerAddress(network=[listener.getsockname()]).to_message()).encode()


@pytest.mark.parametrize("stale", [b"", b"\xff\x00junk", b"[" * 100_000, b'{"id": 3}', None])
def test_what_an_earlier_job_left_does_no_harm(stale):
    store = MemoryStore()
    with socket.create_server(("127.0.0.1", 0)) as silent:
        store.set(LEADER_KEY, address_at(silent) if stale is None else stale)
        store.set("tensorwire/default/knock", stale or b"{}")
        members = [start(rank, 3, store) for rank in (1, 2)]
        if stale is None:
            silent.settimeout(DEADLINE)
            held = silent.accept()[0]  # A member now waits on a port that never answers.
        finish([*members, start(0, 3, store)])
        if stale is None:
            held.close()


def test_members_wait_for_a_replacement_of_a_killed_rank_0(tmp_path):
    url = f"file://{tmp_path}"
    doomed = Child(join_and_greet, 0, 3, url)
    try:
        early = start(1, 3, url)
        wait_until(lambda: FileStore(tmp_path).get(LEADER_KEY))
    finally:
        doomed.close()
    finish([early, start(2, 3, url), start(0, 3, url)])


def test_a_rank_that_timed_out_can_try_again():
    store = MemoryStore()
    leader = start(0, 3, store)
    with pytest.raises(tw.TimeoutError):
        join_and_greet(1, 3, store, timeout=0.2)
    finish([leader, start(1, 3, store), start(2, 3, store)])


def test_an_entry_that_is_wiped_is_put_back():
    store = MemoryStore()
    leader = start(0, 2, store)
    wait_until(lambda: store.get(LEADER_KEY))
    store.set(LEADER_KEY, b"")
    finish([leader, start(1, 2, store)])


@pytest.mark.parametrize("rank", [0, 1])
def test_ctrl_c_ends_a_join_and_damages_nothing(rank):
    url = f"tcp://127.0.0.1:{free_port()}"

    def interrupted():
        tell(psutil.Process().num_threads())
        try:
            join_and_greet(rank, 2, url, timeout=None)
        except KeyboardInterrupt:
            wait_until(lambda: threading.active_count() == 1)
            tell(psutil.Process().net_connections("tcp"))
        hear()
        return join_and_greet(rank, 2, url)

    child = Child(interrupted)
    try:
        idle = child.hear()
        wait_until(lambda: psutil.Process(child.pid).num_threads() > idle + (rank == 0))
        child.process.send_signal(signal.SIGINT)
        assert child.hear() == []
        child.tell()
        assert join_and_greet(1 - rank, 2, url)["job"] == child.result()["job"]
    finally:
        child.close()


def test_a_forked_child_keeps_no_socket():
    def fork_while_joined_and_joining():
        mesh = join(None, None, None, name="first", timeout=DEADLINE, transport="tcp")
        start(0, 2, f"tcp://127.0.0.1:{free_port()}")
        wait_until(lambda: len(listening()) == 2)
        if not (pid := os.fork()):
            os._exit(len(psutil.Process().net_connections("all")))
        assert os.waitpid(pid, 0)[1] == 0
        peer = mesh.sockets[1 - mesh.rank]
        peer.sendall(b"x")
        return peer.recv(1)

    assert tw.spawn(fork_while_joined_and_joining, 2, timeout=DEADLINE) == [b"x", b"x"]
