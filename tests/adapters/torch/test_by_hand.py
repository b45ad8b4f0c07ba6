"""Under gloo replacement: groups that programs build themselves, and torch's checks of names."""

import gc
import logging.handlers
from datetime import timedelta

import psutil
import pytest
from support.children import wait_until
from support.process_groups import REPLACED, keep_if_gloo

torch = pytest.importorskip("torch")
dist = torch.distributed
CPU, GLOO, TIMEOUT = torch.device("cpu"), dist.ProcessGroup.BackendType.GLOO, timedelta(seconds=50)
replaces_by_hand = pytest.mark.skipif(torch.__version__ < "2.10", reason="torch 2.9 keeps gloo")


def store_for(place, name):
    return dist.PrefixStore(name, dist.FileStore(str(place.folder / "by-hand")))


def build(place, name="", devices=("cpu",)):
    """As inference servers and fault-tolerant trainers do."""
    store = store_for(place, name)
    group = dist.ProcessGroup(store, place.rank, place.size)
    group._set_default_backend(GLOO)
    backend = dist.ProcessGroupGloo(store, place.rank, place.size, timeout=TIMEOUT)
    keep_if_gloo(place, backend)
    backend.options.global_ranks_in_group = [*range(place.size)]
    for device in devices:
        group._register_backend(torch.device(device), GLOO, backend)
    assert group._get_backend(CPU) is backend and isinstance(backend, dist.ProcessGroupGloo)
    assert group.name() == backend.name() == dist.group.WORLD.name()
    return group


def use_from_python(place):
    group, x, gathered = build(place, devices=("cpu", "cuda")), torch.ones(2), [None] * 2
    dist.all_reduce(x, group=group)
    dist.all_gather_object(gathered, {"rank": place.rank}, group)
    work = group.send([x + 5], 1, 3) if place.rank == 0 else group.recv_anysource([x], 3)
    assert work.wait() and work.is_completed()
    group.monitored_barrier(TIMEOUT)
    dist.barrier(group)
    group._set_group_name("named")
    facts = group.group_name, group._get_backend_name(), sorted(map(str, group._device_types))
    return x.tolist(), gathered, facts, place.rank and work._source_rank()


@replaces_by_hand
def test_a_group_that_is_built_by_hand(as_on_gloo):
    assert as_on_gloo(2, use_from_python)[1][0] == [7, 7]


def train(place):
    import torch.distributed._functional_collectives as functional

    group = build(place)
    torch.manual_seed(place.rank)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(3, 2), process_group=group)
    for _ in range(3):
        model(torch.rand(4, 3)).sum().backward()
    group._set_group_name("by-hand")
    torch._C._distributed_c10d._register_process_group("by-hand", group)
    most = functional.all_reduce(torch.tensor([place.rank]), "max", group)
    return [p.grad.tolist() for p in model.parameters()], most.tolist()


@replaces_by_hand
def test_torchs_own_native_code_reaches_it(as_on_gloo):
    one, other = as_on_gloo(2, train)
    assert one == other


def use_the_backend_alone(place):
    options = dist.ProcessGroupGloo._Options()
    options._timeout = TIMEOUT
    options._devices = [dist.ProcessGroupGloo.create_device(interface="lo")]
    backend = dist.ProcessGroupGloo(store_for(place, ""), place.rank, place.size, options)
    keep_if_gloo(place, backend)
    assert backend.name() == dist.group.WORLD.name() and backend.options._timeout == TIMEOUT
    xs = [torch.ones(1), torch.ones(1)]
    dist.all_reduce(xs[0], group=backend)
    dist.barrier(backend)
    return [x.item() for x in backend.allreduce(xs).get_future().wait()]


@replaces_by_hand
def test_a_backend_serves_without_a_group(as_on_gloo):
    assert as_on_gloo(2, use_the_backend_alone)[0] == [6, 6]


@replaces_by_hand
def test_groups_that_are_dropped_or_aborted_leave_nothing_behind(run_dist):
    def check(place):
        def cycle(number):
            group = build(place, str(number))
            group.barrier().wait()
            place.meet()
            if number % 2:
                group.abort()

        before = psutil.Process().num_fds()
        for number in range(10):
            cycle(number)
        wait_until(lambda: gc.collect() >= 0 and psutil.Process().num_fds() <= before + 4)

    run_dist(2, check, backend=REPLACED)


@replaces_by_hand
def test_another_backend_keeps_its_devices_and_its_groups(run_dist):
    def check(place):
        from torch.testing._internal.distributed.fake_pg import FakeProcessGroup

        group, x = build(place), torch.ones(1)
        fake = FakeProcessGroup._create_internal(place.rank, place.size)
        group._register_backend(torch.device("cuda"), dist.ProcessGroup.BackendType.CUSTOM, fake)
        assert group._get_backend(torch.device("cuda")) is fake and len(group._device_types) == 2
        dist.all_reduce(x, group=group)
        dist.barrier(group)
        dist.all_reduce(x, group=dist.new_group(backend="fake"))  # It does nothing.
        assert x.item() == 2

        class Silent(dist.ProcessGroup):
            pass

        with pytest.raises(RuntimeError, match="No backend type"):
            Silent(0, 1).allreduce([x])

    run_dist(2, check, backend=REPLACED)


def test_where_gloo_is_kept_that_is_said_once(run_dist):
    def check(place):
        class Own(dist.ProcessGroupGloo):
            pass

        logging.getLogger("tensorwire").addHandler(log := logging.handlers.BufferingHandler(10))
        for name in "ab":
            backend, x = Own(store_for(place, name), place.rank, place.size), torch.ones(1)
            assert backend.allreduce(x).wait() and x.item() == 2 and backend.name() == "gloo"
            place.meet()
        return [record.getMessage() for record in log.buffer]

    [[text], _] = run_dist(2, check, backend=REPLACED)
    assert "cannot replace gloo in" in text and "Own, a subclass of ProcessGroupGloo" in text


def test_torchs_checks_of_the_name_see_gloo(as_on_gloo):
    def check(place):
        from torch.distributed._shard.sharded_tensor import ones
        from torch.distributed._shard.sharding_spec import ChunkShardingSpec

        device = ones(ChunkShardingSpec(0, ["rank:0/cpu"]), 2).device  # Rank 1 has no shard.
        names = dist.get_backend(), dist.get_backend_config(), dist.new_group()._get_backend_name()
        return names, str(device)

    assert as_on_gloo(2, check)[1] == (("gloo", "cpu:gloo,cuda:gloo", "gloo"), "cpu")


def test_ddp_trains_with_torchs_detailed_debugging_on(run_dist):
    def check(place, level):
        dist.set_debug_level(getattr(dist.DebugLevel, level))
        torch.manual_seed(place.rank)
        layer = torch.nn.Linear(2, 1)
        model = torch.nn.parallel.DistributedDataParallel(layer, process_group=dist.new_group())
        for _ in range(12):
            model(torch.rand(2)).backward()
        return layer.weight.grad.tolist()

    expected = run_dist(2, check, "OFF", backend="gloo")
    assert run_dist(2, check, "DETAIL", backend=REPLACED) == expected


@replaces_by_hand
def test_a_group_lives_as_long_as_its_box_and_a_backend_can_be_wrapped(as_on_gloo):
    def check(place):
        boxed, x = build(place).boxed(), torch.ones(1)
        gc.collect()
        dist.ProcessGroup.unbox(boxed).allreduce(x).wait()
        two = [dist.ProcessGroupGloo(store_for(place, one), place.rank, place.size) for one in "ab"]
        keep_if_gloo(place, *two)
        torch._C._distributed_c10d._ProcessGroupWrapper(*two).allreduce(x).wait()
        place.meet()
        return x.item()

    assert as_on_gloo(2, check) == [4, 4]


def test_a_new_group_waits_for_its_members(as_on_gloo):
    def check(place):
        if place.rank == 0:
            with pytest.raises(RuntimeError):
                dist.new_group(timeout=timedelta(seconds=0.2))
        place.meet()

    as_on_gloo(2, check)
