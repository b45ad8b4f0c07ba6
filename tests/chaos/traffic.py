"""Numbered, checksummed messages among all the ranks of a group, with timeouts and cancels.

A message is an array of words: a checksum, its number, then noise. Its tag says how long it is.
Most messages come in runs, as the rows of one array, which costs the least to make and to check.
"""

import contextlib
import random
import threading
from collections import Counter, defaultdict, deque
from zlib import crc32

import numpy as np
from support.children import DEADLINE
from support.ranks import in_thread

import tensorwire as tw

# Words in a message, and how often it is sent. The rare sizes take most of the time.
SIZES = {16: 0, 2: 400, 200: 400, 2049: 100, 6000: 50, 20_000: 25, 70_000: 25, 550_000: 1}
WORDS = [*SIZES]
TAGS = [tag for tag, weight in enumerate(SIZES.values()) for _ in range(weight)]
RUN, END = 0, len(WORDS)
SHIFTS = 1021
NOISE = np.random.default_rng(0).integers(0, 2**32, max(WORDS) + SHIFTS, np.uint32)
BLANK = 0xA5A5A5A5
TIMEOUTS = (0, 0.001, 0.02, 0.02)


def checksums(rows, sender):
    return [crc32(row, sender) for row in rows[:, 1:]]


class Party:
    """One thread's side of the traffic. `tally[peer]` sums up the messages that count."""

    def __init__(self, group, seed):
        self.group = group
        self.random = random.Random(seed)
        self.tally = defaultdict(lambda: [0, 0])
        self.events = Counter()
        self.blamed = set()

    def count(self, peer, numbers):
        if numbers:
            self.tally[peer][0] += len(numbers)
            self.tally[peer][1] += sum(numbers)

    def attempt(self, call, *args, **options):
        """Return what the call does in a list, which is empty if it had no effect."""
        try:
            return [call(*args, **options)]
        except tw.TimeoutError:
            self.events["timeouts"] += 1
        except tw.PeerLostError as error:
            self.blamed.add(error.rank)
        return []

    def wait_or_cancel(self, request):
        # A receive that is too late to cancel waits again if its sender withdraws.
        while not request.done():
            if request.cancel():
                self.events["cancels"] += 1
                return []
            with contextlib.suppress(tw.Error):
                request.wait(timeout=0.05)
        return self.attempt(request.wait)


class Sender(Party):
    def __init__(self, group, seed):
        super().__init__(group, seed)
        self._number = 0

    def run(self, stop):
        while not stop.is_set():
            peer = self.random.choice([p for p in range(self.group.size) if p not in self.blamed])
            tags = self.random.choices(TAGS, k=self.random.choice((1, 8, 32)))
            self.random.choice((self._send, self._start_and_cancel))(peer, tags)
            self._send_run(peer)
        ends = [self.group.isend(None, peer, END) for peer in range(self.group.size)]
        for end in ends:
            with contextlib.suppress(tw.PeerLostError):
                end.wait(DEADLINE)

    def _make(self, tag):
        self._number += 1
        shift = self._number % SHIFTS
        words = NOISE[shift : shift + WORDS[tag]].copy()
        words[1] = self._number
        words[0] = crc32(words[1:], self.group.rank)
        return words

    def _settle(self, peer, words, was_sent):
        if was_sent:
            self.count(peer, [words.item(1)])
        words.fill(0)  # A late read of the array fails the receiver's checksum.

    def _send(self, peer, tags):
        timeout = self.random.choice(TIMEOUTS)
        for tag in tags:
            words = self._make(tag)
            was_sent = self.attempt(self.group.send, words, peer, tag, timeout=timeout)
            self._settle(peer, words, was_sent)
            if not was_sent:
                return

    def _send_run(self, peer):
        # A message costs the kernel several times as much over TCP.
        count = 100 if self.group.transport(peer) == "tcp" else 1000
        rows = NOISE[: count * WORDS[RUN]].reshape(count, -1).copy()
        numbers = rows[:, 1] = range(self._number + 1, self._number + 1 + count)
        self._number += count
        rows[:, 0] = checksums(rows, self.group.rank)
        unsent = iter(rows)

        def send_all(send, timeout):
            for row in unsent:
                send(row, peer, RUN, timeout=timeout)

        if not self.attempt(send_all, self.group.send, self.random.choice(TIMEOUTS)):
            numbers = numbers[: count - 1 - sum(1 for _ in unsent)]
        self.count(peer, numbers)
        rows.fill(0)

    def _start_and_cancel(self, peer, tags):
        arrays = [self._make(tag) for tag in tags]
        requests = [self.group.isend(x, peer, tag) for x, tag in zip(arrays, tags, strict=True)]
        self.attempt(tw.wait_all, requests, timeout=self.random.choice(TIMEOUTS))
        for words, request in zip(arrays, requests, strict=True):
            self._settle(peer, words, self.wait_or_cancel(request))


class Receiver(Party):
    def __init__(self, group, seed):
        super().__init__(group, seed)
        self._last = Counter()  # by sender, and tag or tw.ANY
        self._ended = set()
        self._returned = deque()  # buffers whose call is over

    def run(self, on_progress):
        while len(self._ended | self.group.lost) < self.group.size:
            for _ in range(8):
                [status] = self.attempt(self.group.probe, tw.ANY, tw.ANY, timeout=0.02) or [None]
                if status is None or self.random.random() < 0.1:
                    self._post_and_cancel()
                elif status.tag == RUN:
                    self._receive_run(status.source)
                else:
                    self._receive(status)
            self._check_returned_buffers(keep=8)
            on_progress(sum(count for count, _ in self.tally.values()))
        self._check_returned_buffers(keep=0)

    def _accept(self, words, status, wanted_tag):
        source, tag = status.source, status.tag
        assert source not in self._ended, f"a message from rank {source} came after its last"
        if tag == END:
            self._ended.add(source)
            return
        assert len(words) == WORDS[tag]
        assert words.item(0) == crc32(words[1:], source), f"corrupt message from rank {source}"
        self._accept_numbers(source, tag, wanted_tag, [words.item(1)])

    def _accept_numbers(self, source, tag, wanted_tag, numbers):
        last = self._last
        order = [max(last[source, tag], last[source, tw.ANY]), *numbers]
        assert order == sorted({*order}), f"rank {source}'s messages came in the order {order}"
        last[source, tag] = last[source, wanted_tag] = order[-1]
        self.count(source, numbers)

    def _accept_into(self, buffer, statuses):
        for status in statuses:
            self._accept(buffer, status, status.tag)
        buffer.fill(BLANK)
        self._returned.append(buffer)

    def _check_returned_buffers(self, keep):
        while len(self._returned) > keep:
            assert (self._returned.popleft() == BLANK).all(), "a buffer was written after its call"

    def _any_source(self):
        return self.random.choice((tw.ANY, self.random.randrange(self.group.size)))

    def _receive(self, status):
        if status.tag != END and self.random.random() < 0.5:
            buffer = np.empty(WORDS[status.tag], np.uint32)
            place = (status.source, status.tag)
            self._accept_into(buffer, self.attempt(self.group.recv_into, buffer, *place, timeout=0))
        else:
            timeout = self.random.choice(TIMEOUTS)
            for received in self.attempt(self.group.recv_from, tw.ANY, tw.ANY, timeout=timeout):
                self._accept(*received, tw.ANY)

    def _receive_run(self, source):
        buffer = np.empty((100, WORDS[RUN]), np.uint32)
        requests = [self.group.irecv_into(row, source, RUN) for row in buffer]
        rows = buffer[[bool(self.wait_or_cancel(request)) for request in requests]]
        assert rows[:, 0].tolist() == checksums(rows, source), f"corrupt run from rank {source}"
        self._accept_numbers(source, RUN, RUN, rows[:, 1].tolist())
        self._accept_into(buffer, [])

    def _post_and_cancel(self):
        posted = []
        variety = self.random.choice((0, 0.1, 1))
        for _ in range(self.random.choice((2, 8, 32))):
            if self.random.random() >= variety:
                posted.append((self.group.irecv(tw.ANY, tw.ANY), None))
            elif self.random.random() < 0.5:
                posted.append((self.group.irecv(self._any_source(), tw.ANY), None))
            else:
                tag = self.random.choice((*range(END - 1), self.random.randrange(END)))
                buffer = np.empty(WORDS[tag], np.uint32)
                posted.append((self.group.irecv_into(buffer, self._any_source(), tag), buffer))
        self.attempt(posted[-1][0].wait, timeout=self.random.choice(TIMEOUTS))
        # In the order posted, which is the order that the messages must be in.
        for request, buffer in posted:
            results = self.wait_or_cancel(request)
            if buffer is not None:
                self._accept_into(buffer, results)
            elif results:
                self._accept(results[0], request.status, tw.ANY)


class Traffic:
    """A sending and a receiving thread on a new group of all the ranks."""

    def __init__(self, comm, seed, on_progress):
        self.group = comm.group(range(comm.size))
        self._stop = threading.Event()
        self._sender = Sender(self.group, f"{seed} sender")
        self._receiver = Receiver(self.group, f"{seed} receiver")
        self.threads = [
            in_thread(self._sender.run, self._stop),
            in_thread(self._receiver.run, on_progress),
        ]

    def stop(self):
        self._stop.set()

    def report(self):
        for thread in self.threads:
            thread.result(DEADLINE)
        return {
            "sent": dict(self._sender.tally),
            "received": dict(self._receiver.tally),
            "lost": self.group.lost | self._sender.blamed | self._receiver.blamed,
            "events": self._sender.events + self._receiver.events,
        }
