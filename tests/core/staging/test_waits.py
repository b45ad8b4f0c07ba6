"""Every wait is needed: with any one of them taken out, a check here fails."""

import sys

import numpy as np
import pytest
from support.staging import FEW, MANY, both_libraries, gpu_ranks, numbers, same, simulate

import tensorwire as tw
from tensorwire._core import EVERYTHING, Stage
from tensorwire._values.staging import worker
from tensorwire._values.staging.copying import Copier
from tensorwire._values.staging.operations import _Operation

VALUES = numbers(MANY)


def a_send_reads_after_earlier_work(comm, gpu):
    stream = gpu.stream()
    for values in numbers(FEW), VALUES:
        out = np.zeros_like(values)
        receive = comm.irecv_into(out, 0)
        comm.send(gpu.holding(values, stream), 0, stream=stream)
        receive.wait()
        assert same(out, values)
    gpu.use(stream)
    assert same(comm.sendrecv(gpu.holding(VALUES), 0, 0, device="cpu"), VALUES)


def a_receive_writes_after_earlier_work(comm, gpu):
    out = gpu.holding(-VALUES)
    tw.wait_all([comm.irecv_into(out, 0), comm.isend(VALUES, 0)])
    gpu.inner().synchronize()
    assert gpu.holds(out, VALUES)


def later_work_sees_what_was_received(comm, gpu):
    out = gpu.holding(-VALUES)
    gpu.inner().synchronize()
    receive = comm.irecv_into(out, 0)
    comm.send(gpu.holding(VALUES), 0, 1)  # Meanwhile the staging thread looks at the receive.
    comm.send(VALUES, 0)
    receive.wait()
    assert gpu.holds(out, VALUES)


def a_new_array_is_written_after_its_memory_is_free(comm, gpu):
    x = gpu.holding(VALUES)
    got = comm.sendrecv(x, 0, 0)
    gpu.inner().synchronize()
    assert gpu.holds(got, VALUES)


def an_array_in_flight_is_not_reused(comm, gpu):
    stream = gpu.stream()
    release = gpu.inner(stream).hold()
    x = gpu.holding(VALUES)
    gpu.inner().synchronize()
    comm.isend(x, 0, stream=stream)
    del x
    gpu.inner().synchronize()
    release()
    assert same(comm.recv(0, device="cpu"), VALUES)


def a_collective_runs_after_its_download(comm, gpu):
    x = gpu.holding(VALUES)
    (got,) = comm.all_gather(x)
    assert gpu.holds(got, VALUES)


CHECKS = [
    a_send_reads_after_earlier_work,
    a_receive_writes_after_earlier_work,
    later_work_sees_what_was_received,
    a_new_array_is_written_after_its_memory_is_free,
    an_array_in_flight_is_not_reused,
    a_collective_runs_after_its_download,
]


def do_nothing(real, *args):
    return ()


def take_downloads_for_done(retire, copier):
    if copier._under_way and copier._under_way[0].then:
        copier._under_way[0].is_done = lambda: True
    return retire(copier)


def take_uploads_but_the_last_for_done(retire, copier):
    if len(copier._under_way) > 1 and not copier._under_way[0].then:
        copier._under_way[0].is_done = lambda: True
    return retire(copier)


def forget_the_copies(drain, copier):
    copier._under_way.clear()
    return ()


def take_the_payload_for_arrived(until_arrived, copier, wanted, arrived, is_off):
    return until_arrived(copier, wanted, lambda: (wanted, False), is_off)


def publish_first(work, operation):
    while operation._staged.stage is Stage.NEW:
        yield worker.Wait.ENGINE
    operation._staged.publish(EVERYTHING)
    yield worker.Wait.ENGINE
    yield from work(operation)


def replace(owner, name, stand_in, caller=None):
    """Divert the calls of a function, or only those from `caller`, to `stand_in(real, *args)`."""
    real = getattr(owner, name)

    def divert(*args):
        is_chosen = caller in (None, sys._getframe(1).f_code.co_name)
        return stand_in(real, *args) if is_chosen else real(*args)

    setattr(owner, name, divert)


# The arguments of `replace`, and the check that must notice.
REMOVALS = {
    "earlier work, before a download": (
        (Copier, "after_earlier_work", do_nothing, "download"),
        a_send_reads_after_earlier_work,
    ),
    "earlier work, before an upload": (
        (Copier, "after_earlier_work", do_nothing, "upload"),
        a_receive_writes_after_earlier_work,
    ),
    "earlier work, before a new array is written": (
        (Copier, "mark_earlier_work", do_nothing, "land"),
        a_new_array_is_written_after_its_memory_is_free,
    ),
    "a piece's download": (
        (Copier, "_retire", take_downloads_for_done),
        a_send_reads_after_earlier_work,
    ),
    "a piece's upload, before the piece is used again": (
        (Copier, "_retire", take_uploads_but_the_last_for_done),
        later_work_sees_what_was_received,
    ),
    "the last download": (
        (Copier, "drain", forget_the_copies, "download"),
        a_send_reads_after_earlier_work,
    ),
    "the last upload": (
        (Copier, "drain", forget_the_copies, "upload"),
        later_work_sees_what_was_received,
    ),
    "the payload, before an upload": (
        (Copier, "_until_arrived", take_the_payload_for_arrived),
        later_work_sees_what_was_received,
    ),
    "the download, before the engine reads the mirror": (
        (_Operation, "work", publish_first),
        a_collective_runs_after_its_download,
    ),
    "a new array's upload": (
        (worker, "run", do_nothing, "land"),
        a_new_array_is_written_after_its_memory_is_free,
    ),
}


@both_libraries
@gpu_ranks(1, torch=True)
def test_every_check_passes(comm, library):
    gpu = simulate(library)
    for check in CHECKS:
        with comm.group([0]) as group:
            check(group, gpu)


@pytest.mark.parametrize("wait", REMOVALS)
@gpu_ranks(1)
def test_a_check_fails_without_the_wait_for(comm, wait):
    removal, check = REMOVALS[wait]
    replace(*removal)
    with pytest.raises(AssertionError):
        check(comm, simulate())
