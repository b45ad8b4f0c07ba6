"""Sending tensors so that `backward()` flows from the receiver to the sender.

    if comm.rank == 0:
        autograd.send(comm, first_half(x), 1).backward()
    else:
        loss_of(second_half(autograd.recv(comm, 0))).backward()

Each message gets a ticket, and its gradients come back with that ticket as their tag. So any number
may be in flight, and each side may run backward in an order of its own.

Each call prepares everything first, and takes effect in its last step: see `lowlevel.begin_step`.
"""

import contextlib
import functools
import itertools
import operator
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, SupportsIndex, TypeAlias

import tensorwire as tw
from tensorwire.codecs import Codec, _messages
from tensorwire.lowlevel import (
    DEFAULT,
    Deadline,
    Timeout,
    Wildcard,
    begin_step,
    has_failed,
    leaves,
    new_lock,
    replace_leaves,
    require,
    wait_or_withdraw,
    when_dropped,
)

require("torch", "torch", "tensorwire.autograd")

import torch  # noqa: E402

from tensorwire.autograd._passes import Pass, Passes, run_passes_on_one_thread  # noqa: E402

__all__ = ["recv", "send"]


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
    lines = _lines_of(comm)
    codecs = _known(codec, known_codecs)
    deadline = Deadline(timeout, comm.timeout)
    tracked = {
        number: leaf
        for number, (_, leaf) in enumerate(leaves(value))
        if isinstance(leaf, torch.Tensor) and leaf.requires_grad and torch.is_grad_enabled()
    }
    ticket = next(lines.tickets)
    devices = [tensor.device for tensor in tracked.values()]
    awaited = _Awaited(lines, dst, tag, ticket, codecs, deadline.seconds, devices)
    stand_in: torch.Tensor
    if tracked:
        run_passes_on_one_thread(awaited)
        stand_in = _Send.apply(awaited, *tracked.values())  # type: ignore[no-untyped-call]
    else:
        stand_in = torch.zeros((), requires_grad=torch.is_grad_enabled())
    # Posted at once, so that the gradients move early, and are freed if nobody asks for them.
    expecting = itertools.starmap(lines.gradients.irecv, [(dst, ticket)] if tracked else [])

    def deliver(stream: _Stream) -> None:
        body, held_back = stream.encode(value, codec)
        message = ticket, [*tracked], codec is not None, body
        try:
            stream.send(lines.values, (message, dst, tag), deadline.seconds, held_back)
        except (KeyboardInterrupt, SystemExit):  # A transfer that had committed has completed.
            [*_] = expecting
            raise

    lines.in_turn(codec, ("values", dst, tag), deadline, deliver)
    try:  # noqa: SIM105 (a context manager could be interrupted)
        awaited.posted += expecting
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
    lines = _lines_of(comm)
    codecs = _known(codec, known_codecs)
    arrival = lines.reclaim(src, tag) or _Arrival(next(lines.arrivals))
    try:
        if arrival.message is None:
            receive = functools.partial(lines.values.recv_from, src, tag, timeout=timeout)
            arrival.message, arrival.status = begin_step(receive)
        return _unpack(lines, arrival, codec, codecs)
    except BaseException:
        if arrival.message is not None:
            lines.unclaimed[arrival.number] = arrival
        raise


_GRADIENTS, _ENCODED, _UNUSED, _FAILED = range(4)
_SHORTAGES = MemoryError, torch.OutOfMemoryError
_Answer: TypeAlias = tuple[tuple[int, object], int, int]
"""The arguments for `isend`: a word with its body, the peer and the ticket."""


class _Arrival:
    """A message on its way from the communicator to the caller of `recv`."""

    status: tw.Status

    def __init__(self, number: int) -> None:
        self.number = number
        self.message: tuple[int, list[int], bool, Any] | None = None


def _unpack(lines: "_Lines", arrival: _Arrival, codec: Codec | None, codecs: list[Codec]) -> Any:
    """This can be done again if it raises, unless it has dropped the arrival's message."""
    assert arrival.message is not None
    ticket, numbers, encoded, value = arrival.message
    source = arrival.status.source
    owed = _Owed(lines, source, arrival.status.tag, ticket, codec) if numbers else None
    try:
        value = _messages.decode_repeatably(value, codecs) if encoded else value
    except Exception as error:
        if _recurs(error, lambda: _messages.decode_repeatably(value, codecs)):
            if numbers:
                reason = f"could not decode what it was sent: {error!r}"
                begin_step(lines.gradients.isend, (_FAILED, reason), source, ticket)
            arrival.message = None
        raise
    if owed is None:
        return value
    if torch.is_grad_enabled():
        found = leaves(value)
        # Autograd records a function only if one of its inputs requires a gradient.
        anchor = torch.empty(0, requires_grad=True)
        fresh = [found[number][1].detach() for number in numbers]
        tensors = _Receive.apply(owed, fresh, anchor)  # type: ignore[no-untyped-call]
        value = replace_leaves(value, dict(zip(numbers, tensors, strict=True)))
    owed.parting += [((_UNUSED, None), source, ticket)]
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


class _Stream:
    """The error feedback of one direction, peer and tag."""

    def __init__(self) -> None:
        self.turn = new_lock()  # Two threads must not both send what was held back.
        self.held_back: _messages.Remainders = {}

    def encode(self, value: object, codec: Codec | None) -> tuple[object, _messages.Remainders]:
        """The body of a message, and all that is held back once that is sent."""
        if codec is None:
            return value, self.held_back
        body, remainders = _messages.encode(value, codec, self.held_back)
        return body, self.held_back | remainders if remainders else self.held_back

    def send(
        self,
        group: tw.Communicator,
        arguments: tuple[object, SupportsIndex, SupportsIndex],
        timeout: float | None,
        held_back: _messages.Remainders,
    ) -> None:
        if held_back is self.held_back:
            return begin_step(functools.partial(group.send, *arguments, timeout=timeout))
        # Only a request can tell whether a send that was interrupted has completed.
        started: list[tw.Request[None]] = []
        finishing = map(wait_or_withdraw, started, [timeout])
        started += itertools.starmap(group.isend, [arguments])
        try:
            [_] = finishing
        finally:
            if started[0].status is not None:
                self.held_back = held_back


_WITHOUT_FEEDBACK = _Stream()


class _Lines:
    """The groups and state that serve one communicator."""

    values: tw.Communicator
    gradients: tw.Communicator

    def __init__(self) -> None:
        self.tickets, self.arrivals = itertools.count(), itertools.count()
        self.unclaimed: dict[int, _Arrival] = {}  # Their `recv` raised.
        self.postponed: list[_Answer] = []  # There was no memory to send them.
        self._streams: dict[object, _Stream] = {}
        self._joining = new_lock()

    def prepare(self, comm: tw.Communicator) -> None:
        if not hasattr(self, "gradients"):
            with self._joining:
                if not hasattr(self, "values"):
                    self.values = comm.group(range(comm.size), "tensorwire.autograd values")
                if not hasattr(self, "gradients"):
                    self.gradients = comm.group(range(comm.size), "tensorwire.autograd gradients")
        for answer in [*self.postponed]:
            self.gradients.isend(*answer)  # Saying it twice does no harm.
            with contextlib.suppress(ValueError):
                self.postponed.remove(answer)

    def reclaim(
        self, src: SupportsIndex | Wildcard, tag: SupportsIndex | Wildcard
    ) -> _Arrival | None:
        if not self.unclaimed:
            return None
        self.values.probe(src, tag)  # It checks the arguments.
        for number, arrival in sorted(self.unclaimed.copy().items()):
            fits = _fits(src, arrival.status.source) and _fits(tag, arrival.status.tag)
            if fits and number in self.unclaimed:
                del self.unclaimed[number]
                return arrival
        return None

    def in_turn(
        self, codec: Codec | None, key: object, deadline: Deadline, send: Callable[[_Stream], None]
    ) -> None:
        if codec is None or not codec.error_feedback:
            return send(_WITHOUT_FEEDBACK)
        stream = self._streams.setdefault(key, _Stream())
        shared = "the error feedback of this peer and tag"
        return deadline.call_holding(stream.turn, shared, lambda: send(stream))


def _fits(wanted: SupportsIndex | Wildcard, actual: int) -> bool:
    return wanted is tw.ANY or operator.index(wanted) == actual


_lines: "weakref.WeakKeyDictionary[tw.Communicator, _Lines]" = weakref.WeakKeyDictionary()


def _lines_of(comm: tw.Communicator) -> _Lines:
    if not isinstance(comm, tw.Communicator):
        raise TypeError(f"the first argument must be a communicator, not a {type(comm).__name__}")
    if comm.closed:
        raise tw.ClosedError("the communicator is closed")
    lines = _lines.get(comm) or _lines.setdefault(comm, _Lines())
    lines.prepare(comm)
    return lines


def _known(codec: Codec | None, others: Iterable[Codec]) -> list[Codec]:
    return _messages.checked([*([] if codec is None else [codec]), *others])


@dataclass(eq=False)
class _Awaited:
    """The gradients of one sent value."""

    lines: _Lines
    peer: SupportsIndex
    tag: SupportsIndex
    ticket: int
    codecs: list[Codec]
    timeout: float | None
    devices: list[torch.device]
    posted: list[tw.Request[Any]] = field(default_factory=list)  # For the next pass.
    passes: Passes = field(default_factory=Passes)

    def take(self) -> list[torch.Tensor | None]:
        current = self.passes.current()
        if current.request is None and self.posted:
            [current.request], self.posted = self.posted, []
        try:
            word, body = self._wait(current)
        except tw.TimeoutError:
            raise tw.TimeoutError(
                f"rank {self.lines.values.rank} timed out after {self.timeout:g} s in backward(), "
                f"waiting for rank {self.peer} to run backward through what it was sent on "
                f"tag {self.tag}"
            ) from None
        if word == _FAILED:
            raise tw.Error(f"rank {self.peer} {body}")
        if word == _UNUSED:
            assert current.request is not None
            self.posted = [current.request]  # It is the answer for every pass.
            return [None] * len(self.devices)
        gradients = _messages.decode_repeatably(body, self.codecs) if word == _ENCODED else body
        pairs = zip(gradients, self.devices, strict=True)
        return [None if gradient is None else gradient.to(device) for gradient, device in pairs]

    def _wait(self, current: Pass) -> Any:
        if current.request is not None:
            try:
                return current.request.wait(self.timeout)
            except MemoryError:
                if not has_failed(current.request):  # It has its message, and can be asked again.
                    raise
        current.request = begin_step(self.lines.gradients.irecv, self.peer, self.ticket)
        return current.request.wait(self.timeout)


class _Owed:
    """The gradients of one received value. When it is freed, it sends what is in `parting`."""

    def __init__(self, lines: _Lines, peer: int, tag: int, ticket: int, codec: Codec | None):
        self._lines, self._peer, self._ticket, self._codec = lines, peer, ticket, codec
        self._stream = "gradients", peer, tag
        self._passes = Passes()
        self.parting: list[_Answer] = []
        self._answering = when_dropped(
            itertools.starmap(lines.gradients.isend, self.parting),
            map(lines.postponed.append, self.parting),
        )

    def pay(self, gradients: Iterable[torch.Tensor | None]) -> None:
        current = self._passes.current()

        def send(stream: _Stream) -> None:
            # Copies, since the caller may change a gradient while it is still on its way.
            copies = [None if one is None else _dense_copy(one) for one in gradients]
            body, held_back = stream.encode(copies, self._codec)
            message = _GRADIENTS if self._codec is None else _ENCODED, body
            group = self._lines.gradients
            current.request = begin_step(group.isend, message, self._peer, self._ticket)
            stream.held_back = held_back
            del self.parting[:]

        if current.request is None:
            try:
                self._lines.in_turn(self._codec, self._stream, Deadline(None), send)
            except Exception as error:
                if self.parting:  # Unless a later pass succeeds, the sender must hear of it.
                    reason = f"could not send its gradients: {error!r}"
                    self.parting[0] = (_FAILED, reason), self._peer, self._ticket
                raise
        if current.request is not None and current.request.done():
            current.request.wait()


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
