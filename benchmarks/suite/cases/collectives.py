"""Collectives on one host, against the MPIs and against our own in other forms."""

from dataclasses import replace

from benchmarks.suite.cases.case import (
    KIB,
    MIB,
    SOME_BULK,
    Case,
    each,
    entry,
    race,
    variant,
)
from benchmarks.suite.contenders import (
    TENSORWIRE,
)

_SIZES = (KIB, *SOME_BULK)
_RANKS = {"ranks": (2, 4), "any_ranks": True}
_TARGETS = {"ratio": 1, "small_ratio": 0.8}
_FLOAT32 = entry(TENSORWIRE, "collectives.all_reduce_of", "float32", dtype="float32")

CASES: dict[str, Case] = {
    "barrier": Case(
        "A barrier", (0,), **race("collectives.barrier"), sized=False, **_RANKS, ratio=0.8
    ),
    "all-reduce": Case(
        "A sum in place", _SIZES, **race("collectives.all_reduce"), **_RANKS, **_TARGETS
    ),
    **{
        call.replace("_", "-"): Case(
            summary, _SIZES, **race("collectives.of_new_data", call=call), **_RANKS, **_TARGETS
        )
        for call, summary in {
            "broadcast": "Rank 0 writes an array and broadcasts it into the others'",
            "all_gather": "Each rank writes its part and gathers all into an array of this size",
            "reduce_scatter": "Each rank writes an array of this size and gets a part of the sum",
            "all_to_all": "Each rank writes an array of this size and sends a part to each",
        }.items()
    },
    "all-reduce-half": Case(
        "A sum of 16-bit floats, against ours of as many bytes of float32",
        SOME_BULK,
        entry(TENSORWIRE, "collectives.all_reduce_of"),
        (_FLOAT32,),
        forms=each("dtype", "float16", "bfloat16"),
        any_ranks=True,
    ),
    "all-reduce-shared": Case(
        "A sum of arrays from tw.empty, against ours of arrays from np.empty",
        SOME_BULK,
        entry(TENSORWIRE, "collectives.all_reduce_of", dtype="float32", shared=True),
        (replace(_FLOAT32, label="np.empty"),),
        **_RANKS,
    ),
    "all-reduce-tree": Case(
        "A sum of a dict of 200 float32 gradients of this size each, against one array of them all",
        (256, KIB, 4 * KIB, 16 * KIB),
        **variant(entry(TENSORWIRE, "collectives.all_reduce_tree"), "one array", joined=True),
        forms=each("kind", "numpy", "torch"),
        sized=False,  # Sizes meant for its neighbours would be gigabytes.
        any_ranks=True,
        ratio=2,
    ),
    "all-reduce-tree-mixed": Case(
        "The same for weights and biases of many shapes, which have about this size on average",
        (4 * KIB,),
        **variant(
            entry(TENSORWIRE, "collectives.all_reduce_tree", mixed=True), "one array", joined=True
        ),
        forms=each("kind", "numpy", "torch"),
        sized=False,
        any_ranks=True,
        ratio=2,
    ),
    "memory-groups": Case(
        "Memory that a rank gains from this many open groups that have each run collectives",
        (10_000,),
        entry(TENSORWIRE, "resources.group_memory", used=True),
        context=(entry(TENSORWIRE, "resources.group_memory", "unused groups", used=False),),
        limit=16 * MIB,
        unit="bytes",
        counts=True,
        sized=False,  # Sizes meant for its neighbours would be millions of groups.
        once=True,
        fresh=True,
        **_RANKS,
    ),
}
