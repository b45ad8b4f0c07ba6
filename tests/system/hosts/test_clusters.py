"""Jobs across test hosts, set up in the many ways that real clusters are."""

import ctypes
import os
import resource
import signal

import numpy as np
import psutil
import pytest
from support.children import hear, tell, wait_until
from support.exchange import exchange, join_and_exchange, transports_for
from support.hosts import SECRET

import tensorwire as tw
from tensorwire._bootstrap.interfaces import Interfaces

pytestmark = pytest.mark.slow
NOBODY = 65534
PR_SET_DUMPABLE = 4


def check(ranks, placement):
    assert [rank.result() for rank in ranks] == transports_for(placement)


def run(network, placement, *args, function=join_and_exchange, **options):
    check(network.job(function, placement, *args, **options), placement)


def test_one_job_mixes_shared_memory_and_tcp(network):
    net = network(2)
    a, b = net.hosts
    run(net, [a, b, a, b], 1 << 18)
    # 2 MiB from each of a's ranks to each of b's crossed the wire, and nothing else much.
    assert 8 << 20 < a.bytes_sent() < 12 << 20


def test_16_hosts_with_2_ranks_each(network):
    net = network(16)
    run(net, [host for host in net.hosts for _ in range(2)], 10_000)


@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_ipv6_only(network, transport):
    net = network(2, ipv6=True)
    placement = net.hosts * 2
    ranks = net.job(join_and_exchange, placement, env={"TENSORWIRE_TRANSPORT": transport})
    check(ranks, placement if transport == "auto" else range(4))


@pytest.mark.parametrize("store", ["name", "file"])
def test_a_host_name_that_resolves_to_127_0_1_1(network, tmp_path, store):
    net = network(2, debian_names=True)
    url = "tcp://host0:29400" if store == "name" else f"file://{tmp_path}"
    run(net, net.hosts * 2, env={"TENSORWIRE_STORE": url, "MASTER_ADDR": "host0"})


def test_hosts_with_the_same_name_and_no_secret_meet_through_a_file(network, tmp_path):
    net = network(2)
    net.hosts[1].shell("echo host0 > /proc/sys/kernel/hostname")
    run(net, net.hosts * 2, env={"TENSORWIRE_STORE": f"file://{tmp_path}", "TENSORWIRE_SECRET": ""})


@pytest.mark.parametrize(
    ("store_on", "variables", "expected"),
    [
        (0, {}, 0),
        (1, {}, 1),
        (0, {"TENSORWIRE_INTERFACE": " ETH1 "}, 1),
        (0, {"TENSORWIRE_INTERFACE": "10.77.2.0/24", "GLOO_SOCKET_IFNAME": "eth0"}, 1),
        (0, {"GLOO_SOCKET_IFNAME": "eth1"}, 1),
    ],
)
def test_the_route_to_the_store_or_a_setting_picks_the_interface(
    network, store_on, variables, expected
):
    net = network(3, subnets=2)
    url = net.hosts[0].url(interface=store_on)
    run(net, net.hosts, env={"TENSORWIRE_STORE": url} | variables)
    for host in net.hosts:
        assert host.bytes_sent(expected) > 800_000 and host.bytes_sent(1 - expected) < 100_000


def test_an_address_that_leads_nowhere_is_passed_over(network, tmp_path):
    net = network(3, subnets=2)
    for host in net.hosts:
        host.drop("iifname eth0")
        host.shell(
            "ip link add name docker0 up type bridge; ip address add 10.78.0.1/24 dev docker0"
        )
    run(net, net.hosts, env={"TENSORWIRE_STORE": f"file://{tmp_path}"})


def test_a_firewall_that_allows_one_range_of_ports(network):
    net = network(2)
    for host in net.hosts:
        host.drop("iifname eth0 tcp flags == syn tcp dport != 5000-5003")
    placement = net.hosts * 3
    env = {"TENSORWIRE_PORTS": "5000-5003", "TENSORWIRE_STORE": net.hosts[0].url(5000)}
    for _ in range(2):  # The second job finds the ports in TIME_WAIT.
        run(net, placement, env=env)


def test_too_few_ports_is_an_error_on_every_rank(network):
    net = network(2)
    a, b = net.hosts
    for rank in net.job(join_and_exchange, [a, b, b, a], env={"TENSORWIRE_PORTS": "5000"}):
        with pytest.raises(tw.Error, match="no port in TENSORWIRE_PORTS=5000-5000 is free"):
            rank.result()


def test_a_64_mb_dev_shm_is_not_used(network):
    def move_128_mib():
        assert os.statvfs("/dev/shm").f_blocks * os.statvfs("/dev/shm").f_frsize == 64 << 20
        with tw.init() as comm:
            got = comm.sendrecv(np.full(16 << 20, comm.rank), 1 - comm.rank, 1 - comm.rank)
            assert (got == 1 - comm.rank).all() and os.listdir("/dev/shm") == []
            return exchange(comm)

    net = network(1)
    run(net, net.hosts * 2, function=move_128_mib)


def test_separate_pid_namespaces(network):
    def as_process_1():
        assert os.getpid() == 1  # In both: a copy by process id would read its own memory.
        return join_and_exchange(1 << 20)

    net = network(1)
    prefix = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc"]
    run(net, net.hosts * 2, function=as_process_1, prefix=prefix)


def become(uid):
    """Drop root, after the imports: Python itself may lie where only root can read."""
    import encodings.idna  # noqa: F401

    join_and_exchange(rank=0, size=1)
    psutil.net_if_addrs()
    os.setgid(uid)
    os.setuid(uid)
    ctypes.CDLL(None).prctl(PR_SET_DUMPABLE, 1, 0, 0, 0)  # As for a program that this user started.


def test_a_user_who_is_not_root(network):
    net = network(2)
    run(net, net.hosts * 2, function=lambda: become(NOBODY) or join_and_exchange(1 << 18))


def test_another_user_can_neither_join_nor_map_a_jobs_memory(network):
    def member():
        become(NOBODY)
        with tw.init() as comm:
            tell(exchange(comm))
            hear()

    def outsider(paths):
        become(NOBODY - 1)
        if not paths:
            return join_and_exchange()
        return [path for path in paths if os.access(path, os.R_OK)]

    net = network(1)
    [host] = net.hosts
    env = {"WORLD_SIZE": 2, "TENSORWIRE_STORE": host.url(), "TENSORWIRE_SECRET": SECRET}
    first = host.start(member, env=env | {"RANK": 0})
    with pytest.raises(tw.Error, match="refused us"):
        host.start(outsider, [], env=env | {"RANK": 1, "TENSORWIRE_SECRET": "a guess"}).result()
    second = host.start(member, env=env | {"RANK": 1})
    assert [first.hear(), second.hear()] == transports_for([host, host])
    folders = [f"/proc/{first.pid}/{name}" for name in ("fd", "map_files")]
    paths = [f"{folder}/{entry}" for folder in folders for entry in os.listdir(folder)]
    shared = [path for path in paths if "memfd:" in os.readlink(path)]
    assert shared and host.start(outsider, [*shared, f"/proc/{first.pid}/mem"]).result() == []
    assert host.shell("ss -Hl --tcp; ls /dev/shm") == ""
    assert all("@tensorwire-status-" in line for line in host.shell("ss -Hl --unix").splitlines())


def test_every_low_descriptor_limit_gives_a_clear_error_or_works():
    def squeezed():
        rank = int(os.environ["RANK"])
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        outcomes = []
        for spare in range(20, 44, 2):
            with tw.init(name="between") as steady:
                steady.barrier()
                limit = len(os.listdir("/proc/self/fd")) + spare
                resource.setrlimit(resource.RLIMIT_NOFILE, (limit if rank == 1 else hard, hard))
                try:
                    outcomes.append(len(join_and_exchange(100, name=str(spare))))
                except tw.Error as error:
                    outcomes.append(str(error))
                resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
        return outcomes

    outcomes = tw.spawn(squeezed, 8, timeout=150)[1]
    assert outcomes[-1] == 8
    assert all(outcome == 8 or "ulimit -n" in outcome for outcome in outcomes), outcomes


@pytest.mark.parametrize("order", [(2, 1, 0), (1, 0, 2)])
def test_ranks_start_in_any_order(network, order):
    def when_told():
        hear()
        tell(psutil.Process().num_threads())
        return join_and_exchange()

    net = network(3)
    ranks = net.job(when_told, net.hosts)
    for rank in order[:-1]:
        ranks[rank].tell()
        idle, process = ranks[rank].hear(), psutil.Process(ranks[rank].pid)
        wait_until(lambda idle=idle, process=process: process.num_threads() > idle)
    ranks[order[-1]].tell()
    ranks[order[-1]].hear()
    check(ranks, net.hosts)


@pytest.mark.parametrize("store", ["tcp", "file"])
@pytest.mark.parametrize("crash", ["joining", "running"])
def test_an_immediate_restart_over_a_crashed_job(network, tmp_path, store, crash):
    def doomed():
        if crash == "joining" and os.environ["RANK"] == "2":
            hear()
        with tw.init() as comm:
            tell(exchange(comm))
            hear()

    net = network(3)
    url = net.hosts[0].url(5000) if store == "tcp" else f"file://{tmp_path}"
    env = {"TENSORWIRE_STORE": url, "TENSORWIRE_PORTS": "5001"}
    ranks = net.job(doomed, net.hosts, env=env)
    if crash == "running":
        for rank in ranks:
            rank.hear()
    else:
        wait_until(lambda: ":5001" in net.hosts[1].shell("ss -Htn state established"))
    for rank in ranks:
        rank.process.send_signal(signal.SIGKILL)
    for rank in ranks:
        rank.process.wait()
    run(net, net.hosts, env=env)


def test_rank_0_on_two_hosts_is_named(network, tmp_path):
    net = network(2)
    env = {"TENSORWIRE_STORE": f"file://{tmp_path}", "RANK": 0}
    for rank in net.job(join_and_exchange, net.hosts, env=env):
        with pytest.raises(tw.Error, match="duplicate rank 0"):
            rank.result()


def test_our_store_explains_that_it_needs_a_secret(network):
    net = network(2)
    env = {"TENSORWIRE_STORE": "tcp://host0:29400", "TENSORWIRE_SECRET": ""}
    for rank in net.job(join_and_exchange, net.hosts, env=env):
        with pytest.raises(tw.Error, match=r"loopback only.*TENSORWIRE_SECRET"):
            rank.result()


@pytest.mark.parametrize("variables", [{}, {"TENSORWIRE_PORTS": "40001-40004"}])
def test_a_rank_never_takes_the_stores_port_or_torchs(network, variables):
    def listen_often():
        listen, taken = Interfaces.listen, set()

        def record(self, host):
            listener = listen(self, host)
            taken.add(listener.getsockname()[1])
            return listener

        Interfaces.listen = record
        for _ in range(10):
            join_and_exchange(10)
        return taken

    net = network(1)
    net.hosts[0].shell("echo 40000 40011 > /proc/sys/net/ipv4/ip_local_port_range")
    net.hosts[0].shell("echo 0 > /proc/sys/net/ipv4/tcp_max_tw_buckets")
    env = {"TENSORWIRE_STORE": "tcp://127.0.0.1:40001", "MASTER_PORT": 40003} | variables
    taken = net.job(listen_often, net.hosts * 2, env=env)[0].result()
    assert taken and not taken & {40001, 40003}
