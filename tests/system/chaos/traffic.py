"""Numbered, checksummed messages among all the ranks of a group, with timeouts and cancels.

A message is an array of words: a checksum, its number, then noise. Its tag says how long it is.
Most messages come in runs, as the rows of one array, which costs the least to make and to check.
"""

import contextlib
import operator
import time
from collections import Counter, deque
from functools import partial
from itertools import repeat, starmap
from zlib import crc32

import numpy as np
from support.children import DEADLINE
from system.chaos.party import TIMEOUTS, Party

import tensorwire as tw

# Words in a message, and how often it is sent. The rare sizes take most of the time.
SIZES = {16: 0, 2: 400, 200: 400, 2049: 100, 6000: 50, 20_000: 25, 70_000: 25, 550_000: 1}
WORDS = [*SIZES]
TAGS = [tag for tag, weight in enumerate(SIZES.values()) for _ in range(weight)]
RUN, END = 0, len(WORDS)
SHIFTS = 1021
NOISE = np.random.default_rng(0).integers(0, 2**32, max(WORDS) + SHIFTS, np.uint32)
MESSAGES_A_SECOND = 10_000  # from each sender, so that the other work gets some of the cores
BLANK = 0xA5A5A5A5
_PLACES = [*range(2000)]
_WEIGHTS = NOISE[: WORDS[RUN] - 1] | 1  # Odd, so that a change to any one word changes the sum.


def make_message(tag, number, sender):
    shift = number % SHIFTS
    words = NOISE[shift : shift + WORDS[tag]].copy()
    words[1] = number
    words[0] = crc32(words[1:], sender)
    return words


def checksums(rows, sender):
    return rows[:, 1:] @ _WEIGHTS + np.uint32(sender)


def number_of(words, tag, sender):
    assert len(words) == WORDS[tag]
    checksum = checksums(words[None], sender)[0] if tag == RUN else crc32(words[1:], sender)
    assert words.item(0) == checksum, f"corrupt message from rank {sender}"
    return words.item(1)


class Sender(Party):
    def __init__(self, group, seed):
        super().__init__(seed)
        self.group = group
        self._number = 0
        self._began = time.monotonic()

    def run(self):
        while not self.stopping:
            peers = [peer for peer in range(self.group.size) if peer not in self.books.blamed]
            self.send_some(self.random.choice(peers))
        ends = [self.group.isend(None, peer, END) for peer in range(self.group.size)]
        for end in ends:
            with contextlib.suppress(tw.PeerLostError):
                end.wait(DEADLINE)

    def send_some(self, peer):
        tags = self.random.choices(TAGS, k=self.random.choice((1, 8, 32)))
        self.random.choice((self.send, self._start_and_cancel))(peer, tags)
        if self._number < MESSAGES_A_SECOND * (time.monotonic() - self._began):
            self._send_run(peer)
        else:
            self.nap(0.02)

    def send(self, peer, tags):
        timeout = self.random.choice(TIMEOUTS)
        for tag in tags:
            words = self._make(tag)
            was_sent = self.attempt(self.group.send, words, peer, tag, timeout=timeout)
            self.note_send(peer, self._number, was_sent)
            words.fill(0)  # A late read of the array fails the receiver's checksum.
            if not was_sent:
                return

    def _make(self, tag):
        self._number += 1
        return make_message(tag, self._number, self.group.rank)

    def _send_run(self, peer):
        # A message costs the kernel several times as much over TCP.
        count = 100 if self.group.transport(peer) == "tcp" else 2000
        rows = NOISE[: count * WORDS[RUN]].reshape(count, -1).copy()
        rows[:, 1] = np.arange(self._number + 1, self._number + 1 + count)
        self._number += count
        rows[:, 0] = checksums(rows, self.group.rank)
        untried = iter([*rows])

        def send_all(send, timeout):
            for row in untried:
                send(row, peer, RUN, timeout=timeout)

        was_sent = self.attempt(send_all, self.group.send, timeout=self.random.choice(TIMEOUTS))
        if tried := count - operator.length_hint(untried):
            self.books.sent[peer].frombytes(rows[: tried - 1, 1].tobytes())
            self.note_send(peer, rows.item(tried - 1, 1), was_sent)
        rows.fill(0)

    def _start_and_cancel(self, peer, tags):
        started = {}
        for tag in tags:
            words = self._make(tag)
            for request in self.attempt(self.group.isend, words, peer, tag):
                started[request] = words
        self.attempt(tw.wait_all, [*started], timeout=self.random.choice(TIMEOUTS))
        for request, words in started.items():
            if self.wait_or_cancel(request):
                self.books.sent[peer].append(words.item(1))
            words.fill(0)


class Receiver(Party):
    def __init__(self, group, seed):
        super().__init__(seed)
        self.group = group
        self._last = Counter()  # by sender, and tag or tw.ANY
        self._ended = set()
        self._returned = deque()  # buffers whose call is over

    def run(self):
        while len(self._ended | self.group.lost) < self.group.size:
            self.receive_some()
            self._check_returned_buffers(keep=8)
        self._check_returned_buffers(keep=0)
        self.books.blamed |= self.group.lost

    def close(self):
        self.group.close()

    def receive_some(self):
        [status] = self.attempt(self.group.probe, tw.ANY, tw.ANY, timeout=0.02) or [None]
        if status is None or self.random.random() < 0.1:
            self._post_and_cancel()
        elif status.tag == RUN:
            self.random.choice((self._post_run, self._receive_run))(status.source)
        else:
            self._receive(status)

    def accept(self, words, status, wanted_tag):
        source, tag = status.source, status.tag
        assert source not in self._ended, f"a message from rank {source} came after its last"
        if tag == END:
            self._ended.add(source)
        else:
            number = number_of(words, tag, source)
            self._advance(source, tag, wanted_tag, number, number)
            self.books.received[source].append(number)

    def _advance(self, source, tag, wanted_tag, first, final):
        last = self._last
        before = max(last[source, tag], last[source, tw.ANY])
        assert first > before, f"rank {source}'s message {first} came after {before}"
        last[source, tag] = last[source, wanted_tag] = final

    def _accept_run(self, rows, source):
        if len(rows):
            assert (rows[:, 0] == checksums(rows, source)).all(), f"corrupt run from rank {source}"
            numbers = rows[:, 1]
            assert (numbers[1:] > numbers[:-1]).all(), f"rank {source}'s run came as {numbers}"
            self._advance(source, RUN, RUN, numbers.item(0), numbers.item(-1))
            self.books.received[source].frombytes(numbers.tobytes())

    def _accept_into(self, buffer, statuses):
        for status in statuses:
            self.accept(buffer, status, status.tag)
        buffer.fill(BLANK)
        self._returned.append(buffer)

    def _check_returned_buffers(self, keep):
        while len(self._returned) > keep:
            assert (self._returned.popleft() == BLANK).all(), "a buffer was written after its call"

    def _any_source(self):
        return self.random.choice((tw.ANY, self.random.randrange(self.group.size)))

    def _receive(self, status):
        # Whether an interrupted `recv_into` took a message shows only in its buffer.
        if status.tag != END and not self.in_main_thread and self.random.random() < 0.5:
            buffer = np.empty(WORDS[status.tag], np.uint32)
            place = (status.source, status.tag)
            self._accept_into(buffer, self.attempt(self.group.recv_into, buffer, *place, timeout=0))
        else:
            timeout = self.random.choice(TIMEOUTS)
            for received in self.attempt(self.group.recv_from, tw.ANY, tw.ANY, timeout=timeout):
                self.accept(*received, tw.ANY)

    def _receive_run(self, source):
        """Plain receives, until one fails."""
        rows = [None] * len(_PLACES)
        receiving = starmap(partial(self.group.recv, source, RUN, timeout=0), repeat(()))
        # As in `attempt`, storing a result takes neither bytecode nor memory.
        self.attempt(any, map(operator.setitem, repeat(rows), _PLACES, receiving))
        self._accept_run(np.array([row for row in rows if row is not None]), source)

    def _post_run(self, source):
        buffer = np.empty((100, WORDS[RUN]), np.uint32)
        requests = [self.group.irecv_into(row, source, RUN) for row in buffer]
        filled = [bool(request.status or self.wait_or_cancel(request)) for request in requests]
        self._accept_run(buffer[filled], source)
        self._accept_into(buffer, [])

    def _post_and_cancel(self):
        posted = []
        variety = self.random.choice((0, 0.1, 1))
        for _ in range(self.random.choice((2, 8, 32))):
            buffer, call = None, (self.group.irecv, tw.ANY, tw.ANY)
            if self.random.random() < variety / 2:
                call = (self.group.irecv, self._any_source(), tw.ANY)
            elif self.random.random() < variety:
                tag = self.random.choice((*range(END - 1), self.random.randrange(END)))
                buffer = np.empty(WORDS[tag], np.uint32)
                call = (self.group.irecv_into, buffer, self._any_source(), tag)
            posted += [(request, buffer) for request in self.attempt(*call)]
        if posted:
            self.attempt(posted[-1][0].wait, timeout=self.random.choice(TIMEOUTS))
        # In the order posted, which is the order that the messages must be in.
        for request, buffer in posted:
            results = self.wait_or_cancel(request)
            if buffer is not None:
                self._accept_into(buffer, results)
            elif results:
                self.accept(results[0], request.status, tw.ANY)


def traffic(comm, seed, keepers):
    group = comm.group(range(comm.size))
    return [Sender(group, seed), Receiver(group, seed)]
