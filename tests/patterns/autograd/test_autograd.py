"""`tensorwire.autograd`, against the same model in one process."""

import copy
import random
import sys
import time

import pytest
import torch
from support.children import wait_until
from support.ranks import BRIEF, NO_BUDGET, counter, in_thread, ranks

import tensorwire as tw
from tensorwire import autograd, codecs


def pair(**options):
    return ranks(2, forker="training_forker", **{"paths": ["shm"]} | options)


def layers(count, width=8):
    """The same on every rank, and a second copy to run in one process."""
    torch.manual_seed(0)
    stages = [
        torch.nn.Sequential(torch.nn.Linear(width, width), torch.nn.Tanh()).double()
        for _ in range(count)
    ]
    return stages, copy.deepcopy(stages)


def check_gradients(ours, expected, atol=1e-12):
    for one, other in zip(ours.parameters(), expected.parameters(), strict=True):
        assert other.grad.abs().max() > 0
        torch.testing.assert_close(one.grad, other.grad, atol=atol, rtol=1e-9)


@ranks(3, forker="training_forker", env=NO_BUDGET)
def test_micro_batches_in_flight_with_each_rank_in_its_own_order(comm):
    stages, whole = layers(3, 64)
    batches = [torch.randn(rows, 64).double() for rows in (1, 600, 3, 600, 2)]
    for number, x in enumerate(batches):
        (torch.nn.Sequential(*whole)(x).square().sum() * (number + 1)).backward()
    ends = []
    for number, x in enumerate(batches):
        y = stages[comm.rank](autograd.recv(comm, comm.rank - 1) if comm.rank else x)
        last = comm.rank == 2
        ends.append(
            y.square().sum() * (number + 1) if last else autograd.send(comm, y, comm.rank + 1)
        )
    random.Random(comm.rank).shuffle(ends)
    for end in ends:
        end.backward()
    check_gradients(stages[comm.rank], whole[comm.rank], 1e-9)


@pair()
def test_trees_with_repeated_unused_and_constant_leaves(comm):
    def make():
        a, b, c = (torch.full((2, 3), n).requires_grad_() for n in (1.0, 2.0, 3.0))
        z = torch.tensor([1 + 2j], requires_grad=True)
        tree = {"a": (a * 2, a), "b": [b.T, b.T], "unused": c, "z": z, "ids": torch.tensor([1, 1])}
        return (a, b, c, z), tree | {"constant": torch.ones(3), "name": "batch"}

    def loss_of(tree):
        assert tree["name"] == "batch" and not tree["constant"].requires_grad
        rows = torch.nn.functional.embedding(tree["ids"], tree["a"][1], sparse=True)
        product = tree["a"][0].relu_() @ tree["b"][0]
        return product.sum() + tree["b"][1].exp().sum() + rows.sum() + tree["z"].abs().sum()

    if comm.rank == 1:
        return loss_of(autograd.recv(comm)).backward()
    (ours, tree), (expected, local) = make(), make()
    autograd.send(comm, tree, 1).backward()
    loss_of(local).backward()
    assert ours[2].grad is None
    torch.testing.assert_close([x.grad for x in ours], [x.grad for x in expected])


@pair()
def test_there_and_back_with_a_skip_connection_in_one_backward_pass(comm):
    (first, middle), whole = layers(2)
    batches = torch.randn(3, 4, 8).double()
    for x in batches:
        hidden = whole[0](x)
        (whole[0](whole[1](hidden) + hidden).sum() / 3).backward()
    if comm.rank == 0:
        total = 0
        for x in batches:
            hidden = first(x)
            total = total + autograd.send(comm, hidden, 1)
            total = total + first(autograd.recv(comm, 1) + hidden).sum()
        (total / 3).backward()
    else:
        sum(autograd.send(comm, middle(autograd.recv(comm, 0)), 0) for _ in batches).backward()
    check_gradients([first, middle][comm.rank], whole[comm.rank])


@ranks(3, forker="training_forker", paths=["shm"])
def test_gradients_find_their_way_back_from_any_source_and_tag(comm):
    x = torch.ones(2, requires_grad=True)
    if comm.rank == 0:
        for _ in range(4):
            factor, received = autograd.recv(comm, tw.ANY, tw.ANY)
            (received * factor).sum().backward()
        assert {comm.recv(tw.ANY, tw.ANY) for _ in "ab"} == {"plain"}
    else:
        comm.send("plain", 0)
        sum(autograd.send(comm, (comm.rank * tag, x), 0, tag) for tag in (1, 10)).backward()
        assert x.grad.tolist() == [11 * comm.rank] * 2


@pair()
def test_nobody_waits_for_gradients_that_will_never_come(comm):
    x = torch.ones(2, requires_grad=True)
    if comm.rank == 0:
        for value in (x * 2, x * 2, x.detach()):
            autograd.send(comm, value, 1).backward()
        assert x.grad is None
        with torch.no_grad():
            assert not autograd.send(comm, x, 1).requires_grad
        for _ in range(100):
            autograd.send(comm, x, 1)
        wait_until(lambda: comm._pending()[1] == comm._unmatched()[1] == 0)
    else:
        assert autograd.recv(comm).requires_grad
        with torch.no_grad():
            assert not autograd.recv(comm).requires_grad
        assert not autograd.recv(comm).requires_grad and not autograd.recv(comm).requires_grad
        for number in range(100):
            received = autograd.recv(comm)
            if number % 2:
                received.sum().backward()


@pair()
def test_a_second_pass_needs_retain_graph_on_both_sides(comm):
    x = torch.ones(2, requires_grad=True)
    end = autograd.send(comm, x, 1) if comm.rank == 0 else autograd.recv(comm).sum()
    if comm.rank == 0:
        with pytest.raises(RuntimeError, match="create_graph"):
            torch.autograd.grad(end, x, create_graph=True)
    end.backward(retain_graph=True)
    (end * 10).backward()
    with pytest.raises(RuntimeError, match="second time"):
        end.backward()
    assert comm.rank == 1 or x.grad.tolist() == [11, 11]


@pair(env=NO_BUDGET, paths=["tcp"])
def test_a_gradient_may_be_changed_after_backward(comm):
    if comm.rank == 0:
        x = torch.zeros(2**20, requires_grad=True)
        autograd.send(comm, x, 1).backward()
        assert x.grad.eq(1).all()
    else:
        received, gradient = autograd.recv(comm), torch.ones(2**20)
        with comm.side.stopped(0):
            received.backward(gradient)
            gradient.zero_()


@pair(killed=[1], paths=["shm", "tcp"])
def test_a_slow_or_dead_receiver_is_named(comm):
    if comm.rank == 1:
        comm.kept = autograd.recv(comm, 0, 4)
        return comm.side.tell(0)
    end = autograd.send(comm, torch.ones(2, requires_grad=True), 1, 4, timeout=BRIEF)
    with pytest.raises(tw.TimeoutError, match=r"rank 1 to run backward .* tag 4"):
        end.backward(retain_graph=True)
    comm.side.hear(1)
    comm.side.kill(1)
    with pytest.raises(tw.PeerLostError) as caught:
        end.backward()
    assert caught.value.rank == 1


@pair()
def test_codecs_shrink_both_directions(comm):
    stages, whole = layers(2, 256)
    x, codec = torch.randn(64, 256).double(), codecs.Quantize(8)
    whole[1](whole[0](x)).square().mean().backward()
    if comm.rank == 0:
        autograd.send(comm, stages[0](x), 1, codec=codec).backward()
    else:
        stages[1](autograd.recv(comm, codec=codec).mul_(1)).square().mean().backward()
    assert counter(comm, "bytes_received", 1 - comm.rank) < x.nbytes / 7
    check_gradients(stages[comm.rank], whole[comm.rank], 1e-5)


class Doubled(codecs.Codec):
    def encode(self, array):
        return array * 2

    def decode(self, payload, shape):
        return payload / 2


@pair()
def test_each_direction_has_its_own_codec_and_feedback(comm):
    x = torch.ones(2, requires_grad=True)
    if comm.rank == 0:
        for expected in ([3, 0], [3, 4]):
            autograd.send(comm, x, 1, codec=Doubled()).backward()
            assert x.grad.tolist() == expected
        with pytest.raises(tw.Error, match="rank 1 could not decode"):
            autograd.send(comm, x, 1, codec=Doubled()).backward()
    else:
        for _ in range(2):
            received = autograd.recv(comm, codec=codecs.TopK(k=1), known_codecs=[Doubled()])
            assert received.tolist() == [1, 1]
            received.backward(torch.tensor([3.0, 2.0]))
        with pytest.raises(ValueError, match="'Doubled' is not built in"):
            autograd.recv(comm)


@ranks(1, forker="training_forker", paths=["shm"])
def test_sending_to_oneself_and_bad_arguments(comm):
    x = torch.ones(2, requires_grad=True)
    with pytest.raises(TypeError, match="communicator"):
        autograd.send(x, comm, 0)
    with pytest.raises(ValueError):
        autograd.send(comm, x, 1)
    with pytest.raises(TypeError):
        autograd.send(comm, [x, object()], 0)
    (autograd.send(comm, x, 0) + 3 * autograd.recv(comm).sum()).backward()
    assert x.grad.tolist() == [3, 3]
    comm.close()
    with pytest.raises(tw.ClosedError):
        autograd.recv(comm)


class Whole(codecs.Codec):
    """Rounds down, and lets other threads run meanwhile."""

    error_feedback = True

    def encode(self, array):
        time.sleep(0.01)
        return array // 1

    def decode(self, payload, shape):
        return payload.copy()


@ranks(1, forker="training_forker", paths=["shm"])
def test_threads_on_one_stream_neither_lose_nor_repeat_what_is_held_back(comm):
    x, codec = torch.full([1], 0.25, requires_grad=True), Whole()
    sending = [in_thread(lambda: autograd.send(comm, x, 0, codec=codec)) for _ in range(8)]
    received = [autograd.recv(comm, codec=codec) for _ in sending]
    assert sum(received).item() == 2
    for paying in [in_thread(one.backward, x.detach()) for one in received]:
        paying.result()
    sum(one.result() for one in sending).backward()
    assert x.grad.item() == 2


@pair()
def test_bfloat16_needs_no_ml_dtypes_without_a_codec(comm):
    x = torch.ones(3, dtype=torch.bfloat16, requires_grad=True)
    with tw.Channel(comm, 1 - comm.rank) as channel:
        if comm.rank == 0:
            channel.send({"x": x})
            autograd.send(comm, x, 1).backward()
            assert x.grad.tolist() == [2] * 3
        else:
            assert channel.recv()["x"].equal(x)
            (2 * autograd.recv(comm)).sum().backward()
    assert "ml_dtypes" not in sys.modules
