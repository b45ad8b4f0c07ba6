"""Elastic jobs that grow, shrink and split across test hosts."""

import functools
import os
import shutil
import subprocess

import numpy as np
import pytest
from support.children import hear, tell, wait_until
from support.exchange import exchange, transports_for
from support.hosts import SECRET

import tensorwire as tw
from tensorwire._bootstrap.elastic.admission import Admission
from tensorwire._bootstrap.net.loop import sleep

pytestmark = pytest.mark.slow
TIMEOUT = 60
SHORT_SILENCE = {"TENSORWIRE_HOST_TIMEOUT": 2}


class Rank:
    """Lives in a child, and runs the methods that the test names."""

    def __init__(self, is_founder):
        begin = functools.partial(tw.init, elastic=True) if is_founder else tw.join
        self.comm = begin(timeout=TIMEOUT)

    def serve(self):
        tell()
        while True:
            method, args = hear()
            tell(getattr(self, method)(*args))

    def regroup_until(self, size, min_size=1):
        """Returns this rank's view once it has used every link, or else the error."""
        origins = [*range(self.comm.size)]  # Each member's rank before this call.

        def has_size():
            if (new := self.comm.regroup(min_size)) is not self.comm:
                origins[:] = map(dict(enumerate(origins)).get, new.previous_ranks)
                self.comm = new
            return self.comm.size == size

        try:
            wait_until(has_size)
        except tw.Error as error:
            return error
        comm = self.comm
        assert comm.all_reduce(np.array([comm.rank + 1])) == size * (size + 1) // 2
        return {"rank": comm.rank, "origins": origins, "hosts": comm.hosts, "via": exchange(comm)}

    def regroup_and_share_state(self):
        """Returns the error with which the documented loop's first step ends."""
        old = self.comm
        self.comm = wait_until(lambda: (new := old.regroup()) is not old and [new])[0]
        try:
            self.comm.broadcast({"weights": np.ones(25_000)}, timeout=5)
            self.comm.all_reduce(np.ones(500), timeout=5)
        except tw.Error as error:
            return error

    def die_once_linked_with(self, members):
        answer, awaited = Admission.answer, {*members}

        async def answer_only_those(admission, connection, hello):
            if hello["member"] not in members:
                await sleep(TIMEOUT)
            await answer(admission, connection, hello)
            awaited.remove(hello["member"])
            if not awaited:
                os._exit(0)

        Admission.answer = answer_only_those
        self.comm.regroup()

    def await_loss(self):
        wait_until(lambda: self.comm.lost)

    def join_again(self):
        assert self.comm.closed
        self.comm = tw.join(timeout=TIMEOUT)

    def try_to_join(self, timeout):
        try:
            self.comm.regroup(timeout=timeout)
        except tw.Error as error:
            return error


def serve(is_founder):
    Rank(is_founder).serve()


def ask(ranks, method, *args):
    for rank in ranks:
        rank.tell((method, args))
    return [rank.hear() for rank in ranks]


class Job:
    def __init__(self, net, placement, store, **env):
        self._env = {"TENSORWIRE_STORE": store, "TENSORWIRE_SECRET": SECRET} | env
        self.ranks = net.job(serve, placement, True, env=self._env)
        self._hosts = dict(zip(self.ranks, placement, strict=True))
        for rank in self.ranks:
            rank.hear()

    def start_newcomer(self, host, **env):
        newcomer = host.start(serve, False, env=self._env | env)
        self._hosts[newcomer] = host
        newcomer.hear()
        return newcomer

    def admit(self, *hosts):
        self.regroup_to([*self.ranks, *map(self.start_newcomer, hosts)])

    def kill(self, *victims):
        for victim in victims:
            victim.close()
        self.regroup_to([rank for rank in self.ranks if rank not in victims])

    def regroup_to(self, members, min_size=1):
        """These must become the job: its survivors in their order, and then the rest."""
        survivors = [one for one in self.ranks if one in members]
        origins = [*map(self.ranks.index, survivors), *[None] * (len(members) - len(survivors))]
        views = dict(
            zip(members, ask(members, "regroup_until", len(members), min_size), strict=True)
        )
        assert all(isinstance(view, dict) for view in views.values()), views
        self.ranks = sorted(members, key=lambda one: views[one]["rank"])
        assert self.ranks[: len(survivors)] == survivors
        assert all(views[one]["origins"] == origins for one in survivors)
        placement = [self._hosts[one] for one in self.ranks]
        hosts = tuple(map([*dict.fromkeys(placement)].index, placement))
        assert [views[one]["hosts"] for one in self.ranks] == [hosts] * len(members)
        assert [views[one]["via"] for one in self.ranks] == transports_for(placement)


@pytest.fixture
def file_store(tmp_path):
    return f"file://{tmp_path}"


def listeners(host):
    """Their addresses and ports, beyond loopback."""
    ends = (line.split()[3].rsplit(":", 1) for line in host.shell("ss -Htln").splitlines())
    return [(address, int(port)) for address, port in ends if not address.startswith("127.")]


def test_a_job_on_one_host_listens_on_the_network_only_once_a_newcomer_asks(network, file_store):
    net = network(2)
    a, b = net.hosts
    job = Job(net, [a, a], file_store)
    job.admit(a)  # So the doors are open and in the store.
    assert listeners(a) == []
    job.admit(b)
    assert {address for address, _ in listeners(a)} == {a.address}


def test_newcomers_share_memory_with_those_on_their_host(network, file_store):
    net = network(3)
    a, b, c = net.hosts
    job = Job(net, [a, b], file_store)
    job.admit(b, c, c)
    job.admit(c, a)


def test_a_newcomer_gets_in_after_rank_0s_host_has_died(network, file_store):
    net = network(3)
    a, b, c = net.hosts
    job = Job(net, [a, a, a, b], file_store, **SHORT_SILENCE)
    job.admit(b)
    # Every door in the store goes with it, and not even a reset tells of that.
    a.shell("ip link set eth0 down")
    job.kill(*job.ranks[:3])
    job.admit(c)


def test_a_newcomer_that_dies_half_linked_fails_the_next_step_on_all(network, file_store):
    net = network(2)
    a, b = net.hosts
    job = Job(net, [a, b, b], file_store)
    job.start_newcomer(a).tell(("die_once_linked_with", ([0, 1],)))
    for error in ask(job.ranks, "regroup_and_share_state"):
        with pytest.raises(tw.PeerLostError):
            raise error


def test_only_the_larger_side_of_a_partition_goes_on(network, file_store):
    net = network(2)
    a, b = net.hosts
    job = Job(net, [a, b, a, b, b], file_store, **SHORT_SILENCE)
    smaller = job.ranks[0], job.ranks[2]
    net.partition(a, b)
    for error in ask(smaller, "regroup_until", 2, 3):
        assert type(error) is tw.Error and "needs min_size=3 ranks" in str(error)
    job.regroup_to([rank for rank in job.ranks if rank not in smaller], min_size=3)


@pytest.mark.parametrize(("older", "younger"), [(0, 1), (0, 2), (1, 2)])
def test_of_two_ranks_cut_apart_the_younger_goes_and_can_come_back(
    network, file_store, older, younger
):
    net = network(3)
    job = Job(net, net.hosts, file_store)
    leaver = job.ranks[younger]
    net.hosts[older].shell(f"ss --tcp --kill dst {net.hosts[younger].address}")
    ask([job.ranks[older], leaver], "await_loss")
    leaver.tell(("regroup_until", (2,)))
    job.regroup_to([rank for rank in job.ranks if rank is not leaver])
    error = leaver.hear()
    assert type(error) is tw.Error and f"went on without rank {younger}" in str(error)
    ask([leaver], "join_again")
    job.regroup_to([*job.ranks, leaver])


def test_an_encrypted_job_admits_only_those_that_encrypt(network, file_store):
    net = network(3)
    a, b, c = net.hosts
    job = Job(net, [a, b], file_store, TENSORWIRE_ENCRYPT="on")
    [error] = ask([job.start_newcomer(c, TENSORWIRE_ENCRYPT="off")], "try_to_join", TIMEOUT)
    assert type(error) is tw.Error and "TENSORWIRE_ENCRYPT" in str(error)
    job.admit(c, b)
    job.kill(job.ranks[0])
    job.admit(a)


def test_a_job_grows_through_a_firewall_that_allows_one_range_of_ports(network):
    net = network(3)
    a, b, c = net.hosts
    for host in net.hosts:
        host.drop("iifname eth0 tcp flags == syn tcp dport != 5000-5007")
    job = Job(net, [a, b], a.url(5000), TENSORWIRE_PORTS="5000-5007")
    job.admit(c, c, a)
    job.kill(*job.ranks[-3:])
    job.admit(c, b)


def test_a_tcp_store_outlives_rank_0_only_with_one_of_the_oldest_on_its_host(network):
    net = network(2)
    a, b = net.hosts
    job = Job(net, [a, b, a, b], a.url())
    job.kill(job.ranks[0])
    job.admit(b)
    job.kill(job.ranks[1])
    [error] = ask([job.start_newcomer(b)], "try_to_join", 1)
    assert isinstance(error, tw.TimeoutError) and a.address in str(error)
    job.kill(job.ranks[0])  # It can still shrink.


def test_a_redis_store_outlives_rank_0(network, tmp_path):
    pytest.importorskip("redis")
    if not shutil.which("redis-server"):
        pytest.skip("needs redis-server")
    net = network(3)
    a, b, c = net.hosts
    options = ["--bind", c.address, "--requirepass", "password", "--save", "", "--dir", tmp_path]
    c.popen(["redis-server", *options], stdout=subprocess.DEVNULL)
    wait_until(lambda: (c.address, 6379) in listeners(c))
    job = Job(net, [a, b, b], f"redis://:password@{c.address}")
    job.kill(job.ranks[0])
    job.admit(c, a)
