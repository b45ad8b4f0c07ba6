"""Every wait is needed: with any one of them taken out of the source, a check here fails."""

from importlib.machinery import SourceFileLoader
from pathlib import Path

import numpy as np
import pytest
from support.staging import FEW, MANY, both_libraries, gpu_ranks, numbers, same, simulate

import tensorwire as tw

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

# The module, a passage of it, what takes its place, and the check that must notice.
REMOVALS = {
    "earlier work, before a download": (
        "copying",
        "leaves:\n            yield from self.after_earlier_work(is_off)",
        "leaves:",
        a_send_reads_after_earlier_work,
    ),
    "earlier work, before an upload": (
        "copying",
        "arrived, is_off)\n                yield from self.after_earlier_work(is_off)",
        "arrived, is_off)",
        a_receive_writes_after_earlier_work,
    ),
    "earlier work, before a new array is written": (
        "landing",
        "copier.mark_earlier_work()",
        "pass",
        a_new_array_is_written_after_its_memory_is_free,
    ),
    "a piece's download": (
        "copying",
        "if not copy.is_done():",
        "if not copy.then and not copy.is_done():",
        a_send_reads_after_earlier_work,
    ),
    "a piece's upload, before the piece is used again": (
        "copying",
        "if not copy.is_done():",
        "if (copy.then or len(self._under_way) == 1) and not copy.is_done():",
        later_work_sees_what_was_received,
    ),
    "the last download": (
        "copying",
        "yield Wait.TURN\n        yield from self.drain()",
        "yield Wait.TURN\n        self._under_way.clear()",
        a_send_reads_after_earlier_work,
    ),
    "the last upload": (
        "copying",
        "leaf.dense, leaf.gpu.own_stream())\n        yield from self.drain()",
        "leaf.dense, leaf.gpu.own_stream())\n        self._under_way.clear()",
        later_work_sees_what_was_received,
    ),
    "the payload, before an upload": (
        "copying",
        "if nbytes >= wanted or is_all or is_off():\n                return nbytes",
        "return wanted",
        later_work_sees_what_was_received,
    ),
    "the download, before the engine reads the mirror": (
        "operations",
        "is_collective()\n",
        "is_collective()\n        staged.publish(_EVERYTHING)\n        yield Wait.ENGINE\n",
        a_collective_runs_after_its_download,
    ),
    "a new array's upload": (
        "landing",
        "worker.run(job, None, copier.wind_down)",
        "pass",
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
    module, passage, replacement, check = REMOVALS[wait]
    path = Path(tw.__file__).parent / "_values/staging" / f"{module}.py"
    source, get_code = path.read_text(), SourceFileLoader.get_code
    assert source.count(passage) == 1
    changed = compile(source.replace(passage, replacement), path, "exec")
    SourceFileLoader.get_code = lambda loader, name: (
        changed if name == f"tensorwire._values.staging.{module}" else get_code(loader, name)
    )
    with pytest.raises(AssertionError):
        check(comm, simulate())
