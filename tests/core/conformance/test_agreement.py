"""The ranks of a collective get the same bits, or are told who is at fault."""

import re
import time
from contextlib import suppress

import numpy as np
import pytest
from support.children import wait_until
from support.ranks import BRIEF, LARGE, SMALL, pattern, ranks

import tensorwire as tw

BOTH_SEND = {
    "broadcast": lambda comm, x: comm.broadcast(x, root=comm.rank),
    "broadcast_into": lambda comm, x: comm.broadcast_into(x, root=comm.rank),
    "gather": lambda comm, x: comm.gather(x, root=1 - comm.rank),
    "scatter": lambda comm, x: comm.scatter([x, x], root=comm.rank),
    "reduce": lambda comm, x: comm.reduce(x, root=1 - comm.rank),
}


@pytest.mark.parametrize("nbytes", [SMALL, LARGE])
@ranks(2)
def test_ranks_that_disagree_on_the_root_are_told_by_the_next_collective(comm, nbytes):
    for name, call in BOTH_SEND.items():
        group = comm.group([0, 1])
        with pytest.raises(tw.MismatchError) as caught:
            call(group, pattern(nbytes))
            group.barrier()
        assert re.search(rf"{name}\(root=0", str(caught.value))
        assert re.search(rf"{name}\(root=1", str(caught.value))
        comm.side.meet()


@pytest.mark.parametrize("dropped", [False, True])
@ranks(3)
def test_a_close_tells_of_a_disagreement_that_no_collective_has_found(comm, dropped):
    """Rank 0 has returned before rank 1 sends to it, so only its close can know."""
    closed_alone, closed_with_the_world, agreed = (comm.group(range(3)) for _ in range(3))
    for rank, root in (0, 2), (1, 0):
        if comm.rank == rank:
            closed_alone.gather("stray", root=root)
            closed_with_the_world.gather("stray", root=root)
        comm.barrier()
    agreed.broadcast("for all", root=1)
    if comm.rank == 1:
        agreed.broadcast("for a call that the others never make", root=1)
    comm.all_gather("after all that was sent")
    agreed.close()
    if comm.rank == 0:
        for closing in closed_alone, comm:
            if dropped and closing is comm:
                del closed_with_the_world
            told = r"in group \[0, 1, 2\], rank 1 made another call .* gather\(root=2"
            with pytest.warns(RuntimeWarning, match=told):
                closing.close()


@ranks(2)
def test_a_second_root_is_found_even_if_it_has_stopped(comm):
    if comm.rank == 1:
        comm.broadcast("stray", root=1)
        comm.send("after", 0)
        comm.side.tell(0)
        return
    comm.side.hear(1)
    comm.recv(1)
    with comm.side.stopped(1), pytest.raises(tw.MismatchError, match="rank 1 made another call"):
        comm.broadcast("ours", root=0)


@ranks(3)
def test_a_disagreement_is_found_while_a_later_collective_times_out(comm):
    group = comm.group(range(3))
    comm.barrier()
    comm.side.meet()
    if comm.rank == 0:
        with comm.side.stopped(2):
            agreed, disputed = group.iscatter(None, root=1), group.ibroadcast(None, root=1)
            comm.side.tell(1)
            with pytest.raises(tw.Error):
                group.barrier(timeout=0.01)
            assert agreed.wait() == "agreed"
            with pytest.raises(tw.MismatchError, match="scatter"):
                disputed.wait()
    elif comm.rank == 1:
        comm.side.hear(0)
        time.sleep(0.1)  # To fall within the roll call, which the stopped rank keeps open.
        group.scatter(["agreed"] * 3, root=1)
        with suppress(tw.MismatchError):
            group.scatter(["disputed"] * 3, root=1)
    comm.side.meet()


@ranks(6)
def test_a_timeout_names_the_ranks_that_never_entered(comm):
    late = 3, 5
    request = None if comm.rank in (0, *late) else comm.iall_reduce(np.ones(3))
    comm.side.meet()
    if comm.rank == 0:
        with pytest.raises(tw.TimeoutError) as caught:
            comm.all_reduce(np.ones(3), timeout=BRIEF)
    comm.side.meet()
    if comm.rank != 0:
        with pytest.raises(tw.TimeoutError) as caught:
            request.wait() if request else comm.all_reduce(np.ones(3))
    first_line = str(caught.value).splitlines()[0]
    assert "waiting for rank 3 and rank 5, which never entered it" in first_line
    assert not re.search("rank [124]", first_line)


@ranks(3)
def test_a_timeout_does_not_need_a_stopped_rank_and_names_it(comm):
    if comm.rank == 0:
        comm.side.hear(1)
        with comm.side.stopped(2), pytest.raises(tw.TimeoutError) as caught:
            comm.barrier(timeout=BRIEF)
        assert "waiting for rank 2, which did not answer" in str(caught.value).splitlines()[0]
    elif comm.rank == 1:
        request = comm.ibarrier()
        comm.side.tell(0)
        with pytest.raises(tw.TimeoutError, match="rank 2, which did not answer"):
            request.wait()


@ranks(2, torch=True)
def test_the_bits_do_not_depend_on_which_thread_flushes_denormals(comm):
    import torch

    terms = np.array([-1.4e-38, 1.5e-38], "f4")
    wanted = (terms[0] + terms[1]).view("i4")
    x = np.full(4, terms[comm.rank])
    torch.set_flush_denormal(True)
    if comm.rank == 0:  # Its progress thread does the sum.
        request = comm.iall_reduce(x)
        comm.side.tell(1)
        wait_until(lambda: comm._pending()[1] == 0)
        request.wait()
    else:
        comm.side.hear(0)
        comm.all_reduce(x)
    assert (x.view("i4") == wanted).all()
    assert terms[0] + terms[1] == 0  # The program's own setting stands.
