"""Runs a command on the first of two test hosts that form a Ray cluster.

    PYTHONPATH=tests python -m support.ray_cluster COMMAND...

The command finds the cluster with `ray.init()`. The nodes have the resources `host0` and `host1`.
It fails if anything tried to reach an address beyond the two hosts.
"""

import secrets
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from support.children import hear, tell
from support.hosts import Network

PORT = 6379
OBJECT_STORE_BYTES = 1 << 30


def settings(folder):
    """The environment in which Ray keeps to itself."""
    return {
        "HOME": folder,
        "RAY_TMPDIR": folder,
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_USAGE_STATS_ENABLED": "0",
        # Otherwise it connects a socket to a public address in order to learn its own.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        # A busy machine must not look like a dead node or a stuck worker.
        "RAY_health_check_failure_threshold": "100",
        "RAY_worker_register_timeout_seconds": "300",
        "RAY_raylet_start_wait_time_s": "90",
        "RAY_agent_register_timeout_ms": "300000",
        "RAY_memory_monitor_refresh_ms": "0",
        "RAY_worker_niceness": "0",
        "RAY_enable_worker_prestart": "0",
        "RAY_prestart_worker_first_driver": "0",
    }


def be_node(name, address, head):
    """Not through `ray start`, which refuses a second node under the settings above."""
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    class QuietNode(Node):
        def start_api_server(self, **options):
            """Even with the dashboard and reports off, it asks the clouds' metadata services."""

    place = {"gcs_address": head} if head else {"gcs_server_port": PORT, "no_monitor": True}
    parameters = RayParams(
        node_ip_address=address,
        num_cpus=1,
        num_gpus=0,
        resources={name: 100},
        object_store_memory=OBJECT_STORE_BYTES,
        include_dashboard=False,
        include_log_monitor=False,
        **place,
    )
    node = QuietNode(parameters, head=not head)
    tell(node.gcs_address)
    hear()


def stray_attempts(host):
    """The kernel counts each connection or packet for which it had no route."""
    names, values = Path(f"/proc/{host.pid}/net/snmp").read_text().splitlines()[:2]
    return int(dict(zip(names.split(), values.split(), strict=True))["OutNoRoutes"])


def main(command):
    with tempfile.TemporaryDirectory() as folder, Network(2) as network:
        environment, head = settings(folder), None
        for host in network.hosts:
            host.shell(f"mount -o remount,size={2 * OBJECT_STORE_BYTES} /dev/shm")
            head = host.start(be_node, host.name, host.address, head, env=environment).hear()
        environment |= {"RAY_ADDRESS": head, "TEST_RAY_CLUSTER": "1"}
        status = network.hosts[0].popen(command, environment).wait()
        if strays := sum(map(stray_attempts, network.hosts)):
            return f"there were {strays} attempts to reach an address beyond the test hosts"
        return status


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1:]))
    except pytest.skip.Exception as obstacle:
        print(f"There is no Ray cluster: {obstacle}", file=sys.stderr)
        sys.exit(subprocess.call(sys.argv[1:]))
