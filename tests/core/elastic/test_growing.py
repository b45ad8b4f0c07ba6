"""`tw.join`, and jobs that admit newcomers."""

import errno
import gc
import os
import signal
import threading

import numpy as np
import psutil
import pytest
from support.children import DEADLINE, free_port, wait_until
from support.meshes import listening
from support.ranks import LARGE, ctrl_c_during, in_thread, is_pattern, pattern, ranks

import tensorwire as tw
from tensorwire import _core, lowlevel
from tensorwire._bootstrap import first_links
from tensorwire._bootstrap.elastic import admission, applicant

SHM = ("shm",)
BOTH = ("shm", "tcp")


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def store_of(side):
    return f"file://{side.folder}/store"


def begin(side, founders, store=None):
    store = store or store_of(side)
    if side.rank < founders:
        return tw.init(side.rank, founders, store, timeout=DEADLINE, elastic=True)
    return tw.join(store, timeout=DEADLINE)


def applicants(comm):
    return len(comm._world.standing.door.applicants())


def grown(comm, size):
    while comm.size < size:
        comm = comm.regroup()
    return comm


def check_works(comm, transport="shm"):
    assert not comm.lost and comm.hosts == (0,) * comm.size
    assert {comm.transport(rank) for rank in range(comm.size)} <= {"self", transport}
    for count in 1, 100_000:
        total = comm.all_reduce(np.full(count, comm.rank + 1.0))
        assert (total == sum(range(comm.size + 1))).all()
    for rank, part in enumerate(comm.all_to_all([pattern(LARGE, comm.rank)] * comm.size)):
        assert is_pattern(part, LARGE, rank)
    assert comm.regroup() is comm
    comm.barrier()


@pytest.mark.parametrize("founders", [1, 2])
@ranks(5, joins=False)
def test_all_that_wait_come_last(side, founders):
    with begin(side, founders) as first:
        if side.rank < founders:
            wait_until(lambda: applicants(first) == 5 - founders)
            pending = first.iall_reduce(np.ones(LARGE))
        else:
            assert (first.rank, first.size, first.all_gather("alone")) == (0, 1, ["alone"])
            first.send("to myself", 0) if side.rank % 2 else None
        comm = first.regroup()
        assert first.closed and comm.previous_ranks == (*range(founders), *[None] * (5 - founders))
        if side.rank < founders:
            assert comm.rank == side.rank and (pending.wait() == founders).all()
        elif side.rank % 2:
            assert first.recv() == "to myself"
        first.close()
        check_works(comm, "tcp" if side.over_tcp else "shm")
        reached = comm._world.links.reached
        assert len(reached) in ((0, 4) if side.path == "shm" else (0,))
    assert comm.closed


@ranks(4, killed=(0,), joins=False, paths=BOTH)
def test_one_call_replaces_rank_0_by_a_newcomer_that_waited(side):
    with begin(side, 3) as comm:
        if side.rank < 3:
            wait_until(lambda: applicants(comm))
            side.meet(without=[3])
        if side.rank == 0:
            die()
        comm = comm.regroup(min_size=3)
        assert comm.previous_ranks == (1, 2, None)
        check_works(comm, side.path)


@pytest.mark.parametrize("kind", ["launcher", "tcp"])
@ranks(4, killed=(0, 1), joins=False, paths=SHM)
def test_a_store_that_rank_0_served_outlives_every_founder(side, kind):
    if side.rank == 0:
        url = f"tcp://127.0.0.1:{free_port()}"
        for peer in 1, 2, 3:
            side.tell(peer, url)
    url = url if side.rank == 0 else side.hear(0)
    os.environ["TENSORWIRE_JOB" if kind == "launcher" else "TENSORWIRE_STORE"] = url
    if side.rank < 2:
        comm = tw.init(side.rank, 2, timeout=DEADLINE, elastic=True)
        comm.barrier()
    else:
        side.hear(side.rank - 1)
        comm = tw.join(timeout=DEADLINE).regroup()
    while side.rank < 3:
        if comm.rank == 0 and comm.size == 2 and side.rank < 2:
            die()
        if (comm := comm.regroup()).size == 1:
            side.tell(side.rank + 1)
            comm = grown(comm, 2)
            if side.rank == 2:
                break
    with comm:
        assert comm.all_gather(side.rank) == [2, 3]


@pytest.mark.parametrize("end", ["timeout", "ctrl-c", "close"])
@ranks(2, joins=False, paths=SHM)
def test_a_newcomer_that_gave_up_is_not_admitted(side, end):
    with begin(side, 1) as comm:
        if side.rank == 0:
            side.hear(1)
            wait_until(lambda: not applicants(comm))
            assert comm.regroup() is comm
            side.tell(1)
            check_works(grown(comm, 2))
            return

        def has_applied():
            under_way = comm._world.standing._applicant
            return under_way and "has its application" in under_way.holdup()

        if end == "timeout":
            with pytest.raises(tw.TimeoutError, match="waiting to join 'default'"):
                comm.regroup(timeout=0.3)
        elif end == "ctrl-c":
            ctrl_c_during(lambda: comm.regroup())
        else:
            waiting = in_thread(comm.regroup)
            wait_until(has_applied)
            comm.close()
            with pytest.raises(tw.ClosedError):
                waiting.result()
        side.tell(0)
        side.hear(0)
        with (begin(side, 1) if end == "close" else comm).regroup() as member:
            check_works(member)


def test_a_timeout_says_that_there_is_no_job(tmp_path):
    with (
        tw.join(f"file://{tmp_path}") as comm,
        pytest.raises(tw.TimeoutError, match="no elastic job"),
    ):
        comm.regroup(timeout=0.2)
    with pytest.raises(ValueError, match="no store to meet in"):
        tw.join()
    with tw.init(elastic=True) as alone:
        assert alone.regroup() is alone
    with pytest.raises(TypeError, match="elastic must be"):
        tw.init(elastic="no")


@ranks(2, joins=False, paths=SHM)
def test_all_founders_must_be_elastic(side):
    with pytest.raises(tw.Error, match="differ in elastic="):
        side.join(elastic=side.rank == 1)


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        pytest.param({"TENSORWIRE_SECRET": "b"}, "another secret", marks=pytest.mark.slow),
        ({"TENSORWIRE_ENCRYPT": "on"}, "TENSORWIRE_ENCRYPT on"),
        ({}, "another version"),
    ],
)
@ranks(2, joins=False, paths=SHM, env={"TENSORWIRE_SECRET": "a"})
def test_a_newcomer_that_does_not_fit_is_told_why(side, setting, cause):
    if side.rank == 1:
        os.environ.update(setting)
        applicant.PROTOCOL_VERSION += not setting
    with begin(side, 1) as comm:
        if side.rank == 1:
            with pytest.raises(tw.Error, match=f"the job refused this process.*{cause}"):
                comm.regroup()
            side.tell(0)
        while side.rank == 0 and not side.has_word(1, 0.01):
            assert comm.regroup() is comm


@ranks(4, killed=(2,), joins=False, paths=BOTH)
def test_a_newcomer_dies_as_it_is_admitted(side):
    if side.rank == 2:
        applicant.Applicant._admitted_by = lambda *_: die()
    with begin(side, 2) as comm:
        if side.rank < 2:
            wait_until(lambda: applicants(comm) == 2)
        comm = comm.regroup()
        assert comm.size == 4 and len(comm.lost) == 1
        with pytest.raises(tw.PeerLostError):
            comm.barrier()
        comm = comm.regroup()
        assert comm.all_gather(side.rank) == [0, 1, 3]
        check_works(comm, side.path)


@ranks(4, killed=(0,), joins=False, paths=BOTH)
def test_a_member_dies_before_it_calls_the_newcomers(side):
    if side.rank == 0:
        admission.link_newcomers = lambda *_: die()
    # So that only the doors can tell the newcomers in time.
    os.environ["TENSORWIRE_HOST_TIMEOUT"] = str(10 * DEADLINE)
    with begin(side, 2) as comm:
        if side.rank < 2:
            wait_until(lambda: applicants(comm) == 2)
        comm = comm.regroup()
        assert comm.previous_ranks == (0, 1, None, None)
        check_works(comm.regroup(), side.path)


@pytest.mark.slow
@ranks(2, joins=False, paths=SHM)
def test_a_stopped_newcomer_does_not_hold_up_the_job(side):
    with begin(side, 1) as comm:
        if side.rank == 0:
            wait_until(lambda: applicants(comm))
            with side.stopped(1):
                wait_until(lambda: not applicants(comm))
                assert comm.regroup() is comm
        check_works(grown(comm, 2))


def unix_listeners():
    connections = psutil.Process().net_connections("unix")
    return {
        one.laddr
        for one in connections
        if one.laddr and not one.laddr.startswith("@tensorwire-status")
    }


@pytest.mark.parametrize("elastic", [False, True])
@ranks(2, joins=False, paths=SHM)
def test_only_an_elastic_job_listens_and_only_on_this_host(side, elastic):
    before = psutil.Process().num_threads(), psutil.Process().num_fds()
    with side.join(elastic=elastic) as comm:
        assert comm.regroup() is comm
        if elastic:
            assert [host for host, _ in wait_until(listening)] == ["127.0.0.1"]
        else:
            assert not listening() and "tensorwire-door" not in str(threading.enumerate())
        side.meet()
    assert not listening()
    del comm
    gc.collect()
    wait_until(lambda: (psutil.Process().num_threads(), psutil.Process().num_fds()) == before)


@pytest.mark.slow
@ranks(2, joins=False, paths=BOTH)
def test_hundreds_of_newcomers_in_turn_leave_nothing_behind(side):
    """The engine forgets all but the last 256, whose messages can still be received."""

    def footprint():
        with open("/proc/self/maps") as maps:
            shared = maps.read().count("tensorwire-")
        return psutil.Process().num_fds(), psutil.Process().num_threads(), shared

    if side.rank == 1:
        for number in range(300):
            with begin(side, 1) as alone:
                alone.regroup().send(number, 0)
            side.hear(0)
        return
    with begin(side, 1) as comm:
        for number in range(300):
            pair = grown(comm, 2)
            wait_until(lambda pair=pair: pair.lost)
            comm = pair.regroup()
            assert comm.size == 1
            if number == 0:
                oldest = pair
                wait_until(lambda: "tensorwire-regroup" not in str(threading.enumerate()))
                first = footprint()
            else:
                assert pair.recv() == number
            side.tell(1)
        assert oldest.recv(1) == 0 and oldest.lost == {1} and oldest.stats()["peers"][1]["lost"]
        assert len(comm._waited()[0]) < 300
        wait_until(lambda: all(np.less_equal(footprint(), first)))


@ranks(3, joins=False, paths=SHM)
def test_a_member_keeps_its_id_and_nobody_inherits_it(side):
    if side.rank == 2:
        side.hear(1)
    with begin(side, 2) as first:
        if side.rank == 0:
            return
        comm = first.regroup()
        if side.rank == 1:
            side.tell(2)
        comm = grown(comm, 2)
        assert lowlevel.member_ids(comm) == (1, 2) and lowlevel.latest(first) is comm
        assert lowlevel.member_ids(comm.group([1, 0])) == (2, 1)
        assert not lowlevel.is_replaced(comm) and (side.rank == 2 or lowlevel.is_replaced(first))


@ranks(2, joins=False, paths=SHM)
def test_a_newcomer_that_nobody_could_link_does_not_go_on_alone(side):
    def short_of_descriptors(*_):
        raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))

    with begin(side, 1) as comm:
        if side.rank == 0:
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(_core, "create_link_memory", short_of_descriptors)
                comm = grown(comm, 2)
            assert comm.lost == {1}
            comm = comm.regroup()
        else:
            with pytest.raises(tw.Error, match="none of the job's members could link"):
                comm.regroup()
        side.meet()
        check_works(grown(comm, 2))


@ranks(3, killed=(1,), joins=False, paths=SHM)
def test_a_founder_that_dies_as_the_links_are_made_is_merely_lost(side):
    if side.rank == 1:
        first_links.connect = lambda *_: die()
    with begin(side, 3) as comm:
        comm = comm.regroup()
        assert comm.previous_ranks == (0, 2)
        check_works(comm)


def test_polling_a_store_that_blocks_takes_one_thread():
    class Blocking:
        released, set = threading.Event(), print

        def get(self, key):
            self.released.wait(DEADLINE)

    with tw.join(Blocking()) as comm:
        for _ in range(3):
            with pytest.raises(tw.TimeoutError):
                comm.regroup(timeout=0.01)
            wait_until(lambda: "tensorwire-regroup" not in str(threading.enumerate()))
        assert str(threading.enumerate()).count("tensorwire-join") == 1
        Blocking.released.set()


@ranks(2, joins=False, paths=BOTH)
def test_a_newcomer_that_wakes_after_it_was_given_up_does_not_go_on_alone(side):
    answer, complete = admission.Admission.answer, admission.Admission.complete

    def complete_impatiently(self, is_closed):
        in_thread(lambda: setattr(self, "_deadline", lowlevel.Deadline(side.hear(1))))
        return complete(self, is_closed)

    async def answer_late(*args):
        side.tell(0, 0)
        side.hear(0)
        await answer(*args)

    if side.rank == 0:
        admission.Admission.complete = complete_impatiently
    else:
        admission.Admission.answer = answer_late
    with begin(side, 1) as comm:
        if side.rank == 0:
            assert grown(comm, 2).lost == {1}
            side.tell(1)
        else:
            with pytest.raises(tw.Error, match="none of the job's members could link"):
                comm.regroup()
