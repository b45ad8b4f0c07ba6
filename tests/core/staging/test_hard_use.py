"""Staging beside graph captures, rebinding, a shortage of memory, and exit."""

import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from support.children import DEADLINE, wait_until
from support.ranks import NO_BUDGET
from support.simulator import gpu as simulator
from support.staging import FEW, MANY, both_libraries, gpu_ranks, numbers, same, simulate

import tensorwire as tw

pytestmark = pytest.mark.slow
VALUES = numbers(MANY)


@both_libraries
@gpu_ranks(1, torch=True)
def test_a_transfer_goes_on_while_a_graph_is_captured(comm, library):
    gpu = simulate(library)
    x, out, capturing = gpu.holding(VALUES), gpu.holding(-VALUES), gpu.stream()
    release = gpu.inner().hold()
    requests = [comm.isend(x, 0), comm.irecv_into(out, 0)]
    with gpu.inner(capturing).capture():
        release()
        tw.wait_all(requests)
        for call in comm.isend, comm.irecv_into, comm.send:
            with pytest.raises(ValueError, match="capturing a CUDA graph"):
                call(x, 0, stream=capturing)
    assert gpu.holds(out, VALUES) and comm._pending()[1] == 0


@both_libraries
@gpu_ranks(1, torch=True)
def test_a_device_neutral_torch_stream(comm, library):
    import torch

    owner, values = simulate("torch"), numbers(FEW)
    gpu, stream = owner if library == "torch" else simulate(library), owner.stream()
    x = gpu.holding(values)
    gpu.inner().synchronize()
    release = owner.inner(stream).hold()
    with pytest.raises(tw.TimeoutError, match="earlier work on its GPU stream"):
        comm.send(x, 0, stream=stream.as_neutral(), timeout=0.05)
    release()
    assert gpu.holds(comm.sendrecv(x, 0, 0, stream=stream.as_neutral()), values)

    assert same(comm.sendrecv(values, 0, 0, stream=torch.Stream("cpu")), values)
    for wrong, text in (torch.Stream("cpu"), "cpu"), (torch.cuda.Stream(1).as_neutral(), "GPU 1"):
        with pytest.raises(ValueError, match=f"the stream is on .*{text}"):
            comm.isend(x, 0, stream=wrong)


@gpu_ranks(1, torch=True)
def test_tensors_may_be_rebound_while_their_copies_are_pending(comm):
    gpu = simulate("torch")
    x, out, stream = gpu.holding(VALUES), gpu.holding(-VALUES), gpu.stream()
    old_out, release = out.data, gpu.inner(stream).hold()
    gpu.inner().synchronize()
    requests = [comm.isend(x, 0, stream=stream), comm.irecv_into(out, 0, stream=stream)]
    x.data, out.data = gpu.holding(numbers(FEW)), gpu.holding(0 * VALUES)
    gpu.inner().synchronize()
    release()
    tw.wait_all(requests)
    assert gpu.holds(old_out, VALUES) and gpu.holds(out, 0 * VALUES)


def fail_each_call_once():
    """The first call that the staging thread makes from each of our lines finds no memory."""
    failed, source = set(), str(Path(tw.__file__).parent)

    def fail(frame, event, callee):
        if event == "c_call" and callee.__name__ in ("pop", "popleft"):  # They allocate nothing.
            return
        caller = frame if event == "c_call" else frame.f_back
        if event not in ("call", "c_call") or not caller.f_code.co_filename.startswith(source):
            return
        place = caller.f_code, caller.f_lineno
        if place not in failed and sys.exception() is None:
            failed.add(place)
            raise MemoryError

    def again_after(function):
        """Python removes a profiler that raises."""

        def wrapper(*args):
            sys.setprofile(fail)
            try:
                return function(*args)
            finally:
                sys.setprofile(None)

        return wrapper

    from tensorwire._values.staging import worker

    worker._Worker._take_turns = again_after(worker._Worker._take_turns)
    return failed


@gpu_ranks(2, env=NO_BUDGET)
def test_a_passing_shortage_anywhere_in_the_staging_thread_loses_nothing(comm):
    from tensorwire._values.staging import copying

    gpu, other, failed = simulate(), 1 - comm.rank, fail_each_call_once()
    for _ in range(2):
        failed.clear()
        x, whole = gpu.holding(VALUES), gpu.holding(VALUES.repeat(2) * 0)
        out = gpu.view(whole, lambda a: a[::2])
        tw.wait_all([comm.irecv_into(out, other), comm.isend(x, other)])
        comm.iall_reduce(out)
        assert gpu.holds(comm.all_reduce(out), 4 * VALUES)
        comm.send(gpu.holding(numbers(FEW)), other)
        assert gpu.holds(comm.recv(other), numbers(FEW)) and len(failed) > 40
    assert [len(pool) for pool in copying._pools.values()] == [copying.PIECES]


@gpu_ranks(1, env=NO_BUDGET)
def test_a_shortage_that_lasts_fails_the_call_and_not_the_thread(comm):
    from tensorwire._values.staging import worker

    gpu, worker._SHORTAGE_SECONDS = simulate(), 0.3
    x = gpu.holding(VALUES)
    simulator.faults.append(MemoryError())
    with pytest.raises(tw.Error, match="MemoryError"):
        comm.send(x, 0)
    simulator.faults.clear()
    assert gpu.holds(comm.sendrecv(x, 0, 0), VALUES)


def leave_with_a_send_under_way(store):
    """Its stream gets there only once the process has begun to close."""
    gpu, comm = simulate(), tw.init(0, 2, store)
    release = gpu.inner().hold()
    comm.isend(gpu.holding(VALUES), 1)
    comm.iall_reduce(gpu.holding(VALUES))
    threading.Thread(
        target=lambda: (wait_until(lambda: comm.closed), release()), daemon=True
    ).start()


@pytest.mark.parametrize("how", ["a script", "a multiprocessing child"])
def test_exit_delivers_staged_calls(tmp_path, how):
    store = f"file://{tmp_path}/store"
    script = f"""if True:
        import multiprocessing, sys
        from core.staging.test_hard_use import leave_with_a_send_under_way as leave
        if {how == "a script"}:
            leave({store!r})
        else:
            child = multiprocessing.get_context("fork").Process(target=leave, args=[{store!r}])
            child.start(), child.join(), sys.exit(child.exitcode)
    """
    tests = Path(__file__).parents[2]
    with subprocess.Popen([sys.executable, "-c", script], cwd=tests, process_group=0) as sender:
        try:
            with tw.init(1, 2, store, timeout=DEADLINE) as comm:
                assert same(comm.recv(0, device="cpu"), VALUES)
                assert same(comm.all_reduce(VALUES.copy()), 2 * VALUES)
            assert sender.wait(DEADLINE) == 0
        finally:
            if sender.poll() is None:
                os.killpg(sender.pid, signal.SIGKILL)
