"""Collectives on hosts that have unequal numbers of ranks, in any order."""

import random
import socket
from itertools import permutations
from pathlib import Path

import numpy as np
import psutil
import pytest
from support.collective_cases import FORMS, Case, check_behind_unreceived_messages, shared, strided
from support.ranks import KIB, MIB, NO_BUDGET, PATHS, ranks
from support.tree_cases import TreeCase

import tensorwire as tw


@ranks(3)
def test_ranks_share_a_host_whatever_their_transport(comm):
    assert comm.hosts == (0, 0, 0)
    assert comm.group([comm.rank]).hosts == (0,)
    assert comm.group([2, 0, 1]).hosts == comm.hosts


def numbered(hosts):
    order = [*dict.fromkeys(hosts)]
    return tuple(map(order.index, hosts))


def check_everything(comm, sizes):
    dice = random.Random(comm.size)
    for form in FORMS:
        for number, nbytes in enumerate(sizes):
            case = Case.draw(dice, form, comm.size, nbytes)
            case.check(comm, number % 2, dice.choice((np.array, strided, shared)))
    for seed in range(len(sizes)):
        case = TreeCase(seed, comm.size)
        tree = case.tree(comm.rank)
        case.check(tree, comm.all_reduce(tree, case.op))


def check_job(hosts):
    with tw.init(timeout=60) as comm:
        assert comm.hosts == numbered(hosts)
        check_everything(comm, [100, 200 * KIB, 200 * KIB, 100, 0, 20 * KIB, 2 * MIB])
        near = [rank for rank in range(comm.size) if hosts[rank] == hosts[comm.rank]]
        # The last differs from `comm` only in where its ranks are, which no cache may overlook.
        swapped = [1, 0, *range(2, comm.size)]
        for members in near[::-1], [*range(comm.size - 1, 0, -1)], swapped:
            if comm.rank in members:
                group = comm.group(members)
                assert group.hosts == numbered([hosts[rank] for rank in members])
                check_everything(group, [100, 200 * KIB])
            comm.barrier()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("hosts", "budget"), [((1, 0, 2, 0, 0, 2), "256MiB"), ((0, 1, 1, 0, 1), "0")], ids=str
)
def test_every_collective_agrees_with_numpy(network, hosts, budget):
    net = network(max(hosts) + 1)
    placement = [net.hosts[host] for host in hosts]
    for rank in net.job(check_job, placement, hosts, env={"TENSORWIRE_BUDGET": budget}):
        rank.result()


def check_small_groups():
    with tw.init(timeout=60) as comm:
        for size in 2, 3:
            for members in permutations(range(comm.size), size):
                if comm.rank in members:
                    check_everything(comm.group(members), [100, 20 * KIB, 200 * KIB])


@pytest.mark.slow
def test_every_small_group_of_a_job_on_two_hosts_agrees_with_numpy(network):
    """Their ranks have areas, though their only peer may be on the other host."""
    net = network(2)
    for rank in net.job(check_small_groups, [net.hosts[host] for host in (0, 0, 1)]):
        rank.result()


def check_behind_messages(forms):
    with tw.init(timeout=60) as comm:
        check_behind_unreceived_messages(comm, forms)


@pytest.mark.slow
def test_messages_that_nobody_has_received_hold_up_no_collective(network):
    net = network(3)
    for rank in net.job(check_behind_messages, net.hosts, FORMS, env=NO_BUDGET):
        rank.result()


def bytes_to_other_hosts(comm):
    peers = comm.stats()["peers"]
    return sum(peer["bytes_sent"] for peer in peers if peer["transport"] == "tcp")


def share_weights(root):
    def weights(seed):
        random = np.random.default_rng(seed)
        return {f"layer {n}": random.random((256, 256 + n), "f4") for n in range(16)}

    with tw.init(timeout=60) as comm:
        expected, own = weights(root), weights(comm.rank)
        own = dict(sorted(own.items(), reverse=comm.rank % 2 == 1))
        for call in comm.broadcast, comm.broadcast_into:
            result = call(own, root)
            assert all(np.array_equal(result[key], leaf) for key, leaf in expected.items())
        comm.barrier()
        return bytes_to_other_hosts(comm) / (2 * sum(leaf.nbytes for leaf in own.values()))


@pytest.mark.slow
def test_a_state_dict_crosses_to_each_host_once(network):
    net, hosts = network(3), (0, 1, 2, 1, 0, 2, 1)
    job = net.job(share_weights, [net.hosts[host] for host in hosts], 3)
    copies_sent = np.bincount(hosts, [rank.result() for rank in job])
    assert sorted(copies_sent) == pytest.approx([0, 1, 1], abs=0.01)
    assert sum(host.bytes_sent() for host in net.hosts) < 1.2 * 4 * 4.2 * MIB


@pytest.mark.parametrize("path", ["shm", "tcp"])
def test_every_collective_agrees_with_numpy_on_one_host(run_comm, path):
    run_comm(4, check_everything, [100, 200 * KIB, 200 * KIB, 100, 0], env=PATHS[path])


def congestion_control():
    """The system's algorithm, and those of this rank's connections."""
    with tw.init(timeout=60) as comm:
        used = set()
        for fd in psutil.Process().net_connections("tcp"):
            with socket.fromfd(fd.fd, fd.family, fd.type) as copy:
                used.add(copy.getsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, 16))
        comm.barrier()
    system = Path("/proc/sys/net/ipv4/tcp_congestion_control").read_text().strip()
    return system, {name.rstrip(b"\0").decode() for name in used}


@pytest.mark.slow
def test_only_bbr_is_replaced_between_close_hosts(network):
    net = network(2)
    system, used = [rank.result() for rank in net.job(congestion_control, net.hosts)][1]
    assert ("reno" if system.startswith("bbr") else system) in used
