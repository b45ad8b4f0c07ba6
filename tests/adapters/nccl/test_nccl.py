"""`NcclCommunicator`, on a simulation of CuPy's binding."""

import contextlib
import os
import signal
import sys
import warnings

import numpy as np
import pytest
from support.children import wait_until
from support.ranks import BRIEF, in_thread
from support.shortage import fail_once, no_threads, out_of_memory, refuse_a_lock
from support.simulator import gpu as simulator
from support.simulator.nccl import State
from support.staging import FEW, both_libraries, gpu_ranks, numbers, same, simulate

import tensorwire as tw
from tensorwire._base import threads
from tensorwire.cuda import NcclCommunicator


def with_nccl(comm, library="cupy", major=14):
    State.folder = comm.side.folder
    gpu = simulate("cupy", major)
    return gpu if library == "cupy" else simulate(library)


def connect(nccl, gpu):
    """After this, sends and receives only enqueue."""
    nccl.all_to_all(*([gpu.holding(numbers(1)) for _ in range(nccl.size)] for _ in "io"))
    nccl.barrier()


@pytest.mark.slow
@pytest.mark.parametrize("major", [13, 14])
@both_libraries
@gpu_ranks(2, torch=True)
def test_sends_are_ordered_with_their_streams(comm, library, major):
    gpu, other = with_nccl(comm, library, major), 1 - comm.rank
    ours, theirs = (numbers(24, rank).reshape(4, 6) for rank in (comm.rank, other))
    with NcclCommunicator(comm) as nccl:
        stream = gpu.stream()
        release = gpu.inner(stream).hold()
        x, out = gpu.holding(ours, stream), gpu.holding(np.zeros((6, 8), "float32"), stream)
        with nccl.group():
            nccl.recv(gpu.view(out, lambda a: a[:, ::2]), other, stream=stream)
            nccl.send(gpu.view(x, lambda a: a.T), other, stream=stream)
        del x
        gpu.inner().synchronize()  # Its memory would now be reused, if nothing held it.
        with pytest.raises(tw.TimeoutError, match="still running"):
            nccl.synchronize(timeout=BRIEF)
        release()
        gpu.inner(stream).synchronize()
        assert same(gpu.peek(out)[:, ::2], theirs.T) and not gpu.peek(out)[:, 1::2].any()

        out = gpu.holding(-ours)
        with nccl.group():
            nccl.recv(out, comm.rank)
            nccl.send(gpu.holding(ours), comm.rank)
        nccl.synchronize()
        assert gpu.holds(out, ours)
    assert State.ended == ["destroy"]
    with pytest.raises(tw.ClosedError):
        nccl.all_reduce(out)


@both_libraries
@gpu_ranks(3, torch=True)
def test_collectives(comm, library):
    gpu, rank = with_nccl(comm, library), comm.rank
    terms = np.stack([numbers(6, seed) % 9 for seed in range(3)])
    nccl = NcclCommunicator(comm)

    def result(call, start, *args):
        x = gpu.holding(start) if start.ndim < 3 else [gpu.holding(row[0]) for row in start]
        call(x, *args)
        nccl.synchronize()
        return np.stack([*map(gpu.peek, x)]) if isinstance(x, list) else gpu.peek(x)

    def mine():
        return gpu.holding(terms[rank])

    for op in "sum", "prod", "min", "max", "mean":
        assert same(result(nccl.all_reduce, terms[rank], op), getattr(terms, op)(0))
    total, zeros = terms.sum(0), np.zeros((3, 1, 6), "float32")
    assert same(result(nccl.reduce, terms[rank], 1), total if rank == 1 else terms[rank])
    assert same(result(nccl.broadcast, terms[rank], 2), terms[2])
    assert same(result(nccl.reduce_scatter, total[:2], mine()), total[2 * rank :][:2])
    assert same(result(nccl.all_gather, zeros[:, 0], mine()), terms)
    assert same(result(nccl.all_gather, zeros, mine()), terms)
    assert same(result(nccl.gather, zeros, mine(), 1), terms if rank == 1 else zeros[:, 0])
    assert same(result(nccl.scatter, zeros[0, 0], [*map(gpu.holding, terms)], 2), terms[rank])
    parts = [gpu.holding(terms[rank] + peer) for peer in range(3)]
    assert same(result(nccl.all_to_all, zeros, parts), terms + rank)
    assert same(result(nccl.all_reduce, terms[rank] * np.complex64(1j)), total * np.complex64(1j))
    assert same(result(nccl.all_reduce, terms[rank] > 4), (terms > 4).any(0))
    if library == "torch":
        halves = gpu.empty((6,), "bfloat16")
        gpu.write(halves, terms[rank])
        nccl.all_reduce(halves)
        nccl.barrier()
        assert same(gpu.peek(halves), total)
    comm.close()
    assert State.ended == ["destroy"]


@gpu_ranks(1)
def test_bad_arguments_enqueue_nothing(comm):
    gpu = with_nccl(comm)
    with pytest.raises(ValueError, match="no GPU 2"):
        NcclCommunicator(comm, 2)
    x, integers = gpu.holding(numbers(FEW)), gpu.holding(np.arange(FEW))
    with NcclCommunicator(comm) as nccl, NcclCommunicator(comm, 1) as elsewhere:
        State.call_error = "a call reached NCCL"
        expanded = gpu.view(x, lambda a: np.broadcast_to(a, (2, FEW)))
        for error, text, call in [
            (TypeError, "not ndarray", lambda: nccl.all_reduce(numbers(FEW))),
            (ValueError, "on GPU 0, but NCCL is on GPU 1", lambda: elsewhere.all_reduce(x)),
            (ValueError, "op must be", lambda: nccl.all_reduce(x, "xor")),
            (TypeError, "mean of int64", lambda: nccl.all_reduce(integers, "mean")),
            (ValueError, "expanded", lambda: nccl.all_reduce(expanded)),
            (ValueError, "not a rank", lambda: nccl.send(x, 1)),
            (ValueError, "group", lambda: nccl.send(x, 0)),
            (ValueError, "is not 1 times", lambda: nccl.all_gather(integers, x)),
            (ValueError, "each of 1 ranks", lambda: nccl.all_to_all([x, x], [x])),
            (TypeError, "stream must be", lambda: nccl.broadcast(x, stream="fast")),
        ]:
            with pytest.raises(error, match=text):
                call()
        with pytest.raises(KeyError), nccl.group():
            nccl.send(x, 0)
            raise KeyError
    assert State.ended == ["destroy", "destroy"]


@gpu_ranks(3, killed=(2,))
def test_a_death_aborts_a_waiting_receive(comm):
    gpu = with_nccl(comm)
    nccl = NcclCommunicator(comm)
    connect(nccl, gpu)
    if comm.rank == 1:  # Its watcher has had a shortage before.
        wait_until(refuse_a_lock("tensorwire-nccl").copy)
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        if comm.rank < 2:
            nccl.recv(out := gpu.holding(numbers(FEW)), 2)
        comm.side.meet()
        if comm.rank == 2:
            return
        if comm.rank == 0:
            comm.side.kill(2)
        gpu.inner().synchronize()
        for call in nccl.synchronize, lambda: nccl.send(out, 1 - comm.rank):
            with pytest.raises(tw.PeerLostError) as caught:
                call()
            assert caught.value.rank == 2
        nccl.close()
    assert State.ended == ["abort"] and "rank 2 was lost" in str(heard[0].message)


@pytest.mark.parametrize("call", ["recv", "all_reduce"])
@pytest.mark.parametrize("why", ["a loss", "Ctrl-C", "the timeout"])
@gpu_ranks(2)
def test_a_first_call_can_be_left_and_nccl_is_not_aborted_under_it(comm, why, call):
    gpu = with_nccl(comm)
    warnings.simplefilter("ignore")
    nccl, x = NcclCommunicator(comm), gpu.holding(numbers(FEW))
    if comm.rank == 1:
        if why == "a loss":
            comm.side.hear(0)
        else:
            wait_until(lambda: State.ended)  # It is told at once, even so.
        return nccl.abort()

    def once_it_is_inside():
        wait_until(lambda: State.inside)
        comm.side.tell(1) if why == "a loss" else os.kill(os.getpid(), signal.SIGINT)

    if why == "the timeout":
        nccl._session._members.timeout = BRIEF
    else:
        in_thread(once_it_is_inside)
    errors = {"a loss": tw.PeerLostError, "Ctrl-C": KeyboardInterrupt}
    with pytest.raises(errors.get(why, tw.TimeoutError)):
        nccl.recv(x, 1) if call == "recv" else nccl.all_reduce(x)
    with pytest.raises(tw.Error, match="NCCL was aborted"):
        nccl.send(x, 1)
    nccl.close()
    assert not (State.ended and State.inside)
    State.connect_error = "NCCL_ERROR_REMOTE"
    wait_until(lambda: State.ended)
    assert State.ended == ["abort"]


@both_libraries
@gpu_ranks(1, torch=True)
def test_a_graph_is_captured_while_earlier_calls_are_watched(comm, library):
    gpu, values = with_nccl(comm, library), numbers(FEW)
    late, capturing = gpu.stream(), gpu.stream()
    x, out = gpu.holding(values), gpu.holding(-values)
    gpu.inner().synchronize()
    with NcclCommunicator(comm) as nccl:
        release = gpu.inner(late).hold()
        nccl.all_reduce(x, stream=late)
        with gpu.inner(capturing).capture() as graph:
            nccl.all_gather(out, x, stream=capturing)
            looks = State.looks
            wait_until(lambda: State.looks > looks + 1 or State.ended)
        release()
        nccl.synchronize()
        del x
        gpu.inner().synchronize()  # Its memory would now be reused, if nothing held it.
        for work in graph:
            work()
        assert gpu.holds(out, values)
    assert State.ended == ["destroy"]


@gpu_ranks(1, torch=True)
def test_a_tensor_may_be_rebound_while_nccl_has_it(comm):
    gpu, values = with_nccl(comm, "torch"), numbers(FEW)
    x, out, stream = gpu.holding(values), gpu.holding(-values), gpu.stream()
    gpu.inner().synchronize()
    with NcclCommunicator(comm) as nccl:
        release = gpu.inner(stream).hold()
        nccl.all_gather(out, x, stream=stream)
        x.data = gpu.holding(0 * values)
        gpu.inner().synchronize()
        release()
    assert gpu.holds(out, values)


@pytest.mark.parametrize("kind", ["async_error", "call_error", "exception"])
@gpu_ranks(2)
def test_an_error_aborts_every_member(comm, kind):
    gpu = with_nccl(comm)
    warnings.simplefilter("ignore")
    x = gpu.holding(numbers(FEW))
    expected = (KeyError, "ours") if kind == "exception" else (tw.Error, "NCCL_ERROR_SYSTEM")
    error, text = expected if comm.rank == 0 else (tw.PeerLostError, "rank 0 was lost")
    with pytest.raises(error, match=text), NcclCommunicator(comm) as nccl:
        connect(nccl, gpu)
        nccl.recv(x, 1 - comm.rank)
        comm.side.meet()
        if comm.rank == 0 and kind == "exception":
            raise KeyError("ours")
        if comm.rank == 0:
            setattr(State, kind, "NCCL_ERROR_SYSTEM")
            nccl.recv(x, 1)
        nccl.synchronize()
    assert State.ended == ["abort"] and comm.all_gather(comm.rank) == [0, 1]


@pytest.mark.parametrize("kind", ["async_error", "call_error"])
@gpu_ranks(1)
def test_a_result_that_cupy_cannot_name_aborts_too(comm, kind):
    gpu = with_nccl(comm)
    warnings.simplefilter("ignore")
    with NcclCommunicator(comm) as nccl:
        gpu.inner().hold()
        setattr(State, kind, 8)
        with pytest.raises(tw.Error, match=r"aborted.*NCCL's result 8"):
            nccl.all_reduce(gpu.holding(numbers(FEW)))
            nccl.synchronize()
    assert State.ended == ["abort"]


@gpu_ranks(2)
def test_a_member_that_finishes_first_aborts_nobody(comm):
    gpu, values = with_nccl(comm), numbers(FEW)
    nccl = NcclCommunicator(comm)
    connect(nccl, gpu)
    closing = comm.side.folder / "closing"

    def tell_when_waiting():
        wait_until(lambda: comm._pending()[1])
        closing.touch()

    if comm.rank == 0:
        nccl.send(gpu.holding(values), 1)
        in_thread(tell_when_waiting)
        comm.close()
        return
    wait_until(lambda: closing.exists() or comm.lost)
    nccl.recv(out := gpu.holding(-values), 0)
    nccl.synchronize()
    nccl.close()
    assert gpu.holds(out, values) and State.ended == ["destroy"]


@gpu_ranks(2)
def test_a_start_that_fails_on_one_member_hangs_no_other(comm):
    with_nccl(comm)
    if comm.rank == 0:
        State.call_error = "NCCL_ERROR_INVALID_USAGE"
        with pytest.raises(tw.Error, match=r"INVALID_USAGE.*share a GPU"):
            NcclCommunicator(comm)
    else:
        State.starts.clear()
        with pytest.raises(tw.PeerLostError, match="rank 0"):
            NcclCommunicator(comm)


@gpu_ranks(2)
def test_a_first_call_that_gets_no_thread_can_be_repeated(comm):
    gpu = with_nccl(comm)
    with NcclCommunicator(comm) as nccl:
        x = gpu.holding(numbers(FEW) * comm.rank)
        gpu.inner().synchronize()
        for shortage in (out_of_memory(32), no_threads()) if comm.rank == 1 else ():
            with pytest.raises(MemoryError), shortage:
                nccl.send(x, 0)
        nccl.send(x, 0) if comm.rank == 1 else nccl.recv(x, 1)
        nccl.synchronize()
        assert gpu.holds(x, numbers(FEW))
    assert State.ended == ["destroy"]


@pytest.mark.parametrize("error", [RuntimeError, ValueError])
@gpu_ranks(1)
def test_a_handlers_error_as_a_first_call_begins_does_not_pass_for_a_call_never_made(comm, error):
    gpu = with_nccl(comm)
    nccl, start = NcclCommunicator(comm), threads.Daemon.start

    def start_and_raise(thread):
        start(thread)
        raise error("from a handler")

    threads.Daemon.start = start_and_raise
    x = gpu.holding(numbers(FEW))
    with pytest.raises(error, match="from a handler"):
        nccl.all_reduce(x)
    threads.Daemon.start = start
    with pytest.raises(tw.Error, match="NCCL was aborted"):
        nccl.all_reduce(x)
    nccl.close()


@gpu_ranks(1)
def test_nccl_is_aborted_if_it_cannot_be_watched(comm):
    with_nccl(comm)
    start = threads.Daemon.start

    def start_unless_watcher(thread):
        with no_threads() if thread.name == "tensorwire-nccl" else contextlib.nullcontext():
            start(thread)

    threads.Daemon.start = start_unless_watcher
    with pytest.raises(RuntimeError, match="new thread"):
        NcclCommunicator(comm)
    assert State.ended == ["abort"]


@gpu_ranks(1)
def test_a_shortage_does_not_hide_an_error_from_the_watcher(comm):
    with_nccl(comm)
    warnings.simplefilter("ignore")
    nccl = NcclCommunicator(comm)
    fail_once(nccl._session, "_error")
    State.async_error = "NCCL_ERROR_REMOTE"
    wait_until(lambda: State.ended)
    with pytest.raises(tw.Error, match="NCCL_ERROR_REMOTE"):
        nccl.synchronize()
    nccl.close()


@pytest.mark.parametrize("missing", ["CuPy", "a GPU", "the NCCL library"])
@gpu_ranks(1)
def test_it_says_what_is_missing(comm, missing):
    with_nccl(comm)
    if missing == "CuPy":
        sys.modules["cupy"] = None
    elif missing == "a GPU":
        simulator.COUNT = 0
    else:
        sys.modules["cupy.cuda.nccl"].available = False
    with pytest.raises(tw.Error if missing == "a GPU" else ImportError, match=missing):
        NcclCommunicator(comm)
