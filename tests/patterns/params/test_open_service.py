"""The parameter server on a communicator from `tw.listen`, whose clients come and go."""

import numpy as np
import pytest
from support.children import wait_until
from support.ranks import BRIEF, in_thread, ranks
from support.stars import connect, listen, star

import tensorwire as tw
from tensorwire import params


@ranks(1, joins=False)
def test_it_serves_whoever_connects_until_it_is_closed(side):
    with listen() as comm:
        server = params.Server(comm, {"table": np.zeros(1 << 19)})
        serving = in_thread(server.serve)
        for count in range(1, 20):
            with connect(comm) as connection, params.Client(connection) as client:
                assert client.add("visits") == count
                client.store("table", np.ones(1 << 19), "accumulate")
                assert (client.get("table") == count).all()
                if count % 2:
                    client.join()
        assert comm.accept() == 1 and not serving.done()
        assert server.client().get("visits") == 19
    serving.result()
    assert server.values["visits"] == 19
    assert not server._serving._forgotten - {0, 18, 19}


@star(4, killed=[3])
def test_a_barrier_waits_for_those_that_are_connected(comm):
    if comm.rank == 0:
        serving = in_thread(params.Server(comm).serve)
        comm.side.hear(1)
        comm.side.kill(3)
        wait_until(lambda: not comm.peers)
        comm.close()
        serving.result()
    elif comm.rank < 3:
        with params.Client(comm) as client:
            if comm.rank == 1:
                with pytest.raises(tw.TimeoutError, match=r"waiting for ranks? (2, )?3"):
                    client.barrier(timeout=BRIEF)
                comm.side.tell(0)
            client.add("here")
            client.barrier()
            assert client.get("here") == 2
        comm.close()


@ranks(1, joins=False, paths=["shm"])
def test_only_the_listener_can_serve(side):
    with listen() as comm, connect(comm) as other, pytest.raises(ValueError, match="must be 0"):
        params.Server(other)
