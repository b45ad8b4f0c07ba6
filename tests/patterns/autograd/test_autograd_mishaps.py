"""Interrupts at every place in autograd's calls, and shortages of memory."""

import itertools
import sys

import pytest
import torch
from patterns.shortage import TOO_LARGE, short_of_memory
from support.interrupts import every_interrupt
from support.ranks import BRIEF, KIB, ranks

import tensorwire as tw
from tensorwire import autograd, codecs
from tensorwire.autograd._groups import groups_of

pair = ranks(2, forker="training_forker")
alone = ranks(1, forker="training_forker", paths=["shm"])


def tracked(*values):
    return torch.tensor(values, dtype=torch.float32, requires_grad=True)


def in_tensorwire(frame):
    """Whether a pass is inside one of our nodes. Elsewhere, torch decides what is left done."""
    while frame is not None and not frame.f_code.co_qualname.startswith(("_Send.", "_Receive.")):
        frame = frame.f_back
    return frame is not None


@pytest.mark.parametrize(("codec", "error"), [(None, KeyboardInterrupt), (codecs.Cast(), OSError)])
@pair
def test_the_value_of_an_interrupted_recv_goes_to_the_next(comm, codec, error):
    if comm.rank == 0:
        for number in itertools.count():
            if not comm.side.hear(1):
                return
            x = tracked(number)
            first, second = (autograd.send(comm, [x * n], 1, codec=codec) for n in (1, -1))
            (first + second).backward()
            assert x.grad.item() == 2
    for number, interrupt in enumerate(every_interrupt(error=error)):
        comm.side.tell(0, True)
        got = []
        with interrupt:
            got += autograd.recv(comm, 0)
        while len(got) < 2:
            got += autograd.recv(comm, tw.ANY, tw.ANY)
        assert [one.item() for one in got] == [number, -number], interrupt
        (3 * got[0] + got[1]).sum().backward()
    comm.side.tell(0, False)


@alone
def test_an_interrupted_value_waits_for_a_recv_that_fits(comm):
    for interrupt in every_interrupt():
        got = []
        autograd.send(comm, "one", 0, 1)
        with interrupt:
            got += [autograd.recv(comm, 0, 1)]
        with pytest.raises(tw.TimeoutError):
            autograd.recv(comm, 0, 2, timeout=0)
        assert (got or [autograd.recv(comm, 0, 1)]) == ["one"]


@alone
def test_a_first_call_that_is_interrupted_leaves_no_group_half_made(comm):
    def groups_after(parent):
        groups = groups_of(parent)
        return [group._context for group in (groups.values, groups.gradients)]

    for interrupt in every_interrupt():
        with comm.side.join("disturbed") as disturbed, comm.side.join("calm") as calm:
            with interrupt:
                groups_of(disturbed)
            assert groups_after(disturbed) == groups_after(calm), interrupt


@pair
def test_a_small_send_that_is_interrupted_has_not_sent(comm):
    if comm.rank == 0:
        x, sent = tracked(1), []
        for interrupt in every_interrupt():
            with interrupt:
                sent += [autograd.send(comm, x, 1)]
            sent += [autograd.send(comm, x, 1)]
        autograd.send(comm, None, 1)
        sum(sent).backward()
        assert x.grad.item() == len(sent) == comm.side.hear(1)
    else:
        received = [*iter(lambda: autograd.recv(comm), None)]
        sum(received).backward()
        comm.side.tell(0, len(received))


@pytest.mark.parametrize("ballast", [0, 600 * KIB])
@pair
def test_error_feedback_counts_exactly_the_values_that_were_sent(comm, ballast):
    x, codec = torch.tensor([5.0, 3, 2]), codecs.TopK(k=1)
    if comm.rank == 0:
        value = x, bytes(ballast)
        for interrupt in every_interrupt():
            with interrupt:
                autograd.send(comm, value, 1, codec=codec)
            autograd.send(comm, value, 1, codec=codec)
        autograd.send(comm, None, 1)
    else:
        undisturbed, values = codecs.Encoder(codec), iter(lambda: autograd.recv(comm), None)
        alike = [got.equal(codecs.decode(undisturbed.encode(x))) for got, _ in values]
        assert len(alike) > 50 and all(alike)


@pytest.mark.slow
@pytest.mark.parametrize("victim", [0, 1])
@pair
def test_an_interrupted_pass_can_be_repeated_and_counts_once(comm, victim):
    codec = codecs.TopK(k=1)
    undisturbed, gradient = codecs.Encoder(codec), torch.tensor([5.0, 3, 2])
    interrupts = every_interrupt(counted=in_tensorwire) if comm.rank == victim else None
    while True:
        x = tracked(0, 0, 0)
        end = autograd.send(comm, x, 1) if comm.rank == 0 else autograd.recv(comm, codec=codec)
        given = gradient if comm.rank else None
        if comm.rank == victim:
            with (interrupt := next(interrupts)):
                end.backward(given, retain_graph=True)
            if interrupt.fired:
                end.backward(given, retain_graph=True)
            comm.side.tell(1 - victim, goes_on := interrupt.fired)
        else:
            end.backward(given, retain_graph=True)
            goes_on = comm.side.hear(victim)
        end.backward(gradient * 2 if comm.rank else None)
        expected = sum(codecs.decode(undisturbed.encode(gradient * n)) for n in (1, 2))
        assert comm.rank == 1 or x.grad.equal(expected)
        if not goes_on:
            return


@pair
def test_a_pass_that_timed_out_half_way_can_be_repeated(comm):
    if comm.rank == 0:
        x, y = tracked(1), tracked(1)
        first = autograd.send(comm, x, 1, timeout=BRIEF)
        total = first + autograd.send(comm, y, 1)
        with pytest.raises(tw.TimeoutError):
            total.backward(retain_graph=True)
        y.grad = None
        comm.send(None, 1)
        comm.recv(1)
        total.backward()
        assert (x.grad.item(), y.grad.item()) == (2, 3)
    else:
        first, second = autograd.recv(comm), autograd.recv(comm)
        (3 * second).sum().backward()
        comm.recv(0)
        (2 * first).sum().backward()
        comm.send(None, 0)


@alone
def test_an_interrupt_neither_hides_an_unused_value_nor_is_swallowed_by_it(comm):
    for interrupt in every_interrupt():
        x = tracked(1)
        end, received = autograd.send(comm, x, 0, timeout=1), autograd.recv(comm)
        with interrupt:
            del received
            sys.getrefcount(None)
        assert interrupt.caught == interrupt.fired
        end.backward()
        assert x.grad is None


@pytest.mark.parametrize("codec", [None, codecs.TopK(k=1, error_feedback=False)])
@pair
def test_values_and_gradients_that_find_no_memory_stay(comm, codec):
    torch.set_num_threads(1)
    big = torch.zeros(TOO_LARGE // 4)
    big[-1] = 7
    if comm.rank == 0:
        comm.side.hear(1)
        end = autograd.send(comm, big.requires_grad_(), 1, codec=codec)
        with short_of_memory():
            comm.side.tell(1)
            for _ in range(2):
                with pytest.raises(MemoryError):
                    end.backward()
        end.backward()
        assert big.grad[-1] == 7
    else:
        with short_of_memory():
            comm.side.tell(0)
            for _ in range(2):
                with pytest.raises(MemoryError):
                    autograd.recv(comm, codec=codec)
        received = autograd.recv(comm, codec=codec)
        assert received[-1] == 7
        comm.side.hear(0)
        received.backward(big)


@ranks(2, forker="training_forker", paths=["shm"])
def test_gradients_that_could_not_be_sent_do_not_pass_for_none(comm):
    torch.set_num_threads(1)
    big = torch.zeros(TOO_LARGE // 4)
    if comm.rank == 0:
        with pytest.raises(tw.Error, match="rank 1 could not send its gradients"):
            autograd.send(comm, big.requires_grad_(), 1).backward()
    else:
        received = autograd.recv(comm)
        with short_of_memory(), pytest.raises(RuntimeError, match="allocate"):
            received.backward(big)
        del received
