"""Test hosts: network namespaces joined by bridges, with no route to anywhere else.

    with Network(2) as network:          # skips the test where the rights are lacking
        a, b = network.hosts
        ranks = network.job(function, [a, a, b])
        network.partition(a, b)
        ranks[0].result()

Each host also has its own name, /etc/hosts and a 64 MB /dev/shm. The namespaces have no names: they
last as long as a process that ends with the test, so a killed test leaves nothing behind.
"""

import contextlib
import functools
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import psutil
import pytest
from support.children import DEADLINE, Child, clean_environment

SECRET = "a secret for test hosts"
_PATH = f"{os.environ.get('PATH', '')}:/usr/sbin:/sbin"


@functools.cache
def _obstacle():
    for program in ("ip", "nft", "tc", "nsenter", "unshare"):
        if not shutil.which(program, path=_PATH):
            return f"test hosts need {program}"
    probe = subprocess.run(["unshare", "--net", "--mount", "--uts", "true"], capture_output=True)
    return probe.returncode and "test hosts need the right to make namespaces (root)"


class _Namespace:
    def __init__(self):
        self._holder = subprocess.Popen(
            ["unshare", "--net", "--mount", "--uts", "sh", "-c", "echo; exec cat"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self._holder.stdout.readline(), "could not make a namespace"
        self.pid = self._holder.pid
        self.prefix = ["nsenter", f"--target={self.pid}", "--net", "--mount", "--uts", "--wd"]
        """Put before a command to run it here."""

    def shell(self, script):
        """Run a shell script here and return its output."""
        done = subprocess.run(
            [*self.prefix, "sh", "-ec", script],
            env=os.environ | {"PATH": _PATH},
            capture_output=True,
            text=True,
            timeout=DEADLINE,
        )
        assert done.returncode == 0, f"{script}\n{done.stderr}"
        return done.stdout

    def processes(self):
        """Everything that runs here, which only this test can have started."""
        own = os.readlink(f"/proc/{self.pid}/ns/net")
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(OSError):
                if process.pid != self.pid and os.readlink(f"/proc/{process.pid}/ns/net") == own:
                    found.append(process)
        return found

    def close(self):
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                process.kill()
        self._holder.kill()
        self._holder.communicate()


class Host(_Namespace):
    """`addresses[k]` is on interface `eth{k}`. The name resolves to `addresses[0]`."""

    def __init__(self, name, addresses, cleanup):
        super().__init__()
        self.name, self.addresses, self.address = name, addresses, addresses[0]
        self._cleanup = cleanup

    def start(self, function, *args, env=None, prefix=()):
        """Run a function here. Returns a `support.children.Child`."""
        child = Child(function, *args, env=env, prefix=[*self.prefix, *prefix])
        self._cleanup.callback(child.close)
        return child

    def popen(self, command, env=None, **options):
        """Run a command here. It ends with the network at the latest."""
        process = subprocess.Popen(
            [*self.prefix, *map(str, command)], env=clean_environment(**(env or {})), **options
        )
        self._cleanup.enter_context(process)
        self._cleanup.callback(self._end, process)
        return process

    def url(self, port=29400, interface=0):
        address = self.addresses[interface]
        return f"tcp://[{address}]:{port}" if ":" in address else f"tcp://{address}:{port}"

    def slow(self, rate, interface=0):
        """Limit what this host sends, to a rate such as "100mbit"."""
        self.shell(
            f"tc qdisc replace dev eth{interface} root tbf rate {rate} burst 128kb latency 100ms"
        )

    def drop(self, match):
        """Silently drop the incoming packets that fit an nftables match, until `Network.heal`."""
        self.shell(
            "nft 'add table inet test;"
            " add chain inet test in { type filter hook input priority 0; };"
            f" add rule inet test in {match} drop'"
        )

    def bytes_sent(self, interface=0):
        for line in Path(f"/proc/{self.pid}/net/dev").read_text().splitlines():
            name, _, counters = line.partition(":")
            if name.strip() == f"eth{interface}":
                return int(counters.split()[8])
        raise LookupError(interface)

    def _end(self, process):
        with contextlib.suppress(psutil.Error):
            for descendant in psutil.Process(process.pid).children(recursive=True):
                descendant.kill()
        process.kill()


class Network:
    """`count` hosts on each of `subnets` separate networks.

    With `debian_names`, a host's own name resolves to 127.0.1.1 on that host.
    """

    def __init__(self, count, *, subnets=1, ipv6=False, debian_names=False):
        if obstacle := _obstacle():
            pytest.skip(obstacle)
        self._ipv6 = ipv6
        self._cleanup = contextlib.ExitStack()
        try:
            self._folder = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory()))
            self._switch = _Namespace()
            self._cleanup.callback(self._switch.close)
            self._switch.shell(
                "\n".join(f"ip link add name br{k} up type bridge" for k in range(subnets))
            )
            self.hosts = [self._add_host(index, subnets) for index in range(count)]
            for host in self.hosts:
                self._name_hosts(host, debian_names)
        except BaseException:
            self._cleanup.close()
            raise

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._cleanup.close()

    def job(self, function, placement, *args, env=None, prefix=()):
        """Start rank r on `placement[r]`, set up so that `tw.init()` joins it to the others."""
        common = {
            "WORLD_SIZE": len(placement),
            "TENSORWIRE_STORE": placement[0].url(),
            "TENSORWIRE_SECRET": SECRET,
        }
        return [
            host.start(function, *args, env=common | {"RANK": rank} | (env or {}), prefix=prefix)
            for rank, host in enumerate(placement)
        ]

    def partition(self, one, other):
        """Lose every packet between two hosts, without a word to either."""
        family = "ip6" if self._ipv6 else "ip"
        for host, peer in ((one, other), (other, one)):
            host.drop(f"{family} saddr {{ {', '.join(peer.addresses)} }}")

    @contextlib.contextmanager
    def kept_apart(self, one, other):
        """A partition that the switch makes, which is quicker to begin and end. One at a time."""
        ports = [
            f"h{self.hosts.index(host)}e{k}"
            for host in (one, other)
            for k in range(len(host.addresses))
        ]

        def isolate(state):
            self._switch.shell(
                "\n".join(
                    f"ip link set {port} type bridge_slave isolated {state}" for port in ports
                )
            )

        isolate("on")
        try:
            yield
        finally:
            isolate("off")

    def heal(self):
        for host in self.hosts:
            host.shell("nft flush ruleset")

    def _add_host(self, index, subnets):
        form = "fd77:{0}::{1}" if self._ipv6 else "10.77.{0}.{1}"
        addresses = [form.format(k + 1, index + 1) for k in range(subnets)]
        host = Host(f"host{index}", addresses, self._cleanup)
        self._cleanup.callback(host.close)
        plugs, setup = [], ["ip link set lo up"]
        for k, address in enumerate(addresses):
            plugs += [
                f"ip link add h{index}e{k} type veth peer name eth{k} netns {host.pid}",
                f"ip link set h{index}e{k} master br{k} up",
            ]
            suffix = "/64 nodad" if self._ipv6 else "/24"
            setup += [f"ip address add {address}{suffix} dev eth{k}", f"ip link set eth{k} up"]
        if self._ipv6:
            setup.append("ip address del 127.0.0.1/8 dev lo")
        self._switch.shell("\n".join(plugs))
        host.shell("\n".join(setup))
        return host

    def _name_hosts(self, host, debian_names):
        lines = ["::1 localhost" if self._ipv6 else "127.0.0.1 localhost"]
        for other in self.hosts:
            lines.append(
                f"{'127.0.1.1' if debian_names and other is host else other.address} {other.name}"
            )
        names = self._folder / host.name
        names.write_text("\n".join(lines) + "\n")
        host.shell(
            f"""echo {host.name} > /proc/sys/kernel/hostname
            mount --bind '{names}' /etc/hosts
            [ ! -e /etc/resolv.conf ] || mount --bind /dev/null /etc/resolv.conf
            mount -t tmpfs -o size=64m tmpfs /dev/shm"""
        )


@pytest.fixture
def network():
    """Makes a `Network` that ends with the test."""
    with contextlib.ExitStack() as stack:
        yield lambda *args, **options: stack.enter_context(Network(*args, **options))
