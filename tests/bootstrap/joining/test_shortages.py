"""A rank that is short of descriptors, threads or memory says so at once, and tells the others."""

import _thread
import errno
import gc
import os
import re
import resource
import socket
import threading
import time

import pytest
from support.children import DEADLINE, free_port, wait_until
from support.ranks import in_thread, ranks

import tensorwire as tw
from tensorwire import _core
from tensorwire._bootstrap import linking
from tensorwire._bootstrap.leader import Leader
from tensorwire._bootstrap.net import descriptors, handshake

SIZE = 5
BOTH = ("shm", "tcp")


def pretend_hard_limit(limit):
    """A real one could never be raised again. The soft limit is real, so the kernel enforces it."""
    _, real_hard = resource.prlimit(0, resource.RLIMIT_NOFILE)
    limit = limit or real_hard

    def set_limits(kind, limits):
        assert limits[0] <= limits[1] == limit
        resource.prlimit(0, kind, (limits[0], real_hard))

    resource.getrlimit = lambda kind: (resource.prlimit(0, kind)[0], limit)
    resource.setrlimit = set_limits
    set_limits(resource.RLIMIT_NOFILE, (limit, limit))


def url_of(side, kind):
    if kind == "file":
        return f"file://{side.folder}/store"
    if kind == "local":
        os.environ["TENSORWIRE_JOB"] = str(side.folder)
        return None
    if side.rank:
        return side.hear(0)
    url = f"tcp://127.0.0.1:{free_port()}"
    for peer in range(1, side.size):
        side.tell(peer, url)
    return url


def attempt(side, store, name, telling=DEADLINE / 4):
    """The error's text, or None. It leaves nothing open, even while the error is held."""
    before = descriptors.in_use()
    tw._bootstrap.joining.TELLING_S = tw._bootstrap.leader.TELLING_S = telling
    try:
        with tw.init(side.rank, side.size, store, name=name, timeout=DEADLINE / 3) as comm:
            assert comm.all_gather(comm.rank) == [*range(side.size)]
            side.meet()
    except tw.Error as error:
        wait_until(lambda: descriptors.in_use() == before)
        return str(error)
    return None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "short"), [("file", [0]), ("tcp", [2]), ("tcp", [0]), ("local", range(SIZE))]
)
@ranks(SIZE, paths=BOTH, joins=False)
def test_at_every_limit_all_ranks_join_or_all_name_the_shortage(side, kind, short):
    store = url_of(side, kind)
    assert attempt(side, store, "imports") is None
    gc.disable()
    outcomes = []
    for spare in range(10, 2 * SIZE + 10):
        used = descriptors.in_use()
        pretend_hard_limit(used + spare if side.rank in short else None)
        side.meet()
        outcomes.append(text := attempt(side, store, str(spare)))
        if text:
            found = re.search(r"rank (\d) in a job of size 5 needs up to (\d+) .*ulimit -n", text)
            assert found and int(found[1]) in short, text
            assert int(found[1]) != side.rank or int(found[2]) >= used + 2 * SIZE + 9
    failures = SIZE - 1 if side.path == "tcp" else 2 * (SIZE - 1)
    assert [text is None for text in outcomes] == [False] * failures + [True] * (10 - failures)


@pytest.mark.parametrize("kind", ["file", "tcp"])
@ranks(2, paths=["shm"], joins=False)
def test_a_rank_with_too_few_descriptors_to_reach_the_others_still_says_so(side, kind):
    store = f"file://{side.folder}/{side.rank}"
    if kind == "tcp":
        store = f"tcp://127.0.0.1:{free_port()}"
    for spare in range(10):
        pretend_hard_limit(descriptors.in_use() + spare)
        text = attempt(side, store, str(side.rank), telling=0.05)
        assert re.search(f"rank {side.rank} .* needs up to", text)
        pretend_hard_limit(None)


@ranks(SIZE, paths=BOTH, joins=False)
def test_a_soft_limit_is_raised(side):
    store = url_of(side, "tcp")
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    for spare in (0, 7, 14, 21):
        resource.setrlimit(resource.RLIMIT_NOFILE, (descriptors.in_use() + spare, hard))
        assert attempt(side, store, str(spare)) is None
        assert descriptors.limit() < 200


@ranks(1, paths=["shm"], joins=False)
def test_a_soft_limit_is_raised_for_all_threads_that_join_at_once(side):
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (descriptors.in_use() + 5, hard))
    store = tw.stores.MemoryStore()
    joins = [in_thread(tw.init, rank, 8, store, timeout=DEADLINE) for rank in range(8)]
    for comm in [join.result() for join in joins]:
        comm.close()


@pytest.mark.parametrize("short", [0, 1])
@ranks(3, paths=BOTH, joins=False)
def test_descriptors_that_run_out_in_the_middle_end_the_join(side, short):
    real_accept, real_fail = tw._bootstrap.net.sockets.accept, Leader._fail

    def refuse(listener):
        raise OSError(errno.EMFILE, "Too many open files")

    def fail_and_free_some(self, verdict):
        tw._bootstrap.net.sockets.accept = real_accept
        real_fail(self, verdict)

    handshake._HANDSHAKE_S = 0.05
    if side.rank == short:
        tw._bootstrap.net.sockets.accept, Leader._fail = refuse, fail_and_free_some
    text = attempt(side, url_of(side, "file"), "middle")
    assert f"rank {short} in a job of size 3 ran out of file descriptors" in text


@ranks(3, paths=BOTH, joins=False)
def test_a_rank_that_cannot_start_a_thread_is_named(side):
    if side.rank == 1:
        _thread.stack_size(1 << 46)
    assert "rank 1 cannot start a thread" in attempt(side, url_of(side, "tcp"), "threads")


@ranks(1, paths=["shm"], joins=False)
def test_a_store_that_cannot_start_its_thread_gives_its_port_back(side):
    _thread.stack_size(1 << 46)
    before = descriptors.in_use()
    with pytest.raises(tw.Error, match="cannot start a thread") as caught:
        tw.stores.TCPStore("127.0.0.1", 0, serve=True)
    assert descriptors.in_use() == before, caught


@pytest.mark.parametrize("step", ["engine", "rings", "last"])
@ranks(3, paths=BOTH, joins=False)
def test_a_rank_that_runs_out_of_memory_is_lost_while_it_still_holds_the_error(side, step):
    def fail(*_):
        raise MemoryError

    if side.rank == 1:
        places = {"engine": (_core, "Engine"), "last": (linking.cgroups, "cpu_quota")}
        places["rings"] = (_core, "create_link_memory") if side.path == "shm" else places["last"]
        setattr(*places[step], fail)
        before = descriptors.in_use()
        with pytest.raises(MemoryError) as caught:
            side.join()
        assert descriptors.in_use() == before, caught
        side.meet()
        return
    with pytest.raises(tw.PeerLostError) as caught, side.join() as comm:
        comm.recv(1)
    assert caught.value.rank == 1
    if side.path == "shm" and (step == "engine" or (step, side.rank) == ("rings", 2)):
        assert "rank 1 ran out of memory" in str(caught.value)
    side.meet()


@ranks(1, paths=["shm"], joins=False)
def test_a_served_store_idles_while_it_has_no_descriptor_and_then_goes_on(side):
    with tw.stores.TCPStore("127.0.0.1", 0, serve=True) as server, socket.socket() as caller:
        real, attempts, enough = tw._bootstrap.net.sockets.accept, [], threading.Event()

        def accept(listener):
            attempts.append(time.monotonic())
            if len(attempts) == 5:
                enough.set()
            return real(listener)

        tw._bootstrap.net.sockets.accept = accept
        pretend_hard_limit(3)
        caller.connect(("127.0.0.1", server.port))
        assert enough.wait(DEADLINE) and attempts[4] - attempts[0] >= 4 * handshake._RETRY_S
        pretend_hard_limit(None)
        with tw.stores.TCPStore("127.0.0.1", server.port) as client:
            client.set("key", b"value")
        assert server.get("key") == b"value"


@ranks(1, paths=["shm"], joins=False)
def test_spawn_raises_a_soft_limit_and_explains_a_hard_one(side):
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    import tensorwire._tools.launch.spawn_parent  # noqa: F401

    resource.setrlimit(resource.RLIMIT_NOFILE, (descriptors.in_use() + 3, hard))
    assert tw.spawn(lambda comm: comm.rank, 6, timeout=DEADLINE) == [*range(6)]
    pretend_hard_limit(descriptors.in_use() + 6)
    with pytest.raises(tw.Error, match=r"spawning 6 ranks needs up to \d+ file descriptors"):
        tw.spawn(print, 6)
