"""Keeping the exception of a signal's handler out of code that cannot be broken off."""

import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any


def without_interrupts(work: Callable[[], None], hurry: Callable[[], None] = lambda: None) -> None:
    """Handlers run as ever, but the first exception from one is raised only after `work`.

    `hurry` is called when there is one. A second gets through, for work that is stuck.
    """
    if threading.current_thread() is not threading.main_thread():
        return work()
    handlers: dict[int, Callable[[int, FrameType | None], Any]] = {}
    held: list[BaseException] = []
    working = False

    def hold(number: int, frame: FrameType | None) -> None:
        try:
            handlers[number](number, frame)
        except BaseException as error:
            if held or not working:
                raise
            held.append(error)
            hurry()

    def replace() -> None:
        for number in range(1, signal.NSIG):
            if callable(handler := signal.getsignal(number)):
                handlers[number] = handler
                signal.signal(number, hold)

    def restore() -> None:
        for number, handler in handlers.items():
            if signal.getsignal(number) is hold:
                signal.signal(number, handler)

    try:
        replace()
        working = True
        work()
    finally:
        working = False
        try:
            restore()
        except BaseException:
            restore()
            raise
    if held:
        raise held.pop()
