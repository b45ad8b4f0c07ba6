"""Arrays that are given other memory, or whose memory is resized, while a call uses them."""

import weakref

import numpy as np
import pytest
from support.children import wait_until
from support.ranks import BRIEF, LARGE, NO_BUDGET, in_thread, ranks

import tensorwire as tw
from tensorwire._values.libraries import torch_layout

torch = pytest.importorskip("torch")

COUNT = LARGE // 4  # Of float32.


class Subclass(torch.Tensor):
    """It takes the way through Python."""


KINDS = {
    "parameter": lambda x: torch.nn.Parameter(x),
    "strided": lambda x: x.repeat_interleave(2)[::2].detach(),
    "subclass": lambda x: torch.Tensor._make_subclass(Subclass, x),
}
REBINDINGS = {
    "data": lambda x: setattr(x, "data", x.data.half()),
    "set_": torch.no_grad()(lambda x: x.set_(torch.zeros(3))),
    "swap_tensors": lambda x: torch.utils.swap_tensors(x, torch.zeros(3)),
}


def every_rebinding(value):
    """Yields a tensor of `value`s, and what rebinds it and returns what then took up the heap."""
    for make in KINDS.values():
        for rebind in REBINDINGS.values():
            x = make(torch.full((COUNT,), value))

            def rebound(x=x, rebind=rebind):
                storage = weakref.ref(x.untyped_storage())
                rebind(x)
                assert storage() is not None
                return [torch.full((n * COUNT,), 7.0) for n in (1, 2)]

            yield x, rebound


def untouched(others):
    return all((other == 7).all() for other in others)


@pytest.mark.parametrize("blocking", [False, True])
@ranks(2, torch=True, env=NO_BUDGET)
def test_rebinding_is_harmless(comm, blocking):
    def while_rebound(name, value, *arguments):
        for x, rebound in every_rebinding(value):
            if blocking:
                finish = in_thread(getattr(comm, name), x, *arguments).result
                wait_until(lambda: comm._pending()[1])
            else:
                finish = getattr(comm, "i" + name)(x, *arguments).wait
            others = rebound()
            comm.side.tell(1)
            finish()
            assert untouched(others)

    def when_told():
        for _ in range(len(KINDS) * len(REBINDINGS)):
            yield comm.side.hear(0)

    if comm.rank == 0:
        while_rebound("send", 1.0, 1)
        while_rebound("recv_into", 0.0, 1)
        return while_rebound("all_reduce", 1.0)
    for _ in when_told():
        assert (comm.recv(0) == 1).all()
    for _ in when_told():
        comm.send(torch.ones(COUNT), 0)
    for _ in when_told():
        assert (comm.all_reduce(torch.ones(COUNT)) == 2).all()


@ranks(1, torch=True, paths=["shm"])
def test_a_model_may_be_converted_while_it_is_sent(comm):
    for _ in range(3):
        model = torch.nn.Linear(200, 100, bias=False)
        expected, storage = (
            model.weight.detach().clone(),
            weakref.ref(model.weight.untyped_storage()),
        )
        request = comm.isend(dict(model.named_parameters()), 0)
        model.half()
        others = [torch.full((200, 100), 7.0) for _ in range(8)]
        assert torch.equal(comm.recv(0)["weight"], expected) and untouched(others)
        request.wait()
        assert storage() is None


@ranks(2, torch=True)
def test_a_shrunk_storage_is_refused_by_every_call(comm):
    peer = 1 - comm.rank
    calls = [
        lambda x: comm.send(x, peer),
        lambda x: comm.isend([x], peer),
        lambda x: comm.recv_into(x, peer),
        lambda x: comm.irecv_into({"x": x}, peer),
        comm.all_reduce,
        comm.all_gather,
    ]
    views = [lambda x: x, lambda x: x[-2:], lambda x: x[1::2], lambda x: x.view(2, -1).T]
    for count in 4, 20_000:
        comm.all_reduce(comm.sendrecv(torch.ones(count), peer, peer))
        for view in *views, lambda x: x.as_subclass(Subclass):
            for left in 0, 4 * count - 1:
                x = view(torch.ones(count))
                x.untyped_storage().resize_(left)
                for call in calls:
                    with pytest.raises(ValueError, match="freed or shrunk"):
                        call(x)
    whole = torch.arange(8.0)
    kept = whole[:3:2]
    whole.untyped_storage().resize_(12)
    assert comm.sendrecv(kept, peer, peer).tolist() == [0, 2]


def refuses_resizing(x):
    try:
        x.untyped_storage().resize_(x.untyped_storage().nbytes() + 4)
    except RuntimeError as error:
        assert "not resizable" in str(error)
        return True
    return False


@ranks(2, torch=True, env=NO_BUDGET)
def test_resizing_a_tensor_raises_until_its_last_call_is_over(comm):
    for make in KINDS.values():
        x = make(torch.ones(COUNT))
        if comm.rank == 1:
            for tag in 1, 2:
                comm.side.hear(0)
                assert (comm.recv(0, tag) == 1).all()
            continue
        for request in [comm.isend(x, 1, 1), comm.isend(x[1:], 1, 2)]:
            assert refuses_resizing(x)
            comm.side.tell(1)
            request.wait()
        assert not refuses_resizing(x)


@ranks(1, torch=True, paths=["shm"])
def test_a_call_that_fails_leaves_a_tensor_as_resizable_as_it_was(comm):
    x, fixed = torch.ones(COUNT), torch.from_numpy(np.ones(3))
    request = comm.irecv_into([x, x, fixed])
    with pytest.raises(RuntimeError, match="not resizable"):
        x.detach().resize_(2 * COUNT)
    assert request.cancel()
    with pytest.raises(TypeError):
        comm.isend([x, fixed, object()], 0)
    with pytest.raises(tw.TimeoutError):
        comm.recv_into(x, timeout=BRIEF)
    assert not refuses_resizing(x) and refuses_resizing(fixed)


@ranks(1, paths=["shm"])
def test_resizing_a_numpy_array_raises_meanwhile(comm):
    for view in lambda a: a, lambda a: a[1:][::2], lambda a: a.view(">f8"):
        array = np.ones(COUNT)
        request = comm.irecv_into(view(array))
        with pytest.raises(ValueError, match="cannot resize"):
            array.resize(1, refcheck=False)
        assert request.cancel()
        array.resize(1, refcheck=False)


@ranks(1, torch=True, paths=["shm"])
def test_a_torch_whose_layout_is_unknown_is_checked_all_the_same(comm):
    torch_layout.find = lambda torch: None
    for _ in range(2):
        x = torch.ones(COUNT)
        request, storage = comm.isend(x, 0), weakref.ref(x.untyped_storage())
        x.set_()
        assert storage() is not None and (comm.recv() == 1).all() and request.wait() is None
        x = torch.ones(4)
        x.untyped_storage().resize_(15)
        with pytest.raises(ValueError, match="freed or shrunk"):
            comm.send(x, 0)


def test_the_layout_is_found_under_any_mode():
    from torch._subclasses import FakeTensorMode

    assert (offsets := torch_layout.find(torch)) is not None
    assert all(offsets if torch.__version__ >= "2.10" else offsets._replace(storage_object=1))
    for mode in torch.device("meta"), torch.inference_mode(), FakeTensorMode():
        with mode:
            assert torch_layout.find(torch) == offsets

    def probing(x):
        assert torch_layout.find(torch) == offsets
        return x.sum()

    for transform in torch.func.grad, torch.func.functionalize, torch.func.vmap:
        transform(probing)(torch.ones(2))
