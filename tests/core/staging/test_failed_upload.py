"""A `TorchCommunicator` receive through gloo, whose copy to the GPU fails."""

from datetime import timedelta

import pytest
from support.staging import gpu_ranks, simulate


@gpu_ranks(2, torch=True, joins=False)
def test_waiting_again_uploads_the_same_message(side):
    import torch
    import torch.distributed as dist

    from tensorwire.compat._torch_communicator import _Upload

    class FailsOnce:
        device, failed = torch.device("cuda", 0), False

        def detach(self):
            if not self.failed:
                self.failed = True
                raise MemoryError
            return out

    store = f"file://{side.folder}/torch"
    dist.init_process_group("cpu:gloo", store, timedelta(seconds=100), 2, side.rank)
    simulate("torch")
    if side.rank == 0:
        dist.send(torch.ones(4), 1)
        return
    out, carrier = torch.zeros(2, 4)
    upload = _Upload(dist.irecv(carrier, 0), FailsOnce(), carrier)
    with pytest.raises(MemoryError):
        upload.wait()
    assert upload.wait(timedelta(seconds=20)) and out.all()
