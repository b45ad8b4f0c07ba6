"""Runs the steps of a group's collectives, and makes a `Work` for each call."""

from collections.abc import Callable
from time import monotonic
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch.distributed as dist
from torch import Tensor
from torch._C import _increment_version
from torch._C._distributed_c10d import _allow_inflight_collective_as_graph_input

import tensorwire as tw
from tensorwire.lowlevel import (
    fail_collectives,
    new_lock,
    prepare,
    run_collective,
    start_collective,
)
from tensorwire.torch._arguments import Options
from tensorwire.torch._errors import timed_out
from tensorwire.torch._profiling import profiled
from tensorwire.torch._work import Collective, Finished, Kind

# A step that raises one of these has not started, or has failed the group already.
_WITHOUT_EFFECT = TypeError, ValueError, MemoryError, tw.Error


class Method(NamedTuple):
    """One of the communicator's own, which remember their plans."""

    blocking: Callable[..., Any]
    starting: Callable[..., tw.Request[Any]]

    @classmethod
    def named(cls, name: str) -> "Method":
        return cls(getattr(tw.Communicator, name), getattr(tw.Communicator, f"i{name}"))


PREPARED = Method(lambda comm, call, timeout: run_collective(comm, call, timeout), start_collective)
"""For a call from `prepare`."""


class Runner:
    def __init__(self, comm: tw.Communicator, timeout: float) -> None:
        self.comm, self.size, self.timeout = comm, comm.size, timeout
        self.collectives = self.transfers = 0  # Calls so far.
        # Those whose results Python has still to write, by the id of a tensor that each holds.
        self.unwritten: WeakValueDictionary[int, dist.Work] = WeakValueDictionary()
        self._broken_by: str | None = None

    def run(
        self,
        kind: Kind,
        method: Method,
        steps: list[tuple[Any, ...]],
        results: list[Tensor],
        options: Options,
    ) -> dist.Work:
        """Call `method` with each step's arguments."""
        if self._broken_by is not None:
            self._break_group(self._broken_by)
        comm, timeout = self.comm, options.timeout or self.timeout
        results = [*results]  # The caller may use its list again.
        began, has_begun = monotonic(), False
        work: Finished | Collective
        try:
            with profiled(kind.name):
                if options.blocking or not steps:
                    for arguments in steps:
                        method.blocking(comm, *arguments, timeout=timeout)
                        has_begun = True
                    work = Finished(kind, results, timeout, self.size)
                else:
                    requests: list[Any] = [None] * len(steps)
                    for index, arguments in enumerate(steps):
                        requests[index], has_begun = method.starting(comm, *arguments), True
                    work = Collective(kind, requests, results, timeout, comm)
                    if _allow_inflight_collective_as_graph_input():
                        work.register()
            if kind.bumps_versions and not options.defers_bumps:
                _increment_version(results)
            self.collectives += 1
            work._number = self.collectives + self.transfers
            return work
        except BaseException as error:
            if has_begun or not isinstance(error, _WITHOUT_EFFECT):
                self._break_group(kind.name)
            if isinstance(error, tw.TimeoutError) and monotonic() - began >= timeout:
                raise timed_out(error, timeout) from None
            raise

    def run_and_write(
        self,
        kind: Kind,
        calls: list[prepare.Call[Any]],
        write: Callable[[Any], None],
        results: list[Tensor],
        options: Options,
    ) -> dist.Work:
        """Then `write` gets the last call's result, once, whether or not anybody waits."""
        lock, is_written = new_lock(), False

        def write_once(result: Any) -> None:
            nonlocal is_written
            with lock:  # The caller and the thread that completes futures may both get here.
                if not is_written:
                    write(result)
                is_written = True

        steps = [(call,) for call in (*calls[:-1], prepare.then(calls[-1], write_once))]
        try:
            work = self.run(kind, PREPARED, steps, results, options)
            if not options.blocking:
                self.unwritten[id(results[0])] = work
                work.get_future()
        except tw.Error:
            raise
        except (MemoryError, RuntimeError):  # It may have run, and got no room or thread to write.
            self._break_group(kind.name)
            raise
        return work

    def _break_group(self, name: str) -> None:
        """Fail this and every later collective on all ranks.

        A call that broke off has run some of its steps, so this rank's next one could be taken for
        the step that the others are in. If this fails too, the next call does it first.
        """
        self._broken_by = name
        fail_collectives(self.comm, f"the rest of a {name} call that broke off")
        self._broken_by = None
