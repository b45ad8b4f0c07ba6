"""`tensorwire status` shows a server, and does not take its waiting for a deadlock."""

import re

from support.ranks import ranks
from support.stars import connect, listen
from support.status import status, status_json, until_blocked

import tensorwire as tw


@ranks(2, joins=False, paths=["shm"])
def test_a_server_is_shown_with_its_clients_and_its_wait(side):
    if side.rank == 0:
        with listen() as server:
            side.tell(1, server.address)
            for _ in range(3):
                server.accept()
            side.tell(1)
            tw.wait_all([server.irecv(), server.iaccept()])
        return
    side.address, pid = side.hear(0), side.pids[0]
    until_blocked(pid)
    assert "to accept a client" in status("--job", pid)
    assert status_json("--job", pid)["deadlocks"] == []
    connect(side).close()
    with connect(side) as client, connect(side):
        client.send(b"abc", 0, 7)
        side.hear(0)
        until_blocked(pid)
        text = status("--job", side.address)
        assert re.match(rf"Server \w+ \(.*\) at {side.address}: 2 clients, of 3 so far\n", text)
        assert "receive from any rank on tag 0" in text and "from rank 2 on tag 7" in text
        assert "eadlock" not in text and "lost" not in text
        client.send(None, 0)
        connect(side).close()
