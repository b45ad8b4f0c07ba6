"""Sending tensors so that `backward()` flows from the receiver to the sender.

    if comm.rank == 0:
        autograd.send(comm, first_half(x), 1).backward()
    else:
        loss_of(second_half(autograd.recv(comm, 0))).backward()

Each message gets an id, and its gradients come back with that id as their tag. So any number
may be in flight, and each side may run backward in an order of its own.

Each call prepares everything first, and takes effect in its last step: see `lowlevel.begin_step`.
"""

import functools
import itertools
from collections.abc import Callable, Iterable
from typing import Any, SupportsIndex

import tensorwire as tw
from tensorwire import lowlevel
from tensorwire.autograd._groups import Arrival, Groups, groups_of
from tensorwire.codecs import Codec, ErrorFeedback, checked, decode
from tensorwire.lowlevel import DEFAULT, Deadline, Timeout, Wildcard, begin_step, leaves

lowlevel.require("torch", "torch", "tensorwire.autograd")

import torch  # noqa: E402

from tensorwire.autograd._gradients import FAILED, UNUSED, Incoming, Outgoing  # noqa: E402
from tensorwire.autograd._tracking import tracked_in  # noqa: E402

__all__ = ["recv", "send"]

_SHORTAGES = MemoryError, torch.OutOfMemoryError


def send(
    comm: tw.Communicator,
    value: object,
    dst: SupportsIndex,
    tag: SupportsIndex = 0,
    *,
    codec: Codec | None = None,
    known_codecs: Iterable[Codec] = (),
    timeout: Timeout = DEFAULT,
) -> torch.Tensor:
    """Send a value to `recv`, and return a zero that stands for the rest of the model.

    Its `backward()` waits for the receiver's gradients and carries them on into the tensors of
    `value`. It can be added to other such zeros or to a local loss, for a single backward pass.
    Scaling it has no effect. `timeout` limits the send, and later that wait.

    `codec` compresses the value. Gradients may come in that codec, a built-in one, or one of
    `known_codecs`.
    """
    groups = groups_of(comm)
    codecs = checked(codec, known_codecs)
    deadline = Deadline(timeout, comm.timeout)
    values, seconds = groups.values, deadline.seconds
    # The receiver's objects must be built around tensors that are in its graph already.
    tree, types = lowlevel.split_types(value)
    tree, tracked = tracked_in(tree)
    message_id = next(groups.message_ids)
    devices = [tensor.device for tensor in tracked.values()]
    incoming = Incoming(groups, dst, tag, message_id, codecs, seconds, devices)
    if tracked:
        stand_in = incoming.record(tracked.values())
    else:
        stand_in = torch.zeros((), requires_grad=torch.is_grad_enabled())
    # Posted at once, so that the gradients move early, and are freed if nobody asks for them.
    expecting = itertools.starmap(groups.gradients.irecv, [(dst, message_id)] if tracked else [])

    def deliver(feedback: ErrorFeedback) -> None:
        body, remainders = (tree, {}) if codec is None else feedback.encode(tree, codec)
        arguments = (message_id, [*tracked], codec is not None, body, types), dst, tag
        # Only a request can tell whether a send that was interrupted has completed.
        started: list[tw.Request[None]] = []
        finishing = map(lowlevel.wait_or_withdraw, started, [seconds])
        try:
            if not remainders:
                return begin_step(functools.partial(values.send, *arguments, timeout=seconds))
            started += itertools.starmap(values.isend, [arguments])
            [_] = finishing
        except (KeyboardInterrupt, SystemExit):  # A transfer that had committed has completed.
            [*_] = expecting
            raise
        finally:
            if started and started[0].status is not None:
                feedback.held_back |= remainders

    groups.with_feedback(codec, ("values", dst, tag), deadline, deliver)
    try:  # noqa: SIM105 (a context manager could be interrupted)
        incoming.posted += expecting
    except (MemoryError, tw.ClosedError):  # The backward pass tries again.
        pass
    return stand_in


def recv(
    comm: tw.Communicator,
    src: SupportsIndex | Wildcard = tw.ANY,
    tag: SupportsIndex | Wildcard = 0,
    *,
    codec: Codec | None = None,
    known_codecs: Iterable[Codec] = (),
    timeout: Timeout = DEFAULT,
) -> Any:
    """Receive a value from `send`. Tensors that required gradients there require them here.

    A backward pass that reaches them sends their gradients back, without waiting. If they are
    freed unused, or received under `no_grad`, the sender learns that there are no gradients.

    `codec` compresses the gradients. The value may come in that codec, a built-in one, or one of
    `known_codecs`.
    """
    groups = groups_of(comm)
    codecs = checked(codec, known_codecs)
    arrival = groups.reclaim(src, tag) or Arrival(next(groups.arrivals))
    try:
        if arrival.message is None:
            receive = functools.partial(groups.values.recv_from, src, tag, timeout=timeout)
            arrival.message, arrival.status = begin_step(receive)
        return _unpack(groups, arrival, codec, codecs)
    except BaseException:
        if arrival.message is not None:
            groups.unclaimed[arrival.number] = arrival
        raise


def _unpack(groups: Groups, arrival: Arrival, codec: Codec | None, codecs: list[Codec]) -> Any:
    """This can be done again if it raises, unless it has dropped the arrival's message."""
    assert arrival.message is not None
    message_id, numbers, encoded, value, types = arrival.message
    source = arrival.status.source
    outgoing = Outgoing(groups, source, arrival.status.tag, message_id, codec) if numbers else None
    attempt = functools.partial(decode, value, *codecs, repeatable=True)
    try:
        value = attempt() if encoded else value
    except Exception as error:
        if _recurs(error, attempt):
            if numbers:
                reason = f"could not decode what it was sent: {error!r}"
                begin_step(groups.gradients.isend, (FAILED, reason), source, message_id)
            arrival.message = None
        raise
    if outgoing is not None and torch.is_grad_enabled():
        found = leaves(value)
        tensors = outgoing.record([found[number][1].detach() for number in numbers])
        value = lowlevel.replace_leaves(value, dict(zip(numbers, tensors, strict=True)))
    try:
        value = lowlevel.join_types(value, types) if types else value
    except tw.MismatchError as error:
        error.status = arrival.status
        error.args = (
            f"{error}. The value from rank {source} on tag {arrival.status.tag} is not lost: ask "
            "for it again inside `with tw.as_unregistered():` to get its parts.",
        )
        raise
    if outgoing is not None:
        outgoing.on_drop += [((UNUSED, None), source, message_id)]
    return value


def _recurs(error: Exception, attempt: Callable[[], object]) -> bool:
    """Whether the error is the message's own fault. A signal handler may raise any type."""
    if isinstance(error, _SHORTAGES):
        return False
    try:
        attempt()
    except Exception as again:
        return type(again) is type(error)
    return False
