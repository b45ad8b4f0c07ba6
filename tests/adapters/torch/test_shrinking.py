"""`dist.shrink_group`, with excluded ranks that are dead, stopped, gone or idle."""

import contextlib
import os
import signal
import warnings
from datetime import timedelta

import psutil
import pytest
from support.children import wait_until
from support.process_groups import REPLACED, keep_if_gloo
from support.ranks import NO_BUDGET, PATHS, Side, ranks

import tensorwire as tw

torch = pytest.importorskip("torch")
dist = torch.distributed
pytestmark = pytest.mark.skipif(not hasattr(dist, "shrink_group"), reason="torch cannot shrink")

DEFAULT, ABORT = 0, 1
LARGE = 1 << 20  # Elements, so many that a send waits for its receive.
FOR_EVER = timedelta(hours=1)  # Whatever waits for an excluded rank runs into the test's deadline.
CPU = torch.device("cpu")
BY_TORCH = {"forker": "dist_forker", "joins": False}


def job(size, **options):
    return ranks(size, paths=["shm", "tcp"], **BY_TORCH, **options)


def begin(side, backend="tensorwire"):
    """Rank 0 serves the store."""
    if backend == REPLACED:
        from tensorwire.torch import _replace_gloo

        _replace_gloo.install()
        backend = "gloo"
    if side.rank == 0:
        store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        for peer in range(1, side.size):
            side.tell(peer, store.port)
    else:
        store = dist.TCPStore("127.0.0.1", side.hear(0))
    dist.init_process_group(backend, None, FOR_EVER, side.size, side.rank, store)
    side.meet()


def total(value, group=None):
    dist.all_reduce(x := torch.tensor([value]), group=group)
    return x.item()


def use_every_call(members, group=None):
    """`members` are the global ranks that the group should have, in its order."""
    import torch.distributed._functional_collectives as functional

    me, size, first, last = dist.get_rank(), len(members), members[0], members[-1]
    whole, place = group or dist.group.WORLD, members.index(me)
    assert (dist.get_rank(group), dist.get_world_size(group)) == (place, size)
    assert dist.get_process_group_ranks(whole) == members
    assert [dist.get_global_rank(whole, rank) for rank in range(size)] == members
    assert total(me, group) == sum(members)

    def mine(count=1):
        return torch.full([count], me)

    for root in members:
        dist.broadcast(x := mine(), src=root, group=group)
        assert x == root
        dist.reduce(x := mine(), dst=root, group=group)
        assert me != root or x == sum(members)
        parts = [mine() for _ in members] if me == root else None
        dist.gather(mine(), parts, dst=root, group=group)
        assert me != root or torch.cat(parts).tolist() == members
        dist.scatter(x := torch.tensor([-1]), parts, src=root, group=group)
        assert x == me
        dist.broadcast_object_list(objects := [me], src=root, group=group)
        assert objects == [root]
        objects = [None] * size if me == root else None
        dist.gather_object(me, objects, dst=root, group=group)
        dist.scatter_object_list(back := [None], objects, src=root, group=group)
        assert back == [me]
    dist.all_gather(parts := [mine() for _ in members], mine(), group)
    dist.all_to_all_single(x := mine(size), mine(size), group=group)
    dist.all_gather_object(objects := [None] * size, me, group)
    assert torch.cat(parts).tolist() == x.tolist() == objects == members
    dist.reduce_scatter(x := mine(), [mine() for _ in members], group=group)
    assert x == functional.all_reduce(mine(), "sum", whole).wait() == sum(members)
    if size > 1 and me == first:
        dist.send(mine(), dst=last, group=group)
        assert dist.recv(x, group=group) == x == last
    elif size > 1 and me == last:
        assert dist.recv(x, src=first, group=group) == x == first
        dist.send(mine(), dst=first, group=group)
    dist.barrier(group)
    dist.monitored_barrier(group)

    torch.manual_seed(me)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1), process_group=group)
    for _ in range(2):  # It rebuilds its buckets in the second step.
        model.zero_grad()
        model(mine().float()).backward()
    assert model.module.weight.grad.item() == pytest.approx(sum(members) / size)
    dist.all_gather_object(objects, model.module.weight.item(), group)
    assert len({*objects}) == 1


@pytest.mark.parametrize(("backend", "flags"), [("tensorwire", ABORT), (REPLACED, DEFAULT)])
@job(4, killed=[0])
def test_rank_0_and_its_store_die_in_a_collective(side, backend, flags):
    begin(side, backend)
    old, pair = dist.group.WORLD, dist.new_group([0, 1])
    side.meet()
    if side.rank == 0:
        dist.all_reduce(torch.ones(LARGE), async_op=True)
        side.tell(3)
        return
    if side.rank == 3:  # It enters late, so the collective cannot finish first.
        side.hear(0)
        side.kill(0)
    with pytest.raises(tw.PeerLostError) as caught:
        dist.all_reduce(torch.ones(LARGE))
    new = dist.shrink_group([caught.value.rank], shrink_flags=flags)

    assert new is dist.group.WORLD and dist.get_rank() == side.rank - 1
    assert dist.get_backend() == ("gloo" if backend == REPLACED else backend)
    for destroyed in [old, pair] if side.rank == 1 else [old]:
        with pytest.raises(tw.ClosedError):
            destroyed.barrier().wait()
    use_every_call([0, 1, 2])
    ends = dist.new_group([0, 2])
    if dist.get_rank() != 1:
        use_every_call([0, 2], ends)
    dist.destroy_process_group()

    store = f"file://{side.folder}/again"
    dist.init_process_group(backend.partition(",")[0], store, FOR_EVER, 3, side.rank - 1)
    assert total(1) == 3
    dist.destroy_process_group()


@job(4)
def test_again_and_again_down_to_one_leaves_nothing_open(side):
    begin(side)
    sockets, remaining = len(psutil.Process().net_connections("all")), [0, 1, 2, 3]
    for leaving in 1, 0, 1:
        if side.rank == remaining.pop(leaving):
            dist.destroy_process_group()
            return
        dist.shrink_group([leaving])
        assert dist.get_rank() == remaining.index(side.rank)
        use_every_call([*range(len(remaining))])
    with pytest.raises(ValueError, match="size 1"):
        dist.shrink_group([0])
    dist.destroy_process_group()
    assert len(psutil.Process().net_connections("all")) <= sockets - 3


@pytest.mark.skipif(torch.__version__ < "2.13", reason="needs torch 2.13's sort_ranks")
@pytest.mark.parametrize("path", ["shm", "tcp"])
@pytest.mark.parametrize("world", ["tensorwire", "gloo"])
def test_a_subgroup_counts_in_its_own_ranks_and_keeps_the_global_ones(run_dist, world, path):
    """In a world of gloo, the subgroup has links of its own to hand on."""

    def check(place):
        group = dist.new_group([3, 1, 2], backend="tensorwire", sort_ranks=False)
        if place.rank in (2, 3):
            group = dist.shrink_group([1], group)
            use_every_call([3, 2], group)
        if place.rank == 2:
            group = dist.shrink_group([0], group, ABORT)
            use_every_call([2], group)
            dist.destroy_process_group(group)
        elif place.rank == 3:
            with pytest.raises(tw.PeerLostError) as caught:
                dist.recv(torch.ones(1), 2, group)
            assert caught.value.rank == 1
        assert dist.get_rank() == place.rank and total(1) == 4

    run_dist(4, check, backend=world, env=PATHS[path])


@pytest.mark.parametrize("flags", [DEFAULT, ABORT])
@job(3, env=NO_BUDGET)
def test_pending_work_ends_and_an_idle_excluded_rank_gets_errors(side, flags):
    begin(side)
    other, x = dist.new_group(), torch.ones(1)
    if side.rank != 1:
        works = [
            dist.irecv(torch.ones(1), 1),
            dist.isend(torch.ones(LARGE), 1),
            dist.all_reduce(torch.ones(1), async_op=True),
            dist.barrier(other, async_op=True),
        ]
        future = works[2].get_future()
        side.meet(without=[1])
        with pytest.warns(RuntimeWarning) if flags == DEFAULT else contextlib.nullcontext():
            dist.shrink_group([1], shrink_flags=flags)
        for pending in (*works, future):
            with pytest.raises(RuntimeError):
                pending.wait()
        assert total(1) == 2
    side.meet()
    if side.rank == 1:
        for group in dist.group.WORLD, other:
            for peer in 0, 2:
                with pytest.raises(tw.PeerLostError):
                    dist.recv(x, peer, group, tag=1)
                with pytest.raises(tw.PeerLostError):
                    dist.send(x, peer, group)
            for call in dist.monitored_barrier, lambda group: total(1, group):
                with pytest.raises(tw.Error):
                    call(group)
    side.meet()
    assert side.rank == 1 or total(1) == 2
    dist.destroy_process_group()


def leave_a_transfer_stuck(side):
    """Rank 2 is stopped while rank 0 receives from it. Ranks 0 and 1 then go on without it."""
    if side.rank == 2:
        dist.isend(torch.ones(LARGE), 0)
        dist.send(torch.ones(1), 0, tag=1)
        side.hear(0)
    elif side.rank == 0:
        dist.recv(torch.ones(1), 2, tag=1)  # So the offer has come too.
        os.kill(side.pids[2], signal.SIGSTOP)
        side._wait_for_threads(2, psutil.STATUS_STOPPED)
        return dist.irecv(torch.ones(LARGE), 2)


@pytest.mark.parametrize("flags", [DEFAULT, ABORT])
@ranks(3, paths=["shm-no-attach", "tcp"], env=NO_BUDGET, killed=[2], **BY_TORCH)
def test_a_transfer_with_a_stopped_rank_ends(side, flags):
    begin(side)
    stuck = leave_a_transfer_stuck(side)
    dist.shrink_group([2], shrink_flags=flags)
    if side.rank == 0:
        with pytest.raises(tw.Error):
            stuck.wait()
    assert total(1) == 2
    dist.destroy_process_group()
    side.meet(without=[2])
    if side.rank == 0:
        side.kill(2)


@pytest.mark.parametrize("flags", [DEFAULT, ABORT])
@job(4)
def test_slower_ranks_finish_what_the_first_to_shrink_had_finished(side, flags):
    begin(side)
    other, x = dist.new_group(), torch.tensor([side.rank])
    if side.rank == 0:
        dist.broadcast(x, 0)
        new = dist.shrink_group([2], shrink_flags=flags)
        assert not new._job.lost
    side.meet()
    if side.rank != 0:
        dist.broadcast(x, 0)
        assert x == 0
        for group in dist.group.WORLD, other:  # Nobody waits in vain for rank 0.
            with pytest.raises(tw.PeerLostError):
                dist.recv(x, 0, group)
    if side.rank in (1, 3):
        dist.shrink_group([2], shrink_flags=flags)
    assert side.rank == 2 or total(1) == 3
    side.meet()
    dist.destroy_process_group()


@pytest.mark.parametrize("path", ["shm-no-attach", "tcp"])
@pytest.mark.parametrize("ending", ["destroy", "exit"])
def test_the_end_delivers_sends_and_waits_for_no_stopped_rank(dist_forker, path, ending):
    def check(place):
        begin(side := Side(place, path))
        warnings.simplefilter("ignore", RuntimeWarning)
        leave_a_transfer_stuck(side)
        dist.shrink_group([2], shrink_flags=ABORT)
        assert total(1) == 2
        if side.rank == 0:
            dist.isend(torch.full([LARGE], 7.0), 1)
            if ending == "destroy":
                dist.destroy_process_group()
            return
        with pytest.raises(tw.PeerLostError):  # Rank 0 has begun to close.
            dist.recv(torch.ones(1), 0, tag=1)
        dist.recv(x := torch.ones(LARGE), 0)
        assert (x == 7).all()
        dist.destroy_process_group()
        wait_until(lambda: psutil.Process(side.pids[0]).status() == psutil.STATUS_ZOMBIE)
        side.kill(2)

    dist_forker.run(3, check, env=PATHS[path] | NO_BUDGET, killed=[2])


def test_options_set_the_timeout_and_bad_arguments_change_nothing(run_dist):
    def check(place):
        for error, excluded, options in [
            (ValueError, [3], None),
            (RuntimeError, [place.rank], None),
            (TypeError, [(place.rank + 1) % 3], {"timeout": 5}),
        ]:
            with pytest.raises(error):
                dist.shrink_group(excluded, shrink_flags=ABORT, pg_options=options)
        assert total(1) == 3
        if place.rank < 2:
            new = dist.shrink_group([2])
            assert new._get_backend(CPU).options._timeout == timedelta(seconds=77)
        if place.rank == 0:
            options = dist.ProcessGroupGloo._Options()
            options._timeout = timedelta(milliseconds=20)
            dist.shrink_group([1], pg_options=options)
            with pytest.raises(tw.TimeoutError, match="20ms"):
                dist.recv(torch.ones(1))

    run_dist(3, check, timeout=77)


def test_a_later_group_on_gloo_meets_no_old_keys(run_dist):
    def check(place):
        keep_if_gloo(place, before := dist.new_group(backend="gloo"))
        assert total(1, before) == 3
        place.meet()
        if place.rank:
            dist.shrink_group([0])
            keep_if_gloo(place, after := dist.new_group(backend="gloo"))
            assert total(1, after) == 2
        place.meet()

    run_dist(3, check)


@pytest.mark.parametrize("backend", ["cpu:gloo,cuda:tensorwire", "cpu:tensorwire,cuda:gloo"])
def test_a_mixed_group_is_refused_whole(run_dist, backend):
    def check(place):
        gloo = dist.group.WORLD._get_backend(CPU if "cpu:gloo" in backend else torch.device("cuda"))
        keep_if_gloo(place, gloo)
        with pytest.raises(TypeError, match="another backend too"):
            dist.shrink_group([1 - place.rank], shrink_flags=ABORT)
        assert total(1) == 2

    run_dist(2, check, backend=backend)


def test_a_group_that_torch_did_not_make_is_refused(run_dist):
    def check(place):
        store = dist.FileStore(str(place.folder / "by-hand"))
        by_hand = dist.ProcessGroup(store, place.rank, 2)
        backend = dist.ProcessGroupGloo(store, place.rank, 2)
        by_hand._register_backend(CPU, dist.ProcessGroup.BackendType.GLOO, backend)
        assert not backend.supports_shrinking
        assert dist.group.WORLD._get_backend(CPU).supports_shrinking
        for group, words in (
            (by_hand, "by hand"),
            (dist.group.WORLD.split_group([0, 1]), "not from"),
        ):
            with pytest.raises(TypeError, match=words):
                dist.shrink_group([1 - place.rank], group, ABORT)
            assert total(1, group) == 2

    run_dist(2, check, backend=REPLACED)


@job(3, killed=(0,))
def test_a_death_in_backward_is_named_by_the_next_collective(side):
    begin(side)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1, bias=False))
    loss = model(torch.ones(4)).sum()
    side.meet()
    if side.rank == 0:
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(RuntimeError, match="rank 0 was lost"):
        loss.backward()
    with pytest.raises(tw.PeerLostError) as raised:
        dist.barrier()
    dist.shrink_group([raised.value.rank], shrink_flags=ABORT)
    model = torch.nn.parallel.DistributedDataParallel(model.module)
    model.zero_grad()
    model(torch.full((4,), float(side.rank))).sum().backward()
    assert model.module.weight.grad.tolist() == [[1.5] * 4]
    dist.destroy_process_group()
