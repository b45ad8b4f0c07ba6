"""Channels whose peer waits in `regroup`, because a third rank was lost."""

import pytest
from support.children import wait_until
from support.ranks import LARGE, NO_BUDGET, is_pattern, pattern, ranks

import tensorwire as tw

BOTH = ["shm", "tcp"]
HELD_UP = r"rank 2 was lost, and rank 0 waits in regroup\(\)"


def lose_rank_2(comm):
    """Rank 1 returns once it knows that rank 0 has called `regroup`."""
    comm.side.meet()
    if comm.rank == 0:
        comm.side.kill(2)
        wait_until(lambda: comm.lost)
    elif comm.rank == 1:
        with pytest.raises(tw.PeerLostError):
            comm.recv(0)


@ranks(3, paths=BOTH, killed=[2])
def test_the_error_names_the_lost_rank_and_a_regroup_that_fails_breaks_nothing(comm):
    if comm.rank == 2:
        return lose_rank_2(comm)
    down, up = (tw.Channel(comm, 1 - comm.rank, tag) for tag in (0, 1))
    if comm.rank == 0:
        down.send("before")
    lose_rank_2(comm)
    if comm.rank == 1:
        assert down.recv() == "before"
        for call in down.recv, tw.merge([down]).recv, lambda: up.send("never"):
            with pytest.raises(tw.PeerLostError, match=HELD_UP) as caught:
                call()
            assert caught.value.rank == 2
    with pytest.raises(tw.Error, match="min_size"):
        comm.regroup(min_size=3)
    if comm.rank == 0:
        with down:
            down.send("after")
        comm.send(None, 1)
        assert [*up] == [*range(9)]
    else:
        comm.recv(0)
        assert [*down] == ["after"]
        with up:
            for number in range(9):
                up.send(number)


@ranks(3, paths=BOTH, killed=[2], env=NO_BUDGET)
def test_closing_neither_waits_for_such_a_receiver_nor_gives_up_values(comm):
    if comm.rank == 2:
        return lose_rank_2(comm)
    # The last of these is beyond the receives that a channel posts ahead.
    values = [*range(70), pattern(LARGE)]
    short, long = (tw.Channel(comm, 1 - comm.rank, tag, depth=99) for tag in (0, 1))
    if comm.rank == 1:
        short.send("only")
        for value in values:
            long.send(value)
    lose_rank_2(comm)
    if comm.rank == 1:
        short.close()
        with pytest.raises(tw.PeerLostError, match=HELD_UP):
            long.close()
    new = comm.regroup()
    if comm.rank == 1:
        long.close()
    else:
        *numbers, last = long
        assert [*short] == ["only"] and numbers == values[:-1] and is_pattern(last, LARGE)
    new.barrier()
