"""`tensorwire.autograd` with its layers on a real GPU."""

import copy

import pytest

torch = pytest.importorskip("torch", reason="the GPU tests need torch with CUDA")

from system.gpu.tools import LATE_CYCLES, on_gpus  # noqa: E402

from tensorwire import autograd  # noqa: E402

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("sent_from", ["cuda", "cpu"])
@on_gpus(2)
def test_there_and_back_in_one_backward_pass(comm, sent_from):
    torch.manual_seed(0)
    stages = [torch.nn.Linear(64, 64).double().cuda() for _ in range(3)]
    whole, batches = copy.deepcopy(stages), torch.randn(3, 8, 64).double().cuda()

    def through(stage, x):
        y = stage(x.cuda()).tanh()
        y.register_hook(lambda _: torch.cuda._sleep(LATE_CYCLES // 10))
        return y.to(sent_from)

    ends = []
    for x in batches:
        hidden = through(whole[0], x)
        through(whole[2], through(whole[1], hidden) + hidden).square().sum().backward()
        if comm.rank == 0:
            hidden = through(stages[0], x)
            ends.append(autograd.send(comm, hidden, 1, timeout=20))
            ends.append(through(stages[2], autograd.recv(comm, 1) + hidden).square().sum())
        else:
            ends.append(autograd.send(comm, through(stages[1], autograd.recv(comm)), 0, timeout=20))
    sum(ends).backward()
    for number in (1,) if comm.rank else (0, 2):
        torch.testing.assert_close(stages[number].weight.grad, whole[number].weight.grad)
