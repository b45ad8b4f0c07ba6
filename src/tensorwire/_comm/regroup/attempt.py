"""A regroup runs on a thread of its own, where no timeout or signal handler can cut it in half."""

from collections.abc import Callable
from typing import Generic, TypeVar

from tensorwire._base import threads
from tensorwire._base.deadline import Deadline

T = TypeVar("T")

_LOOK_AGAIN_S = 0.1  # The bell wakes only one waiter.


class Attempt(Generic[T]):
    def __init__(self, work: Callable[[], T]) -> None:
        self._results: list[T] = []
        self._error: BaseException | None = None
        self._bell = threads.Bell()
        self.thread = threads.Daemon("tensorwire-regroup", lambda: self._run(work))

    def _run(self, work: Callable[[], T]) -> None:
        try:
            self._results.append(work())
        except BaseException as error:
            self._error = error
        self._bell.ring()

    def has_ended(self) -> bool:
        return bool(self._results) or self._error is not None

    def wait(self, deadline: Deadline) -> bool:
        while not self.has_ended() and (left := deadline.left()) != 0:
            self._bell.wait(min(left or _LOOK_AGAIN_S, _LOOK_AGAIN_S))
        return self.has_ended()

    def result(self) -> T:
        if self._error is not None:
            raise self._error
        return self._results[0]
