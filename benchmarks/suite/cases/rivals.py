"""Messages against libraries other than MPI, kept apart so that they move no target."""

from benchmarks.suite import needs
from benchmarks.suite.cases.case import PING_PONG, SMALL, SOME_BULK, Case, race
from benchmarks.suite.contenders import ICEORYX2, NIXL, PYZMQ

_PEERS = (ICEORYX2, NIXL, PYZMQ)

CASES: dict[str, Case] = {
    "rivals-small": Case(
        "As `small`, against iceoryx2, NIXL and pyzmq",
        SMALL,
        **race(PING_PONG, peers=_PEERS),
        needs=needs.own_network,
    ),
    "rivals-bulk": Case(
        "As `bulk-used`, against iceoryx2, NIXL and pyzmq",
        SOME_BULK,
        **race("transfers.ping_pong_with_use", peers=_PEERS),
        needs=needs.own_network,
    ),
    "rivals-hand-off": Case(
        "One of a stream of new buffers that are given away, against iceoryx2's loans",
        SOME_BULK,
        **race("streams.handed_off", peers=[ICEORYX2]),
    ),
}
