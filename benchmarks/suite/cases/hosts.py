"""Collectives between test hosts, whose links are the limit."""

from dataclasses import replace

from benchmarks.suite import needs
from benchmarks.suite.cases.case import (
    MIB,
    Case,
    each,
    entry,
    race,
)
from benchmarks.suite.contenders import (
    BACKEND,
    GLOO,
    TENSORWIRE,
)

# The host of each rank.
_PLACEMENTS = {
    "2x4": ("2 hosts of 4 ranks", (0, 0, 0, 0, 1, 1, 1, 1)),
    "2x4-interleaved": ("2 hosts that have every other of 8 ranks", (0, 1) * 4),
    "4x1": ("4 hosts of 1 rank", (0, 1, 2, 3)),
    "3x2": ("3 hosts of 2 ranks", (0, 0, 1, 1, 2, 2)),
}


def _cases(name: str, where: str, hosts: tuple[int, ...]) -> dict[str, Case]:
    backend, gloo, own = (replace(one, hosts=hosts) for one in (BACKEND, GLOO, TENSORWIRE))
    common = {"traffic": 1.1, "ranks": (len(hosts),), "needs": needs.hosts}
    return {
        f"hosts-{name}": Case(
            f"The backend's collectives on {where}; needs root",
            (24 * MIB,),
            **race("between_hosts.collective", backend, [gloo], hosts=len(set(hosts))),
            forms=each("call", "all_reduce", "broadcast", "all_gather", "reduce_scatter"),
            ratio=1.05,
            # A turn takes up to seconds, and the median of three drops a slow first one.
            rounds=3,
            warm_up=False,
            **common,
        ),
        f"state-dict-{name}": Case(
            f"comm.broadcast of a state dict on {where}; needs root",
            (24 * MIB,),
            entry(own, "between_hosts.state_dict"),
            once=True,
            **common,
        ),
    }


CASES: dict[str, Case] = {
    title: case
    for name, placement in _PLACEMENTS.items()
    for title, case in _cases(name, *placement).items()
}
