"""`comm.stats()`."""

import json

from support.children import wait_until
from support.ranks import LARGE, SMALL, pattern, ranks


@ranks(3)
def test_stats_count_each_peers_traffic_and_what_waits(comm):
    assert comm.stats()["messages_sent"] == comm.stats()["bytes_received"] == 0
    comm.side.meet()
    if comm.rank == 2:
        comm.send(pattern(SMALL), 0, 5)
        comm.send(pattern(LARGE), 0)
        stats = comm.stats()
        assert (stats["messages_sent"], stats["bytes_sent"]) == (2, SMALL + LARGE)
        assert [peer["messages_sent"] for peer in stats["peers"]] == [2, 0, 0]
    if comm.rank == 0:
        comm.recv(2)
        comm.irecv(1)
        stats = comm.stats()
        assert (stats["pending"], stats["unmatched"], stats["bytes_received"]) == (1, 1, LARGE)
        comm.recv(2, 5)
        stats = comm.stats()
        assert stats["peers"][2]["bytes_received"] == SMALL + LARGE and stats["unmatched"] == 0
        assert [peer["transport"] for peer in stats["peers"]] == [*map(comm.transport, range(3))]
        assert json.loads(json.dumps(stats)) == stats
        group = comm.group([2, 0]).stats()
        assert [peer["messages_received"] for peer in group["peers"]] == [2, 0]


@ranks(2, paths=["shm"])
def test_stats_show_a_loss_and_outlast_closing(comm):
    if comm.rank == 1:
        comm.send("last", 0)
        comm.close()
        assert comm.stats()["messages_sent"] == 1
    else:
        wait_until(lambda: [peer["lost"] for peer in comm.stats()["peers"]] == [False, True])
