"""Silent hosts, partitions, slow links and stopped ranks."""

import signal
import time

import numpy as np
import pytest
from support.children import hear, tell, wait_until
from support.exchange import exchange

import tensorwire as tw

pytestmark = pytest.mark.slow
LIMIT = 3
IMPATIENT = {"TENSORWIRE_HOST_TIMEOUT": LIMIT}


def numbered(index):
    return np.arange((1, 700, 20_000, 300_000)[index % 4]) + index


def test_a_silent_host_is_reported_and_the_survivors_carry_on(network):
    def rank():
        with tw.init() as comm:
            exchange(comm)
            tell()
            hear()
            if comm.rank == 3:
                hear()
            started = time.monotonic()
            with pytest.raises(tw.PeerLostError, match="has not answered") as caught:
                if comm.rank == 0:
                    comm.recv(3)  # An idle link.
                elif comm.rank == 1:
                    comm.send(np.zeros(1 << 22), 3)  # A transfer that cannot start.
                else:
                    comm.send("small", 3)  # Data that is never acknowledged.
                    comm.irecv(3).wait()
            waited = time.monotonic() - started
            total = comm.group([0, 1, 2]).all_reduce(np.ones(1))
            return caught.value.rank, 3 in comm.lost, total[0], waited

    net = network(3)
    a, b, c = net.hosts
    ranks = net.job(rank, [a, a, b, c], env=IMPATIENT)
    for each in ranks:
        each.hear()
    net.partition(a, c)
    net.partition(b, c)
    for each in ranks:
        each.tell()
    for each in ranks[:3]:
        *outcome, waited = each.result()
        assert outcome == [3, True, 3.0]
        assert waited < 25  # The setting decided, not the default of 30 s.


def test_a_host_that_falls_silent_in_mid_transfer_ends_both_calls(network):
    def rank():
        with tw.init() as comm, pytest.raises(tw.PeerLostError) as caught:
            data = np.zeros(1 << 23)
            comm.send(data, 1) if comm.rank == 0 else comm.recv_into(data, 0)
        return caught.value.rank

    net = network(2)
    net.hosts[0].slow("10mbit")
    ranks = net.job(rank, net.hosts, env=IMPATIENT)
    wait_until(lambda: net.hosts[0].bytes_sent() > 300_000)
    net.partition(*net.hosts)
    assert [each.result() for each in ranks] == [1, 0]


@pytest.mark.parametrize("fault", ["packets dropped", "link down"])
def test_a_shorter_partition_loses_nothing(network, fault):
    def rank():
        with tw.init() as comm:
            peer = 1 - comm.rank
            for index in range(24):
                if index == 6:
                    tell()
                    hear()
                assert np.array_equal(comm.sendrecv(numbered(index), peer, peer), numbered(index))
            lost = set(comm.lost)
            comm.barrier()
            return lost

    net = network(2)
    ranks = net.job(rank, net.hosts)
    for each in ranks:
        each.hear()
    if fault == "link down":
        net.hosts[1].shell("ip link set eth0 down")
    else:
        net.partition(*net.hosts)
    for each in ranks:
        each.tell()
    time.sleep(2)  # The length of the partition.
    assert all(each.is_quiet() for each in ranks)
    net.hosts[1].shell("ip link set eth0 up")
    net.heal()
    assert [each.result() for each in ranks] == [set(), set()]


def test_a_stopped_or_busy_rank_is_never_declared_lost(network):
    """Rank 1 is stopped with its window full, and rank 2 is in no call at all."""

    def rank():
        with tw.init() as comm:
            data = np.arange(1 << 21)
            if comm.rank == 0:
                answers = [comm.irecv(peer) for peer in (1, 2)]
                comm.send(data, 1)
                return tw.wait_all(answers)
            if comm.rank == 1:
                assert np.array_equal(comm.recv(0), data)
            else:
                hear()
            comm.send(0 in comm.lost, 0)

    net = network(3)
    sender = net.hosts[0]
    sender.slow("2mbit")
    # Left to itself, the kernel may grow the stopped rank's buffer until the whole array fits.
    net.hosts[1].shell("echo 4096 131072 1048576 > /proc/sys/net/ipv4/tcp_rmem")
    ranks = net.job(rank, net.hosts, env=IMPATIENT)
    wait_until(lambda: sender.bytes_sent() > 300_000)
    ranks[1].process.send_signal(signal.SIGSTOP)
    sender.shell("tc qdisc del dev eth0 root")
    wait_until(lambda: "backoff" in sender.shell("ss -Htni"))
    time.sleep(2.5 * LIMIT)  # The length of the stop.
    assert ranks[0].is_quiet()
    ranks[1].process.send_signal(signal.SIGCONT)
    ranks[2].tell()
    assert [each.result() for each in ranks] == [[False, False], None, None]


def test_a_transfer_on_a_slow_link_outlasts_the_host_limit(network):
    def rank():
        with tw.init() as comm:
            data = np.arange(1 << 18)
            return comm.send(data, 1) if comm.rank == 0 else np.array_equal(comm.recv(0), data)

    net = network(2)
    net.hosts[0].slow("4mbit")
    assert [each.result() for each in net.job(rank, net.hosts, env=IMPATIENT)] == [None, True]


def test_a_partition_between_members_is_named_by_the_join(network):
    net = network(3)
    net.partition(*net.hosts[1:])
    ranks = net.job(lambda: tell() or tw.init(timeout=hear()), net.hosts)
    for each in ranks:
        each.hear()
    for each, timeout in zip(ranks, (80, 80, 4), strict=True):
        each.tell(timeout)
    for each in ranks:
        with pytest.raises(
            tw.TimeoutError, match=f"rank 1 does not answer at {net.hosts[1].address}"
        ):
            each.result()
