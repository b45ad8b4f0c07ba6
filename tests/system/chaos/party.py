"""One thread's part in some work, and how its calls meet timeouts, interrupts and shortages."""

import random
import time
from array import array
from collections import Counter, defaultdict, deque
from functools import partial
from itertools import starmap

from support.children import DEADLINE
from system.chaos.shortage import shortage

import tensorwire as tw

TIMEOUTS = (0, 0.001, 0.02, 0.02)


class Books:
    """What a party did. The conductor compares the books of all the ranks."""

    def __init__(self):
        # Numbers of messages, by peer. A send that was interrupted may or may not arrive.
        self.sent, self.doubtful, self.received = (defaultdict(partial(array, "I")) for _ in "sdr")
        self.blamed = set()
        self.rounds = {}  # of collectives
        self.events = Counter()


class Party:
    """Subclasses have a `run`, which goes on until `stopping`, and blocks only in `attempt`."""

    can_be_interrupted = True
    patience = DEADLINE  # for one call

    def __init__(self, seed):
        self.random = random.Random(f"{seed} {type(self).__name__}")
        self.books = Books()
        self.stopping = self.in_main_thread = self.exposed = self.armed = False
        self.failure = None  # the type of the last attempt's error
        self._results = deque()

    def attempt(self, call, *args, **options):
        """Return what the call does in a list, which is empty if it failed as a call may."""
        # No bytecode runs between the call's return and the storing of its result, so no signal
        # handler can come between them. Nor does a deque need memory for it.
        calling = starmap(partial(call, *args, **options), [()])
        self.failure, began = None, time.monotonic()
        try:
            try:
                shortage.expose(self)
                self.armed = True
                self._results.extend(calling)
            finally:
                self.armed = False
                shortage.shelter(self)
        except (tw.TimeoutError, tw.PeerLostError, KeyboardInterrupt, MemoryError) as error:
            self.failure = type(error)
            if isinstance(error, tw.PeerLostError):
                self.books.blamed.add(error.rank)
            elif isinstance(error, tw.TimeoutError):
                self.books.events["timeouts"] += 1
            elif isinstance(error, MemoryError):
                self.books.events["memory errors"] += 1
            else:
                self.books.events["interrupted calls"] += 1
        assert time.monotonic() - began < self.patience, f"{call} hung, and then {self.failure=}"
        return [self._results.pop()] if self._results else []

    def insist(self, call, *args, **options):
        """Repeat a call until it works, or its peer is lost."""
        while not (result := self.attempt(call, *args, **options)):
            if self.failure is tw.PeerLostError:
                break
        return result

    def nap(self, longest):
        self.attempt(time.sleep, self.random.uniform(0, longest))

    def note_send(self, peer, number, result):
        if result:
            self.books.sent[peer].append(number)
        elif self.failure is KeyboardInterrupt:
            self.books.doubtful[peer].append(number)

    def wait_or_cancel(self, request):
        # A receive that is too late to cancel waits again if its sender withdraws.
        while not request.done():
            if request.cancel():
                self.books.events["cancels"] += 1
                return []
            self.attempt(request.wait, timeout=0.05)
        # One that has a status has its message, however often the waiting fails.
        while not (result := self.attempt(request.wait)) and request.status is not None:
            pass
        return result

    def close(self):
        """Called once every rank has finished."""
