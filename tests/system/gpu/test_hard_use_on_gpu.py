"""Chained collectives, graph captures, first calls and rebinding, on a real GPU."""

import ctypes
import warnings

import numpy as np
import pytest
from support.children import wait_until
from support.ranks import in_thread

torch = pytest.importorskip("torch", reason="the GPU tests need torch with CUDA")

from system.gpu.tools import (  # noqa: E402
    LATE_CYCLES,
    MANY,
    holds,
    join_torch,
    late,
    numbers,
    on_gpus,
    prepare_for_nccl,
)

import tensorwire as tw  # noqa: E402
from tensorwire.cuda import NcclCommunicator  # noqa: E402

pytestmark = pytest.mark.gpu


@on_gpus(2, joins=False)
def test_async_collectives_chain_and_a_coalesced_wait_covers_all(side):
    dist, values = join_torch(side, "tensorwire"), numbers(MANY)
    big, small = late(values), late(values[:4])
    with dist._coalescing_manager(async_ops=True) as coalesced:
        dist.all_reduce(big), dist.all_reduce(small)
    coalesced.wait()
    assert holds(big[-4:], 2 * values[-4:]) and holds(big, 2 * values)
    dist.group.WORLD.allreduce_coalesced([big, small]).get_future().wait()
    assert holds(big[-4:], 4 * values[-4:]) and holds(small, 4 * values[:4])

    x, both = late(values * side.rank), torch.zeros(2 * MANY).cuda()
    works = [
        dist.broadcast(x, 1, async_op=True),
        dist.all_reduce(x, async_op=True),
        dist.all_reduce(x[::2], async_op=True),
        dist.all_gather([both[:MANY], both[MANY:]], x, async_op=True),
    ]
    expected = 2 * values
    expected[::2] *= 2
    assert all(work.wait() for work in works) and holds(both, expected.repeat(2))
    dist.destroy_process_group()


@on_gpus(1)
def test_a_model_may_be_converted_while_it_is_sent(comm):
    model, stream = torch.nn.Linear(2048, 2048).cuda(), torch.cuda.Stream()
    expected = model.weight.detach().cpu()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(10 * LATE_CYCLES)
    request = comm.isend(model.weight, 0, stream=stream)
    model.half()
    others = [torch.full((2048, 2048), -1.0, device="cuda") for _ in range(4)]
    assert holds(comm.recv(0), expected) and request.wait() is None and len(others) == 4


@on_gpus(1)
def test_a_device_neutral_stream(comm):
    values, neutral = numbers(MANY), torch.Stream("cuda")
    with neutral:
        x = late(values, torch.cuda.current_stream())
    assert holds(comm.sendrecv(x, 0, 0, stream=neutral), values)


class Pinned:
    """Says kDLCUDAHost, as Paddle's pinned tensors do."""

    def __init__(self, values):
        self.array = values.pin_memory().numpy()

    def __dlpack_device__(self):
        return 3, 0

    def __dlpack__(self, **_):
        signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        pointer_in = signature(("PyCapsule_GetPointer", ctypes.pythonapi))
        capsule = self.array.__dlpack__()
        ctypes.c_int32.from_address(pointer_in(capsule, b"dltensor") + 8).value = 3
        return capsule


@on_gpus(1)
def test_pinned_dlpack_memory_is_host_memory(comm):
    values = numbers(4096)
    assert np.array_equal(comm.sendrecv(Pinned(values), 0, 0), values.numpy())
    request = comm.isend(late(values), 0)
    comm.recv_into(out := torch.zeros(4096).pin_memory(), 0)
    assert request.wait() is None and torch.equal(out, values)


@on_gpus(1)
def test_a_strided_copy_waits_for_no_other_stream_once_its_kernel_is_loaded(comm):
    values, busy = numbers(4096).view(64, 64), torch.cuda.Stream()
    x, out = values.cuda().T, torch.zeros(64, 128).cuda()[:, ::2]
    for is_first in True, False:
        with torch.cuda.stream(busy):
            torch.cuda._sleep(40 * LATE_CYCLES)
        tw.wait_all([comm.irecv_into(out, 0), comm.isend(x, 0)])
        assert is_first or not busy.query()
        busy.synchronize()
        assert holds(out, values.T)


@on_gpus(1)
def test_a_graph_is_captured_while_events_are_polled(comm):
    prepare_for_nccl(0, 1)
    values, graph = numbers(4096), torch.cuda.CUDAGraph()
    x, y, out, gathered = (values.cuda() * factor for factor in (1, 1, 0, 0))
    slow, capturing = torch.cuda.Stream(), torch.cuda.Stream()
    with NcclCommunicator(comm) as nccl:
        nccl.all_gather(gathered, y), comm.sendrecv(x, 0, 0), y.add_(0), torch.cuda.synchronize()
        with torch.cuda.stream(slow):
            torch.cuda._sleep(40 * LATE_CYCLES)
        nccl.all_reduce(x, stream=slow)
        requests = [comm.isend(x, 0, stream=slow), comm.irecv_into(out, 0, stream=slow)]
        with torch.cuda.stream(capturing):  # `torch.cuda.graph` would first wait for `slow`.
            graph.capture_begin()
            y.add_(1)
            nccl.all_gather(gathered, y, stream=capturing)
            with pytest.raises(ValueError, match="capturing a CUDA graph"):
                comm.isend(y, 0)
            tw.wait_all(requests)
            graph.capture_end()
        graph.replay(), graph.replay()
        assert holds(out, values) and holds(gathered, values + 2)
        del graph  # NCCL cannot close before the graphs that use it are gone.


@on_gpus(2, killed=(1,))
def test_a_death_ends_a_first_call_that_waits_for_its_peer(comm):
    prepare_for_nccl(comm.rank, 2)
    warnings.simplefilter("ignore")
    nccl, x = NcclCommunicator(comm), numbers(4096).cuda()
    if comm.rank == 1:
        comm.side.tell(0)
        return
    comm.side.hear(1)

    def kill_once_inside():
        wait_until(nccl._session._calling.locked)
        comm.side.kill(1)

    in_thread(kill_once_inside)
    with pytest.raises(tw.Error, match="NCCL was aborted"):
        nccl.recv(x, 1)
        nccl.synchronize(timeout=30)
    nccl.close()


@on_gpus(2)
def test_only_a_first_call_waits_for_its_peer(comm):
    prepare_for_nccl(comm.rank, 2)
    values = numbers(4096)
    x = values.cuda() * (1 - comm.rank)
    with NcclCommunicator(comm) as nccl:
        nccl.send(x, 1) if comm.rank == 0 else nccl.recv(x, 0)
        nccl.barrier()
        if comm.rank == 0:
            nccl.send(x.add_(1), 1)
        comm.side.meet()
        if comm.rank == 1:
            nccl.recv(x, 0)
        nccl.synchronize()
        assert holds(x, values + 1)
