"""Registered types and `tw.take`, against what a program would do without them."""

from benchmarks.suite.cases.case import KIB, MIB, Case, each, entry, variant
from benchmarks.suite.contenders import OVER_TCP, TENSORWIRE

_BLOCKS = (12_288 * 4 * KIB,)

CASES: dict[str, Case] = {
    "registered": Case(
        "Half a round trip of a registered record of 8 arrays, each of this size",
        (64,),
        **variant(entry(TENSORWIRE, "values.record"), "a dict", kind="dict"),
        forms=each("kind", "dataclass", "slots", "named tuple"),
        ratio=1.5,
    ),
    **{
        name: Case(
            "Scattered blocks of 4 KiB, moved into other scattered blocks",
            _BLOCKS,
            **variant(entry(contender, "values.blocks", way="take"), "index_select", way="new"),
            context=(entry(contender, "values.blocks", "with kept buffers", way="kept buffers"),),
            ratio=0.6,
        )
        for name, contender in {"take": TENSORWIRE, "take-tcp": OVER_TCP}.items()
    },
    "take-memory": Case(
        "The peak memory that such a move adds to a rank",
        _BLOCKS,
        entry(TENSORWIRE, "values.blocks_memory", way="take"),
        context=(entry(TENSORWIRE, "values.blocks_memory", "index_select", way="new"),),
        limit=8 * MIB,
        unit="bytes",
        once=True,
        fresh=True,
    ),
}
