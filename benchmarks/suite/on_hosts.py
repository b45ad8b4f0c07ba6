"""Runs a command as each rank, on test hosts with slow links: on_hosts.py 0,0,1,1 COMMAND..."""

import os
import secrets
import signal
import sys
import time

from benchmarks.suite import needs

RATE = "1gbit"


def launch(placement: list[int], command: list[str]) -> int:
    """The hosts, and whatever still runs on them, end when all ranks have, or one has failed."""
    with needs.network(max(placement) + 1) as network:
        for host in network.hosts:
            host.slow(RATE)
        # The hosts drop our settings unless they are passed on.
        common = {k: v for k, v in os.environ.items() if k.startswith("TENSORWIRE_")} | {
            "WORLD_SIZE": len(placement),
            "TENSORWIRE_STORE": network.hosts[placement[0]].url(),
            "TENSORWIRE_SECRET": secrets.token_hex(),
            "GLOO_SOCKET_IFNAME": "eth0",
        }
        ranks = [
            network.hosts[host].popen(command, common | {"RANK": rank})
            for rank, host in enumerate(placement)
        ]
        while None in (statuses := [rank.poll() for rank in ranks]) and not any(statuses):
            time.sleep(0.2)
        return int(any(statuses))


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.exit(launch([int(host) for host in sys.argv[1].split(",")], sys.argv[2:]))
