"""NCCL on a real GPU. Two ranks share it if there is only one."""

import warnings

import pytest

torch = pytest.importorskip("torch", reason="the GPU tests need torch with CUDA")

from system.gpu.tools import holds, join_torch, late, numbers, on_gpus, prepare_for_nccl  # noqa: E402

import tensorwire as tw  # noqa: E402
from tensorwire.cuda import NcclCommunicator  # noqa: E402

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("members", [1, 2])
@on_gpus(2)
def test_transfers_and_collectives(comm, members):
    if comm.rank >= members:
        return
    prepare_for_nccl(comm.rank, members)
    import cupy

    rank, other, stream = comm.rank, members - 1 - comm.rank, torch.cuda.Stream()
    terms = torch.stack([numbers(4096, seed) for seed in range(members)])
    with NcclCommunicator(comm.group(range(members))) as nccl:
        out = torch.zeros(64, 128).cuda()
        x = late(terms[rank].view(64, 64), stream)
        with nccl.group():
            nccl.recv(out[:, ::2], other, stream=stream)
            nccl.send(x.T, other, stream=stream)
        stream.synchronize()
        assert holds(out[:, ::2], terms[other].view(64, 64).T)

        for op, expected in ("sum", terms.sum(0)), ("min", terms.amin(0)), ("max", terms.amax(0)):
            nccl.all_reduce(x := late(terms[rank].bfloat16()), op)
            assert holds(x, expected.bfloat16())
        nccl.reduce(x := late(terms[rank]), 0, "mean")
        assert holds(x, terms.mean(0) if rank == 0 else terms[rank])
        nccl.broadcast(x := late(terms[rank]), members - 1)
        assert holds(x, terms[-1])
        nccl.all_gather(out := torch.zeros_like(terms).cuda(), late(terms[rank]))
        assert holds(out, terms)
        nccl.reduce_scatter(x, out)
        assert holds(x, members * terms[rank])
        nccl.all_to_all(list(out.zero_()), [late(terms[rank]) for _ in terms])
        assert holds(out, terms)

        nccl.all_reduce(array := cupy.asarray(terms[rank].numpy()))
        nccl.barrier()
        assert (array.get() == terms.sum(0).numpy()).all()


@on_gpus(2, killed=(1,))
def test_a_death_aborts_a_waiting_receive(comm):
    prepare_for_nccl(comm.rank, 2)
    nccl, x = NcclCommunicator(comm), numbers(4096).cuda()
    nccl.send(x, 0) if comm.rank == 1 else nccl.recv(x, 1)  # The first call connects them.
    nccl.barrier()
    if comm.rank == 1:
        comm.side.tell(0)
        return
    warnings.simplefilter("ignore")
    comm.side.hear(1)
    nccl.recv(x, 1)
    comm.side.kill(1)
    with pytest.raises(tw.Error, match="NCCL was aborted"):
        nccl.synchronize(timeout=30)
    nccl.close()


@on_gpus(2, joins=False)
def test_beside_torchs_nccl_and_as_nccl_communicator(side):
    from tensorwire.compat import NCCLCommunicator

    prepare_for_nccl(side.rank, 2)
    import cupy

    dist, rank = join_torch(side, "cpu:tensorwire,cuda:nccl"), side.rank
    terms = [numbers(4096, seed) for seed in range(2)]
    for x in terms[rank].clone(), terms[rank].cuda():
        dist.all_reduce(x)
        assert torch.equal(x.cpu(), terms[0] + terms[1])

    comm = NCCLCommunicator(rank, torch.cuda.current_device(), 2, "pipeline")
    stream, x = cupy.cuda.Stream(non_blocking=True), terms[rank].cuda()
    torch.cuda.synchronize()
    comm.send(x, dst=1, stream=stream) if rank == 0 else comm.recv(x, src=0, stream=stream)
    comm.all_reduce(x, stream=stream, op=cupy.cuda.nccl.NCCL_SUM)
    stream.synchronize()
    assert holds(x, 2 * terms[0])
    comm.close()
    dist.destroy_process_group()
