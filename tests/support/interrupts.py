"""Ctrl-C at every place in a call where it can really land, one place at a time.

for interrupt in every_interrupt():
    with interrupt:                  # swallows the KeyboardInterrupt
        value = channel.recv()
    if interrupt.fired:
        value = channel.recv()

A signal's handler marks that signal as pending again each time it runs. So the interpreter itself
calls it at each of its checks, as does native code that checks for signals. Main thread only.
"""

import _thread
import itertools
import signal

_SIGNAL = signal.SIGUSR2


class Interrupt:
    """Raises `error` from a signal handler at the checks with these numbers, counted from 0.

    `fired` says whether it did, and `where` says where. `caught` is false if the error never left
    the block, as when it lands in a finalizer. `counted(frame)` may leave out some checks.
    """

    def __init__(self, *numbers, error=KeyboardInterrupt, counted=None):
        self.fired = self.caught = False
        self.where = []
        self._numbers, self._last = numbers, max(numbers)
        self._error, self._counted = error, counted
        self._checks = 0

    def __repr__(self):
        return f"<interrupt at check {self._numbers}: {self.where}>"

    def __enter__(self):
        self._previous = signal.signal(_SIGNAL, self._handle)
        # Unpacking makes the call without the check that follows an ordinary one.
        [_] = map(_thread.interrupt_main, [_SIGNAL])
        return self

    def __exit__(self, kind, error, traceback):
        signal.signal(_SIGNAL, self._previous)
        self.caught = self.fired and isinstance(error, self._error)
        return self.caught

    def _handle(self, number, frame):
        if frame.f_code is Interrupt.__exit__.__code__:
            return
        error = None
        if self._counted is None or self._counted(frame):
            if self._checks in self._numbers:
                self.fired, error = True, self._error()
                self.where.append(f"{frame.f_code.co_filename}:{frame.f_lineno}")
            self._checks += 1
        if self._checks <= self._last:
            [_] = map(_thread.interrupt_main, [_SIGNAL])
        if error is not None:
            try:
                raise error
            finally:
                del error  # A cycle through this frame would keep the interrupted ones alive.


def every_interrupt(*, again_after=None, **options):
    """An `Interrupt` for each check in turn, until a block has run to its end without one.

    With `again_after`, each raises a second time that many checks later, in what cleans up.
    """
    for number in itertools.count():
        numbers = [number] if again_after is None else [number, number + again_after]
        interrupt = Interrupt(*numbers, **options)
        yield interrupt
        if not interrupt.fired:
            assert number > 0, "the block has no place for an interrupt"
            return
