"""Messages in their other forms and under strain, mostly against our own plain ones."""

from benchmarks.suite.cases.case import (
    KIB,
    MIB,
    PATHS,
    PING_PONG,
    SOME_BULK,
    Case,
    entry,
    race,
    variant,
)
from benchmarks.suite.contenders import NO_ATTACH, TENSORWIRE

CASES: dict[str, Case] = {
    "bulk-no-attach": Case(
        "Half a round trip; we alone go without cross-memory attach",
        (*SOME_BULK, 256 * MIB),
        **race(PING_PONG, NO_ATTACH),
        ratio=2,
    ),
    "bulk-shared": Case(
        "Half a round trip of ordinary sends between arrays from tw.empty",
        SOME_BULK,
        **variant(entry(TENSORWIRE, PING_PONG, shared=True), "np.empty", shared=False),
    ),
    "allocating-recv": Case(
        "One message of a stream taken by recv",
        (64 * KIB, 300_000, MIB, 16 * MIB, 64 * MIB),
        **variant(
            entry(TENSORWIRE, "features.stream", allocating=True), "recv_into", allocating=False
        ),
        ratio=1.25,
    ),
    **{
        f"strided-{layout}": Case(
            f"A send of {view} and its receipt",
            (4 * KIB, *SOME_BULK),
            **variant(
                entry(TENSORWIRE, "features.strided", layout=layout, by_hand=False),
                "made contiguous first",
                by_hand=True,
            ),
            ratio=1,
        )
        for layout, view in {
            "columns": "x[:, :half]",
            "alternate": "x[:, ::2]",
            "transposed": "x.T",
        }.items()
    },
    **{
        f"behind-large{suffix}": Case(
            "A small round trip while a message of this size is arriving on another tag",
            (256 * MIB,),
            **variant(
                entry(contender, "features.behind_large", measured="small"),
                "the large message",
                measured="large",
            ),
            ratio=0.5,
        )
        for suffix, contender in PATHS.items()
    },
    **{
        f"overlap{suffix}": Case(
            "An isend's arrival while its sender runs Python; 2 s means that it made no progress",
            (64 * MIB,),
            **variant(
                entry(contender, "features.overlap", computing=True),
                "sender waiting",
                computing=False,
            ),
            limit=1.0,
        )
        for suffix, contender in PATHS.items()
    },
    **{
        f"growth-{of}": Case(
            f"One message among this many {what} with distinct tags",
            (1_000, 10_000, 100_000),
            **variant(entry(TENSORWIRE, "features.backlog", of=of), "among 100", count=100),
            ratio=2,
            counts=True,
        )
        for of, what in {"receives": "posted receives", "messages": "unmatched messages"}.items()
    },
}
