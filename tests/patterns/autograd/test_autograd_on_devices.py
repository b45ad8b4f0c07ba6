"""Layers on a device, whose backward nodes torch runs on a thread of that device's own.

A device written in Python stands in for CUDA. The engine and its threads are the real ones.
"""

import threading
import time

import pytest
import torch
from support.ranks import in_thread, ranks
from torch.utils.checkpoint import checkpoint

from tensorwire import autograd

THREADS = []  # Where the device's nodes ran.


class OnDevice(torch.Tensor):
    @staticmethod
    def __new__(cls, values):
        made = cls._make_wrapper_subclass(cls, values.shape, dtype=values.dtype, device="stub:0")
        made.values_ = values
        return made

    @classmethod
    def __torch_dispatch__(cls, function, types, arguments=(), keywords=None):
        plain = [one.values_ if isinstance(one, cls) else one for one in arguments]
        return cls(function(*plain, **(keywords or {})))


class Upload(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: OnDevice(x.detach()))

    @staticmethod
    def backward(ctx, gradient):
        THREADS.append(threading.get_ident())
        time.sleep(0.005)  # Time for the caller's thread to go on to an earlier node.
        return gradient.values_


class Download(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.values_.clone())
    backward = staticmethod(lambda ctx, gradient: OnDevice(gradient))


def layer(x):
    """To the device and back twice, with CPU nodes between."""
    return Download.apply(Upload.apply(Download.apply(Upload.apply(x)).sin())) * 2


def add_device():
    torch.utils.backend_registration._setup_privateuseone_for_python_backend("stub")
    torch.stub.get_amp_supported_dtype = lambda: [torch.float16]  # Checkpointing asks.


CHECKPOINTED = [
    lambda x: checkpoint(layer, x, use_reentrant=False),
    lambda x: checkpoint(layer, x, use_reentrant=True),
]
PASSES = {
    "one sum": lambda ends: sum(ends).backward(),
    "several roots": torch.autograd.backward,
    "another thread": lambda ends: in_thread(sum(ends).backward).result(),
    "twice": lambda ends: [sum(ends).backward(retain_graph=True) for _ in range(2)],
}


@ranks(2, forker="training_forker")
def test_there_and_back_twice_with_micro_batches(comm):
    add_device()
    cases = [(layer, run) for run in PASSES.values()]
    if comm.side.path == "shm":  # Checkpointing takes seconds to import.
        cases += [(forward, PASSES["one sum"]) for forward in CHECKPOINTED]
    for forward, run in cases:
        ours, expected = (torch.tensor([0.3, 0.7], requires_grad=True) for _ in range(2))
        ends, losses = [], []
        for batch in 1, 2:
            x, whole = ours * batch, expected * batch
            for _ in range(2):
                whole = layer(layer(whole) + whole)
                if comm.rank == 0:
                    ends.append(autograd.send(comm, x, 1))
                    x = forward(autograd.recv(comm, 1) + x)
                else:
                    ends.append(autograd.send(comm, forward(autograd.recv(comm, 0)), 0))
            losses.append(whole.sum())
            ends += [] if comm.rank else [x.sum()]
        run(ends)
        if comm.rank == 0:
            run(losses)
            torch.testing.assert_close(ours.grad, expected.grad)


@ranks(1, forker="training_forker", paths=["shm"])
def test_only_passes_that_could_meet_a_stand_in_keep_to_one_thread(comm):
    add_device()
    x, here = torch.ones(2, requires_grad=True), threading.get_ident()
    layer(x).sum().backward()
    assert THREADS.pop() != here
    stand_in = autograd.send(comm, layer(x), 0)
    autograd.recv(comm).sum().backward()
    (gradient,) = torch.autograd.grad(stand_in, x)
    assert gradient.equal(x.grad) and THREADS.pop() == here
    with pytest.raises(RuntimeError, match="second time"):
        stand_in.backward()
    assert torch.autograd.is_multithreading_enabled()
    del stand_in
    layer(x).sum().backward()
    assert THREADS.pop() != here
