"""A value on a GPU keeps the promises that any other does."""

import gc
import os
import signal
import threading
import weakref

import numpy as np
import pytest
from support.children import wait_until
from support.ranks import BRIEF, NO_BUDGET, counter, ctrl_c_during
from support.simulator import gpu as simulator
from support.staging import FEW, MANY, TWO_PATHS, gpu_ranks, numbers, same, simulate

import tensorwire as tw

VALUES = numbers(MANY)


def held(gpu, values):
    """An array on a stream of its own, and what lets that stream go on to fill it."""
    stream = gpu.stream()
    release = gpu.inner(stream).hold()
    return gpu.holding(values, stream), stream, release


@gpu_ranks(2, paths=TWO_PATHS)
def test_a_late_stream_keeps_its_place_and_holds_up_nothing_else(comm):
    gpu = simulate()
    if comm.rank == 0:
        late, stream, release = held(gpu, VALUES)
        first = comm.isend(late, 1, stream=stream)
        comm.send("second", 1)
        comm.send(gpu.holding(-VALUES), 1, tag=1)
        comm.side.hear(1)
        assert not first.done()
        release()
        first.wait()
    else:
        first, second = comm.irecv(0), comm.irecv(0)
        assert second.wait() == "second" and gpu.holds(comm.recv(0, 1), -VALUES)
        assert not first.done()
        comm.side.tell(0)
        assert gpu.holds(first.wait(), VALUES)


@gpu_ranks(2, paths=TWO_PATHS)
def test_both_may_send_first(comm):
    gpu, other = simulate(), 1 - comm.rank
    comm.send(gpu.holding(numbers(MANY, comm.rank)), other)
    out = gpu.holding(VALUES * 0)
    comm.recv_into(out, other)
    assert gpu.holds(out, numbers(MANY, other))


@gpu_ranks(2, env=NO_BUDGET)
def test_a_small_send_is_buffered(comm):
    gpu = simulate()
    if comm.rank == 0:
        comm.send(gpu.holding(numbers(FEW)), 1)
    comm.side.meet()
    if comm.rank == 1:
        assert gpu.holds(comm.recv(0), numbers(FEW))


@gpu_ranks(1)
def test_a_misfit_leaves_the_buffer_and_the_message(comm):
    gpu = simulate()
    sending, out = comm.isend(gpu.holding(VALUES), 0), gpu.holding(numbers(MANY - 1, 5))
    with pytest.raises(tw.MismatchError, match=rf"float32 of shape \({MANY},\)") as caught:
        comm.recv_into(out, 0)
    assert caught.value.status.shape == (MANY,)
    assert gpu.holds(comm.recv(0), VALUES) and gpu.holds(out, numbers(MANY - 1, 5))
    sending.wait()


@gpu_ranks(2, paths=TWO_PATHS, env=NO_BUDGET)
def test_what_is_withdrawn_has_no_effect(comm):
    gpu = simulate()
    if comm.rank == 0:
        x = gpu.holding(-VALUES)
        with pytest.raises(tw.TimeoutError, match="withdrawn"):
            comm.send(x, 1, timeout=BRIEF)
        assert comm.isend(x, 1).cancel()
        ctrl_c_during(lambda: comm.send(x, 1))
        small, stream, release = held(gpu, numbers(FEW))
        with pytest.raises(tw.TimeoutError, match="earlier work on its GPU stream"):
            comm.send(small, 1, timeout=BRIEF, stream=stream)
        ctrl_c_during(lambda: comm.send(small, 1, stream=stream))
        release()
        comm.side.meet()
        comm.send(gpu.holding(VALUES), 1)
    else:
        out = gpu.holding(VALUES * 0)
        with pytest.raises(tw.TimeoutError):
            comm.recv_into(out, 0, 9, timeout=BRIEF)
        assert comm.irecv_into(out, 0, 9).cancel()
        comm.side.meet()
        assert gpu.holds(comm.recv(0), VALUES) and gpu.holds(out, VALUES * 0)


@gpu_ranks(1)
def test_a_receive_is_pending_until_its_upload_is_over(comm):
    gpu = simulate()
    out, stream, release = held(gpu, -VALUES)
    receive = comm.irecv_into(out, 0, stream=stream)
    comm.send(VALUES, 0)
    wait_until(lambda: counter(comm, "messages_received", 0) == 1)
    assert not receive.done() and not receive.cancel() and receive.status is None
    with pytest.raises(tw.TimeoutError, match="still running"):
        tw.wait_any([receive], BRIEF)
    release()
    assert receive.wait().nbytes == VALUES.nbytes and gpu.holds(out, VALUES)


@gpu_ranks(1)
def test_an_interrupted_upload_leaves_the_message(comm):
    gpu = simulate()
    comm.send(gpu.holding(numbers(FEW)), 0)
    release = gpu.inner().hold()
    ctrl_c_during(lambda: comm.recv(0))
    release()
    assert gpu.holds(comm.recv(0), numbers(FEW))


@gpu_ranks(2, paths=TWO_PATHS)
def test_the_copies_overlap_the_transfer(comm):
    """The first leaf is on the receiver's GPU while the second cannot leave the sender's."""
    gpu, first = simulate(), numbers(1 << 17)
    if comm.rank == 0:
        here = gpu.holding(first)
        simulator.current.device = 1
        there = gpu.holding(VALUES)
        comm.send(there, 1, tag=1)
        release = hold_own_stream(1)
        request = comm.isend([here, there], 1)
        comm.side.hear(1)
        release()
        request.wait()
    else:
        outs = [gpu.holding(-first), gpu.holding(-VALUES)]
        request = comm.irecv_into(outs, 0)
        comm.recv(0, 1)
        wait_until(lambda: gpu.holds(outs[0], first))
        assert not request.done()
        comm.side.tell(0)
        request.wait()
        assert gpu.holds(outs[1], VALUES)


def hold_own_stream(device):
    """Stop the stream that the product copies on."""
    streams = simulator.Stream.by_handle.values()
    (own,) = (one for one in streams if one.device == device and one.handle > 0)
    return own.hold()


@gpu_ranks(2, paths=TWO_PATHS, killed=(0,))
def test_a_sender_that_dies_half_way(comm):
    gpu, first = simulate(), numbers(1 << 17)
    if comm.rank == 0:
        here = gpu.holding(first)
        simulator.current.device = 1
        there = gpu.holding(VALUES)
        comm.send(there, 1, tag=1)
        hold_own_stream(1)
        comm.isend([here, there], 1)
        return
    outs = [gpu.holding(-first), gpu.holding(-VALUES)]
    request = comm.irecv_into(outs, 0)
    whole = comm.recv(0, 1)
    wait_until(lambda: gpu.holds(outs[0], first))
    comm.side.kill(0)
    with pytest.raises(tw.PeerLostError, match="partly written"):
        request.wait()
    assert gpu.holds(outs[1], -VALUES) and gpu.holds(comm.sendrecv(whole, 1, 1), VALUES)


@gpu_ranks(2, paths=TWO_PATHS, killed=(1,))
def test_a_receiver_that_dies_before_the_stream_is_ready(comm):
    if comm.rank == 1:
        comm.irecv(0)
        comm.send("posted", 0)
        return
    gpu = simulate()
    late, stream, _ = held(gpu, VALUES)
    comm.recv(1)
    request = comm.isend(late, 1, stream=stream)
    comm.side.kill(1)
    with pytest.raises(tw.PeerLostError):
        request.wait()


@gpu_ranks(2, paths=TWO_PATHS)
def test_closing_waits_for_a_dropped_send(comm):
    gpu = simulate()
    if comm.rank == 0:
        late, stream, release = held(gpu, VALUES)
        comm.isend(late, 1, stream=stream)
        del late
        threading.Timer(BRIEF, release).start()
        comm.close()
    else:
        assert gpu.holds(comm.recv(0), VALUES)


@gpu_ranks(1, joins=False)
def test_closing_gives_up_on_a_stream_that_never_ends(side):
    gpu, comm = simulate(), side.join(timeout=1)
    out, stream, _ = held(gpu, VALUES)
    receive = comm.irecv_into(out, 0, stream=stream)
    comm.send(VALUES, 0, timeout=None)
    wait_until(lambda: counter(comm, "messages_received", 0) == 1)
    comm.close()
    with pytest.raises(tw.ClosedError):
        receive.wait()
    with pytest.raises(tw.ClosedError):
        comm.isend(out, 0)


@gpu_ranks(1)
def test_arrays_are_let_go_afterwards(comm):
    gpu = simulate()
    arrays = [gpu.holding(VALUES) for _ in range(4)]
    tw.wait_all([comm.isend(arrays[0], 0), comm.irecv_into(arrays[1], 0)])
    assert comm.irecv_into(arrays[2], 0).cancel()
    with pytest.raises(TypeError):
        comm.isend([arrays[3], object()], 0)
    references = [weakref.ref(array) for array in arrays]
    del arrays
    wait_until(lambda: gc.collect() >= 0 and not any(one() for one in references))


@gpu_ranks(1, env=NO_BUDGET)
def test_a_failed_copy_raises_and_frees_its_pieces(comm):
    gpu = simulate()
    x, out = gpu.holding(VALUES), gpu.holding(-VALUES)
    simulator.faults.append(RuntimeError("an illegal memory access"))
    for _ in range(17):
        with pytest.raises(tw.Error, match=r"cannot send.*illegal memory access"):
            comm.send(x, 0)
    sending = comm.isend(VALUES, 0)
    with pytest.raises(tw.Error, match=r"cannot receive.*illegal memory access"):
        comm.recv_into(out, 0)
    sending.wait()
    simulator.faults.clear()
    assert gpu.holds(comm.sendrecv(x, 0, 0), VALUES)


@gpu_ranks(1, env=NO_BUDGET)
def test_a_crashed_kernel_raises_instead_of_hanging(comm):
    late, stream, _ = held(simulate(), VALUES)
    request = comm.isend(late, 0, stream=stream)
    simulator.kernel_error = 700
    with pytest.raises(tw.Error, match="CUDA error 700"):
        request.wait()


@gpu_ranks(2, paths=TWO_PATHS)
def test_a_send_that_breaks_off_is_a_loss_and_not_wrong_data(comm):
    if comm.rank == 1:
        out = np.zeros_like(VALUES)
        request = comm.irecv_into(out, 0)
        assert comm.recv(0, 1) == "offered"
        comm.send("matched", 0)
        with pytest.raises(tw.PeerLostError):
            request.wait()
        assert not out.any()
        return
    gpu = simulate()
    late, stream, release = held(gpu, VALUES)
    request = comm.isend(late, 1, stream=stream)
    comm.send("offered", 1, 1)
    comm.recv(1)
    simulator.faults.append(RuntimeError("an illegal memory access"))
    release()
    with pytest.raises(tw.Error, match="illegal memory access"):
        request.wait()


@gpu_ranks(1)
def test_a_forked_child_does_not_use_its_parents_thread(comm):
    gpu = simulate()
    assert gpu.holds(comm.sendrecv(gpu.holding(VALUES), 0, 0), VALUES)
    if (child := os.fork()) == 0:
        signal.alarm(60)
        from tensorwire._values.staging import worker

        ran = worker.run(lambda _: iter(()), None)
        os._exit(0 if ran else 1)
    assert os.waitpid(child, 0)[1] == 0
    assert same(comm.sendrecv(gpu.holding(VALUES), 0, 0, device="cpu"), VALUES)
