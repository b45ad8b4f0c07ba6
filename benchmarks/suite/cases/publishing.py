"""A publisher of distilgpt2's weights, and 8 subscribers on its host."""

from benchmarks.suite import needs
from benchmarks.suite.cases.case import Case, each, entry
from benchmarks.suite.contenders import TENSORWIRE

_RANKS = (9,)

CASES: dict[str, Case] = {
    "publish": Case(
        "Publishing distilgpt2's weights for 8 subscribers, against one copy into such memory",
        (0,),
        entry(TENSORWIRE, "publishing.publish"),
        rivals=(entry(TENSORWIRE, "publishing.copy", "one copy"),),
        ratio=1.5,
        forms=each("pages", "reused pages", "new pages"),
        sized=False,
        ranks=_RANKS,
        needs=needs.distilgpt2,
    ),
    "subscribe": Case(
        "The slowest of 8 subscribers' recv of those weights, while the publisher holds the GIL",
        (0,),
        entry(TENSORWIRE, "publishing.receive"),
        limit=0.01,
        aside="worst",
        sized=False,
        ranks=_RANKS,
        needs=needs.distilgpt2,
    ),
    "publish-memory": Case(
        "What the newest version adds to the host once all 8 have read it, over its size",
        (0,),
        entry(TENSORWIRE, "publishing.copies_held"),
        limit=1.1,
        unit="copies",
        sized=False,
        ranks=_RANKS,
        once=True,
        fresh=True,
        needs=needs.distilgpt2,
    ),
}
