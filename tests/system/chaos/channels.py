"""A ring of channels that carry numbered, checksummed values."""

from system.chaos.party import TIMEOUTS, Party
from system.chaos.traffic import TAGS, make_message, number_of

import tensorwire as tw


class Producer(Party):
    def __init__(self, comm, seed, depth):
        super().__init__(seed)
        self._rank, self._peer = comm.rank, (comm.rank + 1) % comm.size
        self._channel = tw.Channel(comm, self._peer, depth=depth)

    def run(self):
        number = 0
        while not self.stopping and not self.books.blamed:
            number += 1
            tag = self.random.choice(TAGS)
            words = make_message(tag, number, self._rank)
            value = {"tag": tag, "words": words}
            was_sent = self.attempt(self._channel.send, value, timeout=self.random.choice(TIMEOUTS))
            self.note_send(self._peer, number, was_sent)
            words.fill(0)
            if self.random.random() < 0.1:
                self.nap(0.05)
        self.insist(self._channel.close)


class Consumer(Party):
    def __init__(self, comm, seed, depth):
        super().__init__(seed)
        self._peer = (comm.rank - 1) % comm.size
        self._channel = tw.Channel(comm, self._peer, depth=depth)

    def run(self):
        numbers = self.books.received[self._peer]
        try:
            while not self.books.blamed:
                for value in self.attempt(self._channel.recv, timeout=self.random.choice(TIMEOUTS)):
                    number = number_of(value["words"], value["tag"], self._peer)
                    assert not numbers or number > numbers[-1], f"{number} came after {numbers[-1]}"
                    numbers.append(number)
        except EOFError:
            pass
        self.books.events["channel values"] = len(numbers)

    def close(self):
        self._channel.close()


def channels(comm, seed, keepers):
    depth = (1, 2, 32)[comm.size % 3]
    return [Producer(comm, seed, depth), Consumer(comm, seed, depth)]
