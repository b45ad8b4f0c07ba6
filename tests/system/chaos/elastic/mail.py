"""A member's numbered, checksummed messages on one communicator."""

import contextlib

from support.children import DEADLINE
from system.chaos.party import TIMEOUTS, Books
from system.chaos.traffic import WORDS, make_message, number_of

import tensorwire as tw

# Small ones, those that are sent unasked, and those that wait for their receive.
TAGS = [tag for tag, weight in enumerate((0, 20, 20, 10, 5, 5, 5, 1)) for _ in range(weight)]
LARGE_WORDS = 70_000


class Mail:
    def __init__(self, party, comm, numbers):
        """`numbers` runs on across communicators, so a message on the wrong one shows."""
        self._party, self._comm, self._numbers = party, comm, numbers
        self._books = Books()
        self._sends = []

    def send_some(self):
        party, comm, books = self._party, self._comm, self._books
        for tag in party.random.choices(TAGS, k=party.random.choice((1, 4, 8))):
            peer, number = party.random.randrange(comm.size), next(self._numbers)
            words = make_message(tag, number, comm.rank)
            if party.random.random() < 0.7:
                self._sends.append((peer, number, comm.isend(words, peer, tag)))
            elif party.attempt(comm.send, words, peer, tag, timeout=party.random.choice(TIMEOUTS)):
                books.sent[peer].append(number)
            elif party.failure is KeyboardInterrupt:
                books.doubtful[peer].append(number)
            elif party.failure is tw.PeerLostError:
                books.blamed.add(peer)

    def receive_some(self):
        """Those that have come. The rest are left for later, or for the drain."""
        party, comm = self._party, self._comm
        while any(party.attempt(comm.probe, tw.ANY, tw.ANY)) and self._accept(
            party.attempt(comm.recv_from, tw.ANY, tw.ANY, timeout=0)
        ):
            self._books.events["timely messages"] += 1
        self._settle_sends([one for one in self._sends if one[-1].done()])

    def drain(self):
        """Once a regroup has replaced the communicator. Returns the books."""
        party, books = self._party, self._books
        for peer in range(self._comm.size):
            # A peer that has closed the old communicator counts as lost in it, and ends this too.
            with contextlib.suppress(tw.ClosedError):
                while received := party.insist(self._comm.recv_from, peer, tw.ANY):
                    self._accept(received)
                    books.events["drained messages"] += 1
                    is_large = WORDS[received[0][1].tag] >= LARGE_WORDS
                    books.events["large drained messages"] += is_large
        self._settle_sends([*self._sends])
        self._comm.close()
        return books

    def _accept(self, received):
        for words, status in received:
            number = number_of(words, status.tag, status.source)
            numbers = self._books.received[status.source]
            assert not numbers or number > numbers[-1], f"{number} came after {numbers[-1]}"
            numbers.append(number)
        return received

    def _settle_sends(self, sends):
        for peer, number, request in sends:
            self._sends.remove((peer, number, request))
            try:
                request.wait(DEADLINE)
            except tw.PeerLostError:
                self._books.blamed.add(peer)
            else:
                self._books.sent[peer].append(number)
