"""Sends and receives through `torch.distributed`, and the promises that gloo does not keep."""

import gc
import os
import signal
import time
from datetime import timedelta

import pytest
from support.forker import interrupt_when_blocked

import tensorwire as tw

torch = pytest.importorskip("torch")
dist = torch.distributed
LARGE = 1 << 20


def received(*shape, src, dtype=torch.float32, **options):
    x = torch.zeros(shape, dtype=dtype)
    dist.recv(x, src, **options)
    return x


def test_tags_and_any_source(run_dist):
    def check(place):
        if place.rank:
            for tag in (1, 2):
                dist.send(torch.tensor([10.0 * place.rank + tag]), 0, tag=tag)
            return
        x = torch.zeros(1)
        assert {dist.recv(x, tag=2): x.item() for _ in range(2)} == {1: 12, 2: 22}
        work = dist.irecv(x, 2, tag=1)
        assert isinstance(work, dist.Work) and work.wait() and work._source_rank() == 2
        assert (x.item(), received(1, src=1, tag=1).item()) == (21, 11)

    run_dist(3, check)


def test_a_subgroup_has_its_own_messages_and_returns_global_ranks(run_dist):
    def check(place):
        group = dist.new_group([1, 2])
        if place.rank == 2:
            dist.send(torch.tensor([1.0]), 1)
            dist.send(torch.tensor([2.0]), 1, group)
        elif place.rank == 1:
            assert dist.recv(x := torch.zeros(1), group=group) == 2
            assert (x.item(), received(1, src=2).item()) == (2, 1)

    run_dist(3, check)


def test_batches_and_object_lists(run_dist):
    def check(place):
        after, before = (place.rank + 1) % 3, (place.rank - 1) % 3
        x, y = torch.full((LARGE,), place.rank), torch.empty(LARGE, dtype=torch.int64)
        ops = [dist.P2POp(dist.isend, x, after), dist.P2POp(dist.irecv, y, before)]
        for work in dist.batch_isend_irecv(ops):
            work.wait()
        assert (y == before).all()
        dist.send_object_list([{"from": place.rank}, "text"], after)
        assert dist.recv_object_list(objects := [None, None], before) == before
        assert objects == [{"from": before}, "text"]

    run_dist(3, check)


def test_is_completed_turns_true_without_a_wait(run_dist):
    def check(place):
        x = torch.full((LARGE,), float(place.rank))
        if place.rank == 0:
            work = dist.irecv(x, 1)
            assert not work.is_completed()
        place.meet()
        if place.rank == 1:
            work = dist.isend(x, 0)
        while not work.is_completed():
            time.sleep(0.001)
        assert (x == 1).all() and work.is_success() and work.wait() and work.wait()
        assert [*map(id, work.get_future().wait())] == ([id(x)] if place.rank == 0 else [])

    run_dist(2, check)


def test_dropped_handles_still_deliver_even_if_the_group_is_destroyed(run_dist):
    def check(place):
        if place.rank == 0:
            for value in (1.0, 2.0):
                dist.isend(torch.full((LARGE,), value), 1)
            gc.collect()
            place.meet()
            dist.destroy_process_group()
        else:
            place.meet()
            dist.irecv(first := torch.zeros(LARGE), 0)
            assert (received(LARGE, src=0) == 2).all()
            while not (first == 1).all():
                time.sleep(0.001)

    run_dist(2, check)


@pytest.mark.parametrize("count", [1, 4 * LARGE])
def test_everyone_may_send_first(run_dist, count):
    def check(place):
        dist.send(torch.full((count,), float(place.rank)), (place.rank + 1) % 3)
        assert (received(count, src=(place.rank - 1) % 3) == (place.rank - 1) % 3).all()

    run_dist(3, check)


def test_strided_tensors(run_dist):
    def check(place):
        for rows in (3, 700):
            grid = torch.arange(rows * 400.0).reshape(rows, 400)
            if place.rank == 0:
                dist.send(grid.t(), 1)
            else:
                out = torch.zeros(400, rows, 2)
                dist.recv(out[..., 1], 0)
                assert out[..., 1].equal(grid.t()) and not out[..., 0].any()

    run_dist(2, check)


def test_other_shapes_and_raw_bytes_fit(run_dist):
    def check(place):
        x = torch.arange(6.0)
        if place.rank == 0:
            for message in (x.reshape(2, 3), x, x.view(torch.uint8)):
                dist.send(message, 1)
        else:
            assert received(3, 2, src=0).equal(x.reshape(3, 2))
            assert received(24, src=0, dtype=torch.uint8).view(torch.float32).equal(x)
            assert received(6, src=0).equal(x)

    run_dist(2, check)


@pytest.mark.parametrize(
    ("sent", "wanted"),
    [
        ((9, "float32"), (8, "float32")),
        ((7, "float32"), (8, "float32")),
        ((LARGE, "float32"), (8, "float32")),
        ((8, "bfloat16"), (8, "float16")),
        ((31, "uint8"), (8, "float32")),
    ],
    ids=str,
)
def test_a_mismatch_consumes_the_message_and_nothing_else(run_dist, sent, wanted):
    def check(place):
        count, dtype = (sent, wanted)[place.rank]
        x = torch.full((count,), place.rank, dtype=getattr(torch, dtype))
        if place.rank == 0:
            dist.send(x, 1)
            dist.send(torch.tensor([5.0]), 1)
            return
        with pytest.raises(RuntimeError, match="TENSORWIRE_TORCH_LENIENT=1") as caught:
            dist.recv(x, 0)
        for count, dtype in (sent, wanted):
            assert f" {dtype} of shape ({count},)" in str(caught.value)
        assert sent[1] in caught.value.sent and wanted[1] in caught.value.expected
        assert (x == 1).all() and received(1, src=0) == 5

    run_dist(2, check)


def test_the_lenient_setting_accepts_shorter_and_retyped_messages(run_dist):
    def check(place):
        if place.rank == 0:
            for message in (torch.ones(2), torch.ones(3).view(torch.int32), torch.ones(4)):
                dist.send(message, 1)
        else:
            assert received(3, src=0).tolist() == [1, 1, 0]
            assert received(3, src=0).tolist() == [1, 1, 1]
            with pytest.raises(RuntimeError, match=r"shape \(4,\)") as caught:
                received(3, src=0)
            assert "LENIENT" not in str(caught.value)

    run_dist(2, check, env={"TENSORWIRE_TORCH_LENIENT": "1"})


def test_a_timeout_withdraws_only_its_own_operation(run_dist):
    def check(place):
        hasty = dist.new_group(timeout=timedelta(seconds=0.1))
        stale = torch.zeros(1)
        if place.rank == 0:
            with pytest.raises(tw.TimeoutError, match="rank 1"):
                dist.recv(stale, 1, hasty)
            with pytest.raises(tw.TimeoutError):
                dist.send(torch.ones(LARGE), 1, hasty)
        place.meet()
        hasty.set_timeout(timedelta(seconds=100))
        dist.send(torch.tensor([7.0]), 1 - place.rank, hasty)
        assert received(1, src=1 - place.rank, group=hasty) == 7 and stale == 0
        dist.barrier(hasty)

    run_dist(2, check)


def test_a_wait_with_its_own_timeout_only_stops_waiting(run_dist):
    def check(place):
        if place.rank == 0:
            work = dist.irecv(x := torch.zeros(1), 1)
            with pytest.raises(RuntimeError):
                work.wait(timedelta(seconds=0.05))
            place.meet()
            assert work.wait() and x == 7
        else:
            place.meet()
            dist.send(torch.tensor([7.0]), 0)

    run_dist(2, check)


def test_ctrl_c_withdraws_a_receive(run_dist):
    def check(place):
        stale = torch.zeros(1)
        if place.rank == 0:
            with pytest.raises(KeyboardInterrupt):
                interrupt_when_blocked()
                dist.recv(stale, 1)
        place.meet()
        dist.send(torch.tensor([7.0]), 1 - place.rank)
        assert received(1, src=1 - place.rank) == 7 and stale == 0

    run_dist(2, check)


def test_a_death_is_named_and_contained(run_dist):
    def check(place):
        dist.barrier()
        if place.rank == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(tw.PeerLostError, match="rank 2"):
            received(1, src=2)
        dist.send(torch.tensor([7.0]), 1 - place.rank)
        assert received(1, src=1 - place.rank) == 7

    run_dist(3, check, killed=[2])


def test_overwriting_a_tensor_saved_for_backward_is_an_error(run_dist):
    def check(place):
        for overwrite in (
            lambda x: (dist.recv, dist.send)[place.rank](x, 1 - place.rank),
            lambda x: dist.all_gather([x, torch.ones(3)], torch.ones(3)),
        ):
            weight, x = torch.ones(3, requires_grad=True), torch.ones(3)
            loss = (weight * x).sum()
            overwrite(x)
            if place.rank == 0:
                with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                    loss.backward()

    run_dist(2, check)


def test_bad_arguments_are_refused(run_dist):
    def check(place):
        x = torch.ones(1)
        for call in (
            lambda: dist.irecv(x, -1),
            lambda: dist.irecv(x, 0, tag=-1),
            lambda: dist.isend(x, 0, tag=-1),
            lambda: dist.isend(x, 1),
            lambda: dist.isend(x.to_sparse(), 0),
            lambda: dist.group.WORLD.send([x, x], 0, 0),
        ):
            with pytest.raises((ValueError, TypeError)) as caught:
                call()
            assert isinstance(caught.value, RuntimeError)

    run_dist(1, check)
