"""A receiver that closes as soon as it has everything."""

import numpy as np
import pytest
from support.ranks import KIB, NO_BUDGET, ranks

import tensorwire as tw


@pytest.mark.slow
@ranks(3, paths=["tcp"], env=NO_BUDGET, joins=False)
def test_a_send_without_a_payload_succeeds_if_it_was_received(side):
    others = [rank for rank in range(3) if rank != side.rank]
    # The arrays use up what may be buffered, so the rest are offered.
    values = [np.zeros(16 * KIB, np.uint8)] * 64 + [None] * 300
    failures = []
    for number in range(20):
        with side.join(f"job{number}") as comm:
            sends = [comm.isend(value, peer) for peer in others for value in values]
            comm.barrier()
            try:
                tw.wait_all(sends + [comm.irecv(peer) for peer in others for _ in values])
            except tw.PeerLostError as error:
                failures.append(str(error))
    assert not failures
