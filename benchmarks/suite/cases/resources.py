"""Memory, idle processor time, and the time to join."""

from benchmarks.suite.cases.case import KIB, MIB, PATHS, Case, entry, race
from benchmarks.suite.contenders import TENSORWIRE

CASES: dict[str, Case] = {
    **{
        f"memory{suffix}": Case(
            f"Peak memory that a transfer of {what} adds to a rank",
            (256 * MIB,),
            entry(contender, "resources.added_memory", shape=shape),
            limit=16 * MIB,
            unit="bytes",
            once=True,
            fresh=True,
        )
        for suffix, contender, shape, what in [
            *((suffix, contender, "array", "an array") for suffix, contender in PATHS.items()),
            ("-tree", TENSORWIRE, "tree", "a dict of 16 arrays"),
            ("-strided", TENSORWIRE, "strided", "a strided array"),
        ]
    },
    "memory-kept": Case(
        "Memory still held 5 s after eight received arrays were dropped",
        (32 * MIB,),
        entry(TENSORWIRE, "resources.kept_memory"),
        limit=16 * MIB,
        unit="bytes",
        once=True,
        fresh=True,
    ),
    "idle": Case(
        "The share of a core that one of 8 ranks uses while blocked for 1 s",
        (8,),
        **race("resources.idle_processor"),
        limit=0.01,
        unit="share",
        ranks=(8,),
        once=True,
    ),
    **{
        name: Case(
            f"From when the last of 64 ranks {event} until all have joined",
            (0,),
            entry(TENSORWIRE, "resources.joining", since=since),
            limit=5.0,
            ranks=(64,),
            once=True,
        )
        for name, since, event in [
            ("join-64", "call", "calls tw.init"),
            ("start-64", "start", "is forked, before Python's imports,"),
        ]
    },
    "memory-64": Case(
        "Our resident memory in one of 64 idle ranks, after 8 all-gathers of this size",
        (16 * KIB,),
        entry(TENSORWIRE, "resources.idle_memory"),
        limit=16 * MIB,
        unit="bytes",
        ranks=(64,),
        once=True,
    ),
}
