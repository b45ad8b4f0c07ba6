"""Counters on two parameter servers, which must add up in every state that a client reads.

Each client raises `ahead` and then `behind`, which are on different servers. In one update it also
adds to `left` and `right`, which are too, and to a total that all share.
"""

import itertools
import math

import numpy as np
from support.children import DEADLINE
from system.chaos.party import TIMEOUTS, Party

from tensorwire import params
from tensorwire.params._protocol import owner_of

TOTAL_LENGTH = 5000


def keys_of(client, servers):
    def key_on(server, name):
        keys = (f"{name} {client} {salt}" for salt in itertools.count())
        return next(key for key in keys if owner_of(key, servers) == server)

    one, other = servers[:: 1 if client % 2 else -1]
    places = {"ahead": one, "behind": other, "left": one, "right": other, "alone": one}
    return {name: key_on(server, name) for name, server in places.items()}


class Host(Party):
    can_be_interrupted = False
    patience = math.inf

    def __init__(self, comm, seed, servers, keys):
        super().__init__(seed)
        values = {key: 0 for own in keys.values() for key in own.values()}
        values["total"] = np.zeros(TOTAL_LENGTH, np.int64)
        self._server = params.Server(comm, values, servers=servers)
        self._error = None

    def run(self):
        if not self.attempt(self._serve):
            raise AssertionError("the server ended") from self._error

    def _serve(self):
        try:
            self._server.serve()
        except BaseException as error:  # `attempt` keeps only its type.
            self._error = error
            raise


class Counting(Party):
    def __init__(self, comm, seed, servers, keys):
        super().__init__(seed)
        self._client = params.Client(comm, servers)
        self._keys, self._own = keys, keys[comm.rank]
        # A call that failed may still be applied.
        self._least, self._most = {"left": 0, "alone": 0}, {"left": 0, "alone": 0}
        self._step = 0

    def run(self):
        while not self.stopping and not self.books.blamed:
            action = self.random.choice((self._add, self._add_to_both, self._raise, self._read))
            action(self.random.choice(TIMEOUTS) if self.random.random() < 0.1 else DEADLINE)
            self.nap(0.01)
        self._read(DEADLINE)
        self.insist(self._client.close)

    def _count(self, name, results):
        self._least[name] += len(results)
        self._most[name] += 1
        self.books.events["parameter updates"] += len(results)

    def _check(self, name, value):
        least, most = self._least[name], self._most[name]
        assert least <= value <= most, f"{name} is {value}, after {least} to {most} additions"
        self._least[name] = value

    def _add(self, timeout):
        results = self.attempt(self._client.add, self._own["alone"], timeout=timeout)
        self._count("alone", results)
        for value in results:
            self._check("alone", value)

    def _add_to_both(self, timeout):
        ones = {self._own["left"]: 1, self._own["right"]: 1}
        ones["total"] = np.ones(TOTAL_LENGTH, np.int64)
        results = self.attempt(self._client.store_many, ones, "accumulate", timeout=timeout)
        self._count("left", results)

    def _raise(self, _timeout):
        self._step += 1
        for name in ("ahead", "behind"):
            if not self.insist(self._client.store, self._own[name], self._step, timeout=DEADLINE):
                return

    def _read(self, timeout):
        wanted = ["total", *(key for own in self._keys.values() for key in own.values())]
        for state in self.attempt(self._client.get_many, wanted, timeout=timeout):
            for own in self._keys.values():
                seen = {name: state[key] for name, key in own.items()}
                assert seen["left"] == seen["right"], f"half of an update was read: {seen}"
                assert seen["ahead"] - seen["behind"] in (0, 1), f"{seen} never existed"
            added = sum(state[own["left"]] for own in self._keys.values())
            assert (state["total"] == added).all(), f"{added} additions made {state['total']}"
            for name in self._least:
                self._check(name, state[self._own[name]])
            self.books.events["parameter reads"] += 1


def counters(comm, seed, keepers):
    servers = sorted(keepers[1:])
    keys = {rank: keys_of(rank, servers) for rank in range(comm.size) if rank not in servers}
    return [(Host if comm.rank in servers else Counting)(comm, seed, servers, keys)]
