"""Sending tensors so that `backward()` flows from the receiver to the sender.

    if comm.rank == 0:
        autograd.send(comm, first_half(x), 1).backward()
    else:
        loss_of(second_half(autograd.recv(comm, 0))).backward()

Each message gets a ticket, and its gradients come back with that ticket as their tag. So any number
may be in flight, and each side may run backward in an order of its own.
"""

import contextlib
import itertools
import threading
import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, SupportsIndex

from tensorwire import _errors, _extras
from tensorwire._communicator import Communicator
from tensorwire._core import Request
from tensorwire._patterns.deadline import Deadline, Timeout
from tensorwire._patterns.trees import leaves, replace_leaves
from tensorwire._sentinels import ANY, DEFAULT, Wildcard
from tensorwire.codecs import Codec, _messages

_extras.require("torch", "torch", "tensorwire.autograd")

import torch  # noqa: E402

__all__ = ["recv", "send"]


def send(
    comm: Communicator,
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
    lines = _lines_of(comm)
    codecs = _known(codec, known_codecs)
    deadline = Deadline(timeout, comm.timeout)
    tracked = {
        number: leaf
        for number, (_, leaf) in enumerate(leaves(value))
        if isinstance(leaf, torch.Tensor) and leaf.requires_grad and torch.is_grad_enabled()
    }
    ticket = next(lines.tickets)
    stream = "values", dst, tag
    with lines.turn_for(codec, stream, deadline):
        body, remainders = lines.encode(value, codec, stream)
        lines.values.send((ticket, [*tracked], codec is not None, body), dst, tag, timeout=timeout)
        lines.hold_back(stream, remainders)
    if not tracked:
        return torch.zeros((), requires_grad=torch.is_grad_enabled())
    # Posted now, so that the gradients move at once, and are freed if nobody asks for them.
    first = lines.gradients.irecv(dst, ticket)
    devices = [tensor.device for tensor in tracked.values()]
    awaited = _Awaited(lines, dst, tag, ticket, codecs, deadline.seconds, devices, first)
    stand_in: torch.Tensor = _Send.apply(awaited, *tracked.values())  # type: ignore[no-untyped-call]
    return stand_in


def recv(
    comm: Communicator,
    src: SupportsIndex | Wildcard = ANY,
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
    lines = _lines_of(comm)
    codecs = _known(codec, known_codecs)
    (ticket, numbers, encoded, body), status = lines.values.recv_from(src, tag, timeout=timeout)
    try:
        value = _messages.decode(body, *codecs) if encoded else body
    except Exception as error:
        if numbers:
            lines.answer(status.source, ticket, _FAILED, repr(error))
        raise
    if not numbers:
        return value
    owed = _Owed(lines, status.source, status.tag, ticket, codec)
    if not torch.is_grad_enabled():
        return value
    found = leaves(value)
    # Autograd records a function only if one of its inputs requires a gradient.
    anchor = torch.empty(0, requires_grad=True)
    tensors = _Receive.apply(owed, [found[n][1] for n in numbers], anchor)  # type: ignore[no-untyped-call]
    return replace_leaves(value, dict(zip(numbers, tensors, strict=True)))


_GRADIENTS, _ENCODED, _UNUSED, _FAILED = range(4)


class _Lines:
    """The groups and state that serve one communicator."""

    def __init__(self, comm: Communicator) -> None:
        self.values = comm.group(range(comm.size), "tensorwire.autograd values")
        self.gradients = comm.group(range(comm.size), "tensorwire.autograd gradients")
        self.tickets = itertools.count()
        self._remainders: dict[object, _messages.Remainders] = {}
        self._turns: dict[object, threading.Lock] = {}

    def turn_for(
        self, codec: Codec | None, stream: object, deadline: Deadline
    ) -> contextlib.AbstractContextManager[None]:
        """Two threads must not both send what was held back."""
        if codec is None or not codec.error_feedback:
            return contextlib.nullcontext()
        turn = self._turns.setdefault(stream, threading.Lock())
        return deadline.holding(turn, "the error feedback of this peer and tag")

    def encode(
        self, value: object, codec: Codec | None, stream: object
    ) -> tuple[object, _messages.Remainders]:
        if codec is None:
            return value, {}
        return _messages.encode(value, codec, self._remainders.get(stream, {}))

    def hold_back(self, stream: object, remainders: _messages.Remainders) -> None:
        if remainders:
            self._remainders.setdefault(stream, {}).update(remainders)

    def answer(self, peer: int, ticket: int, word: int, body: object) -> None:
        with contextlib.suppress(_errors.ClosedError):  # The sender hears of that by itself.
            self.gradients.isend((word, body), peer, ticket)


_lines: "weakref.WeakKeyDictionary[Communicator, _Lines]" = weakref.WeakKeyDictionary()
_making_lines = threading.Lock()


def _lines_of(comm: Communicator) -> _Lines:
    if not isinstance(comm, Communicator):
        raise TypeError(f"the first argument must be a communicator, not a {type(comm).__name__}")
    if comm.closed:
        raise _errors.ClosedError("the communicator is closed")
    with _making_lines:
        if comm not in _lines:
            _lines[comm] = _Lines(comm)
        return _lines[comm]


def _known(codec: Codec | None, others: Iterable[Codec]) -> list[Codec]:
    return _messages.checked([*([] if codec is None else [codec]), *others])


@dataclass
class _Awaited:
    """The gradients of one sent value."""

    lines: _Lines
    peer: SupportsIndex
    tag: SupportsIndex
    ticket: int
    codecs: list[Codec]
    timeout: float | None
    devices: list[torch.device]
    request: Request[Any] | None

    def take(self) -> list[torch.Tensor | None]:
        if self.request is None:
            self.request = self.lines.gradients.irecv(self.peer, self.ticket)
        try:
            word, body = self.request.wait(self.timeout)
        except _errors.TimeoutError:
            raise _errors.TimeoutError(
                f"rank {self.lines.values.rank} timed out after {self.timeout:g} s in backward(), "
                f"waiting for rank {self.peer} to run backward through what it was sent on "
                f"tag {self.tag}"
            ) from None
        if word == _FAILED:
            raise _errors.Error(f"rank {self.peer} could not decode what it was sent: {body}")
        if word == _UNUSED:
            return [None] * len(self.devices)
        self.request = None
        gradients = _messages.decode(body, *self.codecs) if word == _ENCODED else body
        pairs = zip(gradients, self.devices, strict=True)
        return [None if gradient is None else gradient.to(device) for gradient, device in pairs]


class _Owed:
    """The gradients of one received value. Freed unpaid, it says that there are none."""

    def __init__(self, lines: _Lines, peer: int, tag: int, ticket: int, codec: Codec | None):
        self._lines, self._peer, self._ticket, self._codec = lines, peer, ticket, codec
        self._stream = "gradients", peer, tag
        self._unpaid = weakref.finalize(self, lines.answer, peer, ticket, _UNUSED, None)
        self._unpaid.atexit = False

    def pay(self, gradients: Iterable[torch.Tensor | None]) -> None:
        # Copies, since the caller may change a gradient while it is still on its way.
        copies = [None if one is None else _dense_copy(one) for one in gradients]
        word = _GRADIENTS if self._codec is None else _ENCODED
        with self._lines.turn_for(self._codec, self._stream, Deadline(None, None)):
            body, remainders = self._lines.encode(copies, self._codec, self._stream)
            request = self._lines.gradients.isend((word, body), self._peer, self._ticket)
            self._unpaid.detach()
            self._lines.hold_back(self._stream, remainders)
        if request.done():
            request.wait()


def _dense_copy(gradient: torch.Tensor) -> torch.Tensor:
    if gradient.layout != torch.strided:
        return gradient.detach().to_dense()
    return gradient.detach().clone(memory_format=torch.contiguous_format)


def _allow_one_pass(ctx: Any) -> None:
    """Torch refuses a second pass without `retain_graph` only where a tensor was saved."""
    ctx.save_for_backward(torch.empty(0))
    ctx.set_materialize_grads(False)


class _Send(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, awaited: _Awaited, *tensors: torch.Tensor) -> torch.Tensor:
        ctx.awaited = awaited
        _allow_one_pass(ctx)
        return torch.zeros(())

    @staticmethod
    def backward(ctx: Any, *ignored: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        _ = ctx.saved_tensors
        if torch.is_grad_enabled():
            raise RuntimeError("create_graph=True cannot reach across ranks")
        return None, *ctx.awaited.take()


class _Receive(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, owed: _Owed, tensors: list[torch.Tensor], anchor: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        ctx.owed = owed
        _allow_one_pass(ctx)
        return tuple(tensors)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> tuple[None, None, None]:
        _ = ctx.saved_tensors
        ctx.owed.pay(gradients)
        return None, None, None
