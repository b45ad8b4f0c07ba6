"""Servers: requests against pyzmq and gRPC, and the cost of clients that idle or come and go."""

from benchmarks.suite.cases.case import KIB, MIB, Case, entry, race, variant
from benchmarks.suite.contenders import OVER_TCP, TENSORWIRE, services

_PATHS = {"": (TENSORWIRE, "on one host"), "-tcp": (OVER_TCP, "over TCP")}


def _requests(suffix: str, where: str) -> Case:
    ours, *rivals = services(over_tcp=bool(suffix))
    return Case(
        f"A request and its echo {where}, from 1 and 16 clients, against pyzmq and gRPC",
        (4 * KIB, 4 * MIB),
        **race("serving.requests", ours, rivals),
        ratio=1.0 if suffix else 1 / 3,
        ranks=(2, 17),
    )


CASES: dict[str, Case] = {
    **{f"requests{suffix}": _requests(suffix, where) for suffix, (_, where) in _PATHS.items()},
    **{
        f"server-crowd{suffix}": Case(
            f"One client's round trip {where} beside 1,000 idle ones, against a job of two",
            (8, 4 * KIB, 256 * KIB, 4 * MIB),
            **variant(
                entry(contender, "serving.round_trip_in_crowd", served=True), "job", served=False
            ),
            ratio=1.5,
            ranks=(3,),
        )
        for suffix, (contender, where) in _PATHS.items()
    },
    **{
        f"server-memory{suffix}": Case(
            f"What one of 1,000 idle clients {where} adds to a server, after a request",
            (4 * KIB, MIB),
            entry(contender, "serving.idle_client_memory"),
            limit=256 * KIB,
            unit="bytes",
            once=True,
            fresh=True,
        )
        for suffix, (contender, where) in _PATHS.items()
    },
    "server-churn": Case(
        "What this many connections in turn add to a server",
        (100_000,),
        entry(TENSORWIRE, "serving.growth_by_churn"),
        limit=2 * MIB,
        unit="bytes",
        counts=True,
        once=True,
        fresh=True,
    ),
}
