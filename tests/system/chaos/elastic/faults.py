"""What can befall an elastic job. Each fault finds it settled, and may leave it too small."""

import contextlib
import os
import signal
import time

import psutil
from system.chaos.elastic.reports import LEFT_OUT, TOO_FEW, majority_of

HOSTS = range(3)
SERVER_HOST, SERVER_PORT = 0, 7000
AMPLE_BUDGET = "256MiB"
# How often each comes in a round. The last two take 5 and 10 s.
FAULTS = {
    "kill_one": 2,
    "kill_rank_0": 3,
    "kill_several": 2,
    "kill_majority": 1,
    "kill_host": 2,
    "kill_in_regroup": 6,
    "add_newcomers": 2,
    "kill_waiting_newcomer": 1,
    "stop_waiting_newcomer": 1,
    "kill_in_admission": 3,
    "stop_in_admission": 2,
    "stop_member": 2,
    "interrupt": 3,
    "cut_connection": 3,
    "brief_partition": 2,
    "kill_client": 2,
    "lasting_partition": 1,
    "freeze_in_admission": 1,
}
MEMBER_POINTS = {"agreeing": 4, "decided": 1, "linking": 1, "returned": 1}  # and most passes


class Faults:
    """A fault returns False if there was nothing to strike."""

    def __init__(self, network, cast, dice):
        self._network, self._cast, self._random = network, cast, dice
        self.server_address = network.hosts[SERVER_HOST].url(SERVER_PORT)
        self.keeper = None
        """A member that is spared."""

    def settings(self, process):
        budget = self._random.choice(("0", "1MiB", AMPLE_BUDGET))
        process.has_room = budget == AMPLE_BUDGET
        return {
            "TENSORWIRE_BUDGET": budget,
            "TENSORWIRE_CROSS_MEMORY": self._random.choice(("on", "on", "off")),
        }

    def start_newcomers(self, hosts, wire=None):
        """They apply at one moment, so that one regroup may admit several. The first is wired."""
        newcomers = [self._cast.start(host) for host in hosts]
        self._cast.members += newcomers
        if wire:
            newcomers[0].ask("arm", *wire)
        for one in newcomers:
            one.order("apply", self._random.random(), self.settings(one))
        for one in newcomers:
            # A kill can come before the answer, which is then of no use.
            if not (wire and one is newcomers[0]):
                one.answer()
        return newcomers

    def any_hosts(self, count):
        return self._random.choices(HOSTS, k=count)

    def start_client(self, host):
        self._cast.clients.append(client := self._cast.start(host))
        client.ask("visit", self.server_address, self._random.random())

    def kill_one(self):
        self._cast.kill(self._random.choice(self._mortals()))
        self._add_mischief()

    def kill_rank_0(self):
        if self.keeper:
            return False
        self._cast.kill(self._cast.ranked()[0])
        self._add_mischief()

    def kill_several(self):
        self._cast.kill(*self._random.sample(self._mortals(), 2))
        self._add_mischief()

    def kill_majority(self):
        """The rest must stand still until newcomers make up the number."""
        cast = self._cast
        victims = self._random.sample(self._mortals(), majority_of(len(cast.members)))
        for victim in victims:  # Or the job might shrink between two of the kills.
            os.kill(victim.pid, signal.SIGSTOP)
        for victim in victims:
            self._await_stop(victim)
        cast.kill(*victims)
        self._await_outcome(cast.members, TOO_FEW)

    def kill_host(self):
        cast = self._cast
        hosts = {one.host for one in cast.members}
        if len(hosts) < 2:
            return False
        host = self._random.choice(sorted(hosts - {self.keeper and self.keeper.host}))
        cast.kill(*(one for one in cast.members + cast.clients if one.host == host))
        cast.wait_until(self._has_noticed_deaths, "the loss of a host to be noticed")

    def kill_in_regroup(self):
        cast, mortals = self._cast, self._mortals()
        # The oldest leads the agreement, and the next takes over from it.
        candidates = self._random.choice((mortals[:2], mortals))
        victims = self._random.sample(candidates, self._random.randint(1, 2))
        for victim in victims:
            victim.has_tripped = False  # It may have stopped itself as a newcomer.
            point = self._random.choice([*MEMBER_POINTS])
            victim.order("arm", point, self._random.randrange(MEMBER_POINTS[point]), signal.SIGKILL)
        while not all(victim.has_tripped for victim in victims):
            self.start_newcomers(self.any_hosts(self._random.randint(1, 2)))
            cast.settle()

    def add_newcomers(self):
        self.start_newcomers(self.any_hosts(self._random.randint(1, 3)))
        self._add_mischief()

    def kill_waiting_newcomer(self):
        with self._waiting_newcomer() as newcomer:
            self._cast.kill(newcomer)

    def stop_waiting_newcomer(self):
        with self._waiting_newcomer() as newcomer:
            os.kill(newcomer.pid, signal.SIGSTOP)
        self._pause()
        os.kill(newcomer.pid, signal.SIGCONT)

    def kill_in_admission(self):
        self._admit_until(self._random.randrange(len(self._cast.members)), signal.SIGKILL)

    def stop_in_admission(self):
        newcomer = self._admit_until(
            self._random.randrange(len(self._cast.members)), signal.SIGSTOP
        )
        self._pause()
        os.kill(newcomer.pid, signal.SIGCONT)
        newcomer.answer()  # to its order to apply

    def freeze_in_admission(self):
        """The job must give up on it, and it must not go on alone once it wakes."""
        cast = self._cast
        newcomer = self._admit_until(0, signal.SIGSTOP, most=1)
        cast.set_apart(newcomer)
        cast.settle()
        os.kill(newcomer.pid, signal.SIGCONT)
        self._await_outcome([newcomer], LEFT_OUT)
        cast.kill(newcomer)

    def stop_member(self):
        with self._stopped(self._random.choice(self._cast.members)):
            self._pause()

    def interrupt(self):
        """A few signals, which count only if one of them raised in a call."""
        victim = self._random.choice(self._cast.members)
        before = victim.ask("interrupts")
        for _ in range(10):
            os.kill(victim.pid, signal.SIGINT)
            time.sleep(0.003)
        return victim.ask("interrupts") > before

    def cut_connection(self):
        """The younger end must go, and nobody else."""
        cast, ranked = self._cast, self._cast.ranked()
        pairs = [(a, b) for r, b in enumerate(ranked) for a in ranked[:r] if a.host != b.host]
        if not pairs:
            return False
        older, younger = self._random.choice(pairs)
        end = self._random.choice((older, younger))
        other = younger if end is older else older
        [(near, far)] = end.ask("connections") & {two[::-1] for two in other.ask("connections")}
        cast.set_apart(younger)
        self._network.hosts[end.host].shell(f"ss --tcp --kill src {near} dst {far}")
        self._await_outcome([younger], LEFT_OUT)
        cast.kill(younger)

    def brief_partition(self):
        with self._network.kept_apart(*self._random.sample(self._network.hosts, 2)):
            self._pause()

    def lasting_partition(self):
        cast, network = self._cast, self._network
        sides = {host: [one for one in cast.members if one.host == host] for host in HOSTS}
        hosts = [
            host
            for host, side in sides.items()
            if side and self.keeper not in side and 2 * len(side) < len(cast.members)
        ]
        if not hosts:
            return False
        host = self._random.choice(hosts)
        clients = [one for one in cast.clients if (one.host == host) != (host == SERVER_HOST)]
        cast.set_apart(*sides[host], *clients)
        for other in {*HOSTS} - {host}:
            network.partition(network.hosts[host], network.hosts[other])
        self._await_outcome(sides[host], TOO_FEW)
        cast.settle()
        network.heal()
        cast.settle()
        assert all(one.outcome == TOO_FEW for one in sides[host]), "both sides went on"
        cast.kill(*sides[host], *clients)

    def kill_client(self):
        self._cast.kill(self._random.choice(self._cast.clients))

    def _mortals(self):
        return [one for one in self._cast.ranked() if one is not self.keeper]

    def _pause(self):
        time.sleep(self._random.choice((0.005, 0.03, 0.1, 0.3)))

    def _add_mischief(self):
        """Something that loses no rank, while the job copes with a change."""
        self._random.choice(
            (
                self.stop_member,
                self.interrupt,
                self.brief_partition,
                lambda: self.start_newcomers(self.any_hosts(1)),
                lambda: None,
            )
        )()

    def _has_noticed_deaths(self):
        """Whether the members have gone on without the dead, or have found themselves too few."""
        cast = self._cast
        return all(
            one.outcome == TOO_FEW
            or {*cast.ledger.processes_of(one.step.generation)} == {*cast.members}
            for one in cast.members
        )

    def _await_outcome(self, processes, outcome):
        self._cast.wait_until(
            lambda: all(one.outcome == outcome for one in processes), f"{processes} to be {outcome}"
        )

    def _await_stop(self, process):
        status = psutil.Process(process.pid).status
        self._cast.wait_until(lambda: status() == psutil.STATUS_STOPPED, f"{process} to stop")

    @contextlib.contextmanager
    def _stopped(self, process):
        os.kill(process.pid, signal.SIGSTOP)
        self._await_stop(process)
        yield
        os.kill(process.pid, signal.SIGCONT)

    @contextlib.contextmanager
    def _waiting_newcomer(self):
        """A stopped member keeps the job from admitting it."""
        with self._stopped(self._random.choice(self._cast.members)):
            [newcomer] = self.start_newcomers(self.any_hosts(1))
            self._cast.wait_until(lambda: newcomer.ask("has_applied"), "an application")
            yield newcomer

    def _admit_until(self, calls, signal_number, most=3):
        """Returns a newcomer that has signalled itself after so many members' calls."""
        hosts = self.any_hosts(self._random.randint(1, most))
        newcomer, *_ = self.start_newcomers(hosts, ("called", calls, signal_number))
        self._cast.wait_until(lambda: newcomer.has_tripped, "an admission to begin")
        if signal_number == signal.SIGSTOP:
            self._await_stop(newcomer)
        return newcomer
