"""Messages on one host, against the MPIs."""

from benchmarks.suite.cases.case import KIB, MIB, PING_PONG, SMALL, SOME_BULK, Case, entry, race
from benchmarks.suite.contenders import GLOO, OPEN_MPI_TCP, OVER_TCP, TENSORWIRE

_BULK = (64 * KIB, 300_000, MIB, 5_000_000, 16 * MIB, 256 * MIB)

CASES: dict[str, Case] = {
    "small": Case("Half a round trip, NumPy", SMALL, **race(PING_PONG), ratio=0.5),
    "small-torch": Case(
        "Half a round trip, torch", SMALL, **race(PING_PONG, kind="torch"), ratio=0.15
    ),
    "rate": Case("One of 64 messages in flight", (8,), **race("transfers.rate"), ratio=0.5),
    "bulk": Case("Half a round trip", _BULK, **race(PING_PONG), ratio=1),
    "bulk-used": Case(
        "Half a round trip, with the data changed at each hop",
        _BULK[:-1],
        **race("transfers.ping_pong_with_use"),
        ratio=1,
    ),
    "stream": Case(
        "One message of a one-way stream; the sender writes every element, the receiver reads it",
        (4 * KIB, *SOME_BULK),
        **race("streams.copied"),
        ratio=1,
    ),
    "exchange": Case(
        "Both ranks send and receive at once, then change every element that came",
        (KIB, *SOME_BULK),
        **race("transfers.exchange"),
        ratio=1,
    ),
    "produce": Case(
        "As `stream`, but each batch is a new tw.empty that is given away; the peers copy",
        (MIB, 16 * MIB),
        entry(TENSORWIRE, "streams.produced"),
        race("streams.copied")["rivals"],
        ratio=0.7,
    ),
    "hand-off": Case(
        "Half a round trip with copy=False; the peers copy",
        (MIB, 256 * MIB),
        entry(TENSORWIRE, "features.hand_off"),
        race(PING_PONG)["rivals"],
        ratio=0.001,
        judged_from=256 * MIB,
    ),
    "tree": Case(
        "Half a round trip of a dict of 64 arrays of this size; the peers use pickle 5",
        (KIB, 256 * KIB),
        **race("transfers.tree"),
        ratio=0.33,
    ),
    "tcp": Case(
        "Half a round trip over loopback TCP",
        (8, *SOME_BULK),
        **race(PING_PONG, OVER_TCP, [OPEN_MPI_TCP]),
        ratio=1,
    ),
    "sweep": Case(
        "Half a round trip at every size, for the plot",
        (8, 64, 512, *(4**power * KIB for power in range(1, 10))),
        **race(PING_PONG),
        context=(
            entry(GLOO, PING_PONG, kind="torch"),
            entry(TENSORWIRE, "transfers.memcpy", "memcpy"),
        ),
    ),
    "crowded": Case(
        "One hop in a ring of 8 ranks", (KIB,), **race("transfers.ring"), ratio=1, ranks=(8,)
    ),
}
