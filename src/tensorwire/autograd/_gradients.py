"""The way back: the nodes in torch's graph that send gradients, and that wait for them."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, SupportsIndex

import torch

import tensorwire as tw
from tensorwire.autograd._groups import Groups, Reply
from tensorwire.autograd._passes import Pass, Passes, run_passes_on_one_thread
from tensorwire.codecs import Codec, ErrorFeedback, decode
from tensorwire.lowlevel import Deadline, begin_step, has_failed, when_dropped

_GRADIENTS, _ENCODED, UNUSED, FAILED = range(4)


@dataclass(eq=False)
class Incoming:
    """The gradients of one sent value."""

    groups: Groups
    peer: SupportsIndex
    tag: SupportsIndex
    message_id: int
    codecs: list[Codec]
    timeout: float | None
    devices: list[torch.device]
    posted: list[tw.Request[Any]] = field(default_factory=list)  # For the next pass.
    passes: Passes = field(default_factory=Passes)

    def record(self, tensors: Iterable[torch.Tensor]) -> torch.Tensor:
        """A zero whose backward pass waits for the gradients, and carries them into `tensors`."""
        run_passes_on_one_thread(self)
        zero: torch.Tensor = _Send.apply(self, *tensors)  # type: ignore[no-untyped-call]
        return zero

    def receive(self) -> list[torch.Tensor | None]:
        current = self.passes.current()
        if current.request is None and self.posted:
            [current.request], self.posted = self.posted, []
        try:
            kind, body = self._wait(current)
        except tw.TimeoutError:
            raise tw.TimeoutError(
                f"rank {self.groups.values.rank} timed out after {self.timeout:g} s in backward(), "
                f"waiting for rank {self.peer} to run backward through what it was sent on "
                f"tag {self.tag}"
            ) from None
        if kind == FAILED:
            raise tw.Error(f"rank {self.peer} {body}")
        if kind == UNUSED:
            assert current.request is not None
            self.posted = [current.request]  # It is the answer for every pass.
            return [None] * len(self.devices)
        gradients = decode(body, *self.codecs, repeatable=True) if kind == _ENCODED else body
        pairs = zip(gradients, self.devices, strict=True)
        return [None if gradient is None else gradient.to(device) for gradient, device in pairs]

    def _wait(self, current: Pass) -> Any:
        if current.request is not None:
            try:
                return current.request.wait(self.timeout)
            except MemoryError:
                if not has_failed(current.request):  # It has its message, and can be asked again.
                    raise
        current.request = begin_step(self.groups.gradients.irecv, self.peer, self.message_id)
        return current.request.wait(self.timeout)


class Outgoing:
    """The gradients of one received value. When it is freed, it sends what is in `on_drop`."""

    def __init__(self, groups: Groups, peer: int, tag: int, message_id: int, codec: Codec | None):
        self._groups, self._peer, self._message_id, self._codec = groups, peer, message_id, codec
        self._stream = "gradients", peer, tag
        self._passes = Passes()
        self.on_drop: list[Reply] = []
        self._replying = when_dropped(
            itertools.starmap(groups.gradients.isend, self.on_drop),
            map(groups.postponed.append, self.on_drop),
        )

    def record(self, tensors: list[torch.Tensor]) -> Any:
        """The same tensors, whose backward pass sends their gradients."""
        # Autograd records a function only if one of its inputs requires a gradient.
        anchor = torch.empty(0, requires_grad=True)
        return _Receive.apply(self, tensors, anchor)  # type: ignore[no-untyped-call]

    def send(self, gradients: Iterable[torch.Tensor | None]) -> None:
        current, codec = self._passes.current(), self._codec

        def post(feedback: ErrorFeedback) -> None:
            # Copies, since the caller may change a gradient while it is still on its way.
            copies = [None if one is None else _dense_copy(one) for one in gradients]
            body, remainders = (copies, {}) if codec is None else feedback.encode(copies, codec)
            message = _GRADIENTS if codec is None else _ENCODED, body
            group = self._groups.gradients
            current.request = begin_step(group.isend, message, self._peer, self._message_id)
            feedback.held_back |= remainders
            del self.on_drop[:]

        if current.request is None:
            try:
                self._groups.with_feedback(codec, self._stream, Deadline(None), post)
            except Exception as error:
                if self.on_drop:  # Unless a later pass succeeds, the sender must hear of it.
                    reason = f"could not send its gradients: {error!r}"
                    self.on_drop[0] = (FAILED, reason), self._peer, self._message_id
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
    def forward(ctx: Any, incoming: Incoming, *tensors: torch.Tensor) -> torch.Tensor:
        ctx.incoming = incoming
        _allow_one_pass(ctx)
        return torch.zeros(())

    @staticmethod
    def backward(ctx: Any, *ignored: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        _ = ctx.saved_tensors
        if torch.is_grad_enabled():
            raise RuntimeError("create_graph=True cannot reach across ranks")
        return None, *ctx.incoming.receive()


class _Receive(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, outgoing: Outgoing, tensors: list[torch.Tensor], anchor: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        ctx.outgoing = outgoing
        _allow_one_pass(ctx)
        return tuple(tensors)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> tuple[None, None, None]:
        _ = ctx.saved_tensors
        ctx.outgoing.send(gradients)
        return None, None, None
