"""What sees gloo's calls as torch operators sees ours: autograd, modes and subclasses."""

import warnings
from datetime import timedelta

import pytest
from support.process_groups import REPLACED

torch = pytest.importorskip("torch")
dist = torch.distributed
BOTH = pytest.mark.parametrize("backend", ["tensorwire", REPLACED])


def reduce_inside_a_function(place):
    class Summed(torch.autograd.Function):
        @staticmethod
        def forward(_, x):
            dist.all_reduce(x)
            return x

        @staticmethod
        def backward(_, gradient):
            return gradient

    x = torch.ones(4, requires_grad=True)
    y = torch.cat([Summed.apply(half) for half in (x * 3).chunk(2)])
    y.sum().backward()
    return y.tolist(), x.grad.tolist()


@BOTH
def test_a_tensor_parallel_layer_may_reduce_a_view(as_on_gloo, backend):
    assert as_on_gloo(2, reduce_inside_a_function, backend=backend)[0] == ([6] * 4, [3] * 4)


@BOTH
def test_backward_through_a_collective_warns(as_on_gloo, run_dist, backend):
    def check(place, op):
        x = torch.ones(4, requires_grad=True)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            dist.all_reduce(y := x * 2, getattr(dist.ReduceOp, op))
            assert not caught
            y.sum().backward()
        return x.grad.tolist(), [str(one.message)[:55] for one in caught]

    gradient, [text] = as_on_gloo(2, check, "SUM", backend=backend)[0]
    assert gradient == [2] * 4 and "autograd kernel was not registered" in text
    # Gloo gives the same for a mean, but may crash: its thread divides while autograd adds a hook.
    assert run_dist(2, check, "AVG", backend=backend) == [([1] * 4, [text])] * 2


def test_what_autograd_stops_on_gloo_still_works(run_dist):
    def check(place):
        leaf, out = torch.full([2], 2.0 * place.rank, requires_grad=True), torch.empty(4)
        dist.all_gather_single(out, leaf)
        dist.all_reduce(leaf, dist.ReduceOp.AVG)
        dist.all_reduce(view := (leaf * place.rank).chunk(2)[0], dist.ReduceOp.AVG)
        return out.numpy().tolist(), leaf.tolist(), view.data.item()

    assert run_dist(2, check)[0] == ([0, 0, 2, 2], [1, 1], 0.5)


def test_under_replacement_a_receive_is_hidden_from_autograd(as_on_gloo):
    def check(place):
        weight, x = torch.ones(3, requires_grad=True), torch.full([3], 5.0 * place.rank)
        loss = (weight * x).sum()
        (dist.recv, dist.send)[place.rank](x, 1 - place.rank)
        loss.backward()
        return weight.grad.tolist()

    assert as_on_gloo(2, check)[0] == [5] * 3


def watch_calls(place):
    from torch.utils._python_dispatch import TorchDispatchMode

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function.namespace == "c10d":
                seen.append(str(function))
            return function(*args, **kwargs or {})

    seen, x, parts = [], torch.tensor([1.0 + place.rank, 0]), torch.zeros(4)
    with Watch():
        dist.all_reduce(x, dist.ReduceOp.MAX)
        dist.broadcast(x, 1)
        dist.all_gather_single(parts, x + place.rank, async_op=True).wait()
        dist.reduce_scatter_single(x, parts, dist.ReduceOp.PRODUCT)
        dist.all_to_all_single(parts, parts.clone(), [2, 2], [2, 2])
        dist.barrier()
        source = dist.send(x, 1) if place.rank == 0 else dist.recv(x)
    return seen, x.tolist(), parts.tolist(), source


@BOTH
def test_a_dispatch_mode_sees_each_call(as_on_gloo, backend):
    assert len(as_on_gloo(2, watch_calls, backend=backend)[0][0]) == 7


def reduce_a_wrapper(place):
    from torch.testing._internal.logging_tensor import LoggingTensor, capture_logs

    x = torch.ones(2)
    with capture_logs() as lines:
        dist.all_reduce(LoggingTensor(x))
    if place.rank == 0:  # Alone, since it has no data to send.
        dist.all_reduce(torch.ones(2, device="meta"))
    return x.tolist(), len(lines)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="needs torch 2.13's meta kernels")
def test_tensors_without_data_of_their_own_use_their_kernels(as_on_gloo):
    assert as_on_gloo(2, reduce_a_wrapper)[0] == ([2, 2], 1)


def operators():
    from torch import ops  # As an attribute, it would be pickled with the function.

    return ops


def call_operators(place):
    x, boxed = torch.tensor([1.0 + place.rank]), dist.group.WORLD.boxed()
    _, work = operators().c10d.broadcast_([x], boxed, 1, 0)
    assert dist.Work.unbox(work).wait()
    other = dist.new_group(backend="gloo")  # Unless it is replaced, it passes through our kernels.
    dist.all_reduce(x, dist.ReduceOp.PRODUCT, other)
    (dist.send, dist.recv)[place.rank](x, 1 - place.rank, other)
    place.meet()  # gloo drops what is in flight when a rank leaves
    return x.item()


@BOTH
def test_the_operators_can_be_called_directly(as_on_gloo, backend):
    assert as_on_gloo(2, call_operators, backend=backend) == [4, 4]


def wait_inside_a_graph(place):
    from torch.distributed._functional_collectives import (
        allow_inflight_collective_as_graph_input_ctx,
    )

    x, y = torch.ones(2), torch.ones(2)
    with allow_inflight_collective_as_graph_input_ctx():
        dist.all_reduce(x, async_op=True)
        work = dist.all_reduce(y, async_op=True)
        counts = [torch._C._distributed_c10d._get_work_registry_size()]
        operators()._c10d_functional.wait_tensor(x)
        work.wait()
        counts.append(torch._C._distributed_c10d._get_work_registry_size())
    return x.tolist(), counts


def test_a_graph_can_wait_for_a_collective_that_began_outside(as_on_gloo):
    assert as_on_gloo(2, wait_inside_a_graph)[0] == ([2, 2], [2, 0])


def test_a_boxed_work_outlives_its_python_object(as_on_gloo):
    def check(place):
        boxed = dist.all_reduce(x := torch.ones(1), async_op=True).boxed()
        return dist.Work.unbox(boxed).wait(timedelta(seconds=30)), x.item()

    assert as_on_gloo(2, check)[0] == (True, 2)


def test_a_mode_may_make_calls_of_its_own(as_on_gloo):
    def check(place):
        from torch.utils._python_dispatch import TorchDispatchMode

        class Passes(TorchDispatchMode):
            def __torch_dispatch__(self, function, types, args=(), kwargs=None):
                return function(*args, **kwargs or {})

        class AddsOne(TorchDispatchMode):
            def __torch_dispatch__(self, function, types, args=(), kwargs=None):
                result = function(*args, **kwargs or {})
                if function.namespace == "c10d":
                    dist.barrier()
                return result

        x = torch.ones(1)
        with Passes(), AddsOne():
            work = dist.all_reduce(x, async_op=True)
        return work.wait(), work.result()[0] is x

    assert as_on_gloo(2, check)[0] == (True, True)


def test_a_function_transform_may_gather(as_on_gloo):
    def check(place):
        def loss(x):
            dist.all_gather(parts := [torch.zeros(1), torch.zeros(1)], x.detach())
            return (x * sum(parts)).sum()

        return torch.func.grad(loss)(torch.tensor([1.0 + place.rank])).item()

    assert as_on_gloo(2, check) == [3, 3]
