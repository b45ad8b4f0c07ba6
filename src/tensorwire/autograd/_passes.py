"""What `tensorwire.autograd` needs from torch's engine for backward passes."""

import functools
import weakref
from collections.abc import Callable
from itertools import starmap
from typing import Any

import torch

import tensorwire as tw
from tensorwire.lowlevel import begin_step


class Pass:
    """One backward pass through a node, and the message that it sent or awaits."""

    def __init__(self) -> None:
        self.request: tw.Request[Any] | None = None
        self.finisher: Callable[[], object] = lambda: None


class Passes:
    """The passes through one node. One that raised is continued by the next, and counts once."""

    def __init__(self) -> None:
        self._unfinished: dict[Pass, None] = {}

    def current(self) -> Pass:
        # The engine calls a pass's finisher if all goes well, and otherwise only drops it.
        failed = [one for one in [*self._unfinished] if one.finisher() is None]
        current = failed[0] if failed else Pass()
        finisher = functools.partial(self._unfinished.pop, current, None)
        torch.autograd.Variable._execution_engine.queue_callback(finisher)
        current.finisher = weakref.ref(finisher)
        self._unfinished[current] = None
        return current


_waiters: set[weakref.ref[object]] = set()


def run_passes_on_one_thread(waiter: object) -> None:
    """For as long as `waiter` lives.

    On one thread, torch runs nodes from the latest made to the earliest. So a node that waits for a
    peer runs after all that the peer could be waiting for. But a device's nodes normally run on a
    thread of their own, and the caller's thread meanwhile goes on to earlier nodes. Once it waits
    in one of those, the later CPU nodes that the device's lead to can never run.

    Torch reads the setting as a pass begins, on the thread that begins it, and has no hook there.
    """
    _waiters.add(weakref.ref(waiter, _waiters.discard))


def _minding_waiters(run_backward: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(run_backward)
    def run(*arguments: Any, **keywords: Any) -> Any:
        if not _waiters or not torch._C._is_multithreading_enabled():
            return run_backward(*arguments, **keywords)
        restore = starmap(torch._C._set_multithreading_enabled, [(True,)])
        begin_step(torch._C._set_multithreading_enabled, False)
        try:
            return run_backward(*arguments, **keywords)
        finally:
            [_] = restore

    return run


# `backward` and `grad` both begin here. Torch's compiler copies the second name over the first.
for _module in (torch.autograd, torch.autograd.graph):
    vars(_module)["_engine_run_backward"] = _minding_waiters(vars(_module)["_engine_run_backward"])
