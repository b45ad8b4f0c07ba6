"""`all_reduce` of numbers, and of trees of arrays and numbers."""

import asyncio
import collections
import dataclasses
import enum
import functools
import gc
import math
import random
import types
import weakref
from typing import NamedTuple

import ml_dtypes  # noqa: F401 (It teaches NumPy the name bfloat16.)
import numpy as np
import pytest
from support.collective_cases import python_in, shared, strided
from support.ranks import ranks
from support.tree_cases import TreeCase

import tensorwire as tw
from tensorwire._values.libraries import torch_layout

TWO_PATHS = ["shm", "tcp"]


def groups_of(comm):
    """One of each size that this rank is a member of."""
    return [comm.group(range(size)[::-1]) for size in range(comm.rank + 1, comm.size + 1)]


def is_exactly(result, expected):
    return type(result) is type(expected) and repr(result) == repr(expected)


@ranks(5)
def test_random_trees_agree_with_numpy(comm):
    for group in groups_of(comm):
        for seed in range(16):
            case = TreeCase(100 * group.size + seed, group.size)
            for blocking in True, False:
                tree = case.tree(group.rank)
                call = group.all_reduce if blocking else group.iall_reduce
                result = call(tree, case.op)
                case.check(tree, result if blocking else result.wait())


@ranks(3, paths=TWO_PATHS)
def test_all_ranks_get_the_same_bits_as_from_one_array(comm):
    dice = np.random.default_rng(comm.rank)
    for count in 3, 300, 30_000:
        arrays = [dice.normal(size=count + n).astype("f4") for n in range(9)]
        whole = comm.all_reduce(np.concatenate(arrays), "mean")
        result = comm.all_reduce([*arrays, dice.normal(), np.float16(dice.normal())], "mean")
        assert np.concatenate(arrays).tobytes() == whole.tobytes()
        assert len({repr(numbers) for numbers in comm.all_gather(result[-2:])}) == 1


class Level(enum.IntEnum):
    HIGH = 2


NUMBERS = [  # The op, each rank's number, and the result.
    ("sum", (1, 2, 3), 6),
    ("sum", (2**63 - 1, 2**200, 1), 2**63 + 2**200),
    ("prod", (-(2**40), 2**40, 2**40), -(2**120)),
    ("sum", (0, 0.5, 0), 0.5),
    ("sum", (1j, 1, 0.5), 1.5 + 1j),
    ("sum", (True, True, False), 2),
    ("mean", (1, 2, 3), 2.0),
    ("mean", (10**400, -(10**400), 3), 1.0),
    ("mean", (True, False, False), 1 / 3),
    ("max", (False, True, False), True),
    ("max", (10**400, 0.5, 1), 10**400),
    ("max", (1.0, math.nan, 2.0), math.nan),
    ("min", (math.nan, 1, 2.0), math.nan),
    ("min", (2**70, 2**70 - 1, 2**71), 2**70 - 1),
    ("and", (True, True, False), False),
    ("or", (1, 2**80, 4), 2**80 + 5),
    ("xor", (True, True, True), True),
    ("sum", (np.float32(1), np.float32(2), np.float32(3)), np.float32(6)),
    ("sum", (0, 0, np.float32(1.5)), np.float32(1.5)),
    ("sum", (np.float64(1), 0, 2.0), np.float64(3)),
    ("sum", (np.float32(1), np.float64(1), np.int8(1)), np.float64(3)),
    ("sum", (np.int8(100), np.int8(100), np.int8(0)), np.int8(-56)),
    ("sum", (np.int8(100), 100, -100), np.int8(100)),
    ("sum", (np.int8(1), 0.5, 0), np.float64(1.5)),
    ("sum", (np.True_, np.True_, np.False_), np.True_),
    ("sum", (np.True_, 2, 0), np.int64(3)),
    ("mean", (np.int8(100), np.int8(100), np.int8(103)), np.float64(101)),
    ("mean", (np.float16(60_000),) * 3, np.float16(60_000)),
    ("max", (0, np.dtype("bfloat16").type(3), 1.0), np.dtype("bfloat16").type(3)),
    ("prod", (np.complex64(1j), 1j, 2), np.complex64(-2)),
]


@ranks(3, paths=TWO_PATHS)
def test_numbers_are_combined_as_python_would(comm):
    for op, terms, expected in NUMBERS:
        own = terms[comm.rank]
        assert is_exactly(comm.all_reduce(own, op), expected), (op, terms)
        result = comm.iall_reduce({"n": (own, np.uint8(1))}, op).wait()
        assert is_exactly(result["n"][0], expected), (op, terms)
    alone = comm.group([comm.rank])
    assert is_exactly(alone.all_reduce([True, 3, 0.5]), [1, 3, 0.5])
    assert is_exactly(alone.all_reduce(3, "mean"), 3.0)


@ranks(2, paths=["shm"])
def test_a_number_that_does_not_fit_raises_on_all_and_harms_nothing(comm):
    for terms in (10**400, 0.5), (np.int8(100), 100), (-2, np.uint64(1)), (2**99, np.int64(1)):
        with pytest.raises(OverflowError, match=r"x\['b'\]") as caught:
            comm.all_reduce({"a": 1, "b": terms[comm.rank]})
        assert caught.value.path == ("b",)
    assert comm.all_reduce(1) == 2


class Pair(NamedTuple):
    loss: float
    gradient: np.ndarray


class Attributes(dict):
    def __init__(self, *items):
        super().__init__(*items)
        self.__dict__ = self


class Particular(dict):
    def __init__(self, *, loss):
        super().__init__(loss=loss)


@ranks(2, paths=["shm"])
def test_containers_keep_their_types_and_are_not_changed(comm):
    proxy, counts = types.MappingProxyType, functools.partial(collections.defaultdict, int)
    kinds = [dict, collections.OrderedDict, collections.Counter, collections.UserDict, Attributes]
    for kind in *kinds, proxy, counts:
        array, untouched = np.ones(2), [np.ones(1), None]
        tree = kind({"loss": 1, "pair": Pair(0.5, array), "rest": untouched})
        result = comm.all_reduce(tree)
        assert type(result) is type(tree) and [*result] == [*tree]
        assert (result["loss"], result["pair"].loss) == (2, 1.0)
        assert (tree["loss"], tree["pair"].loss) == (1, 0.5)
        assert result["pair"].gradient is array and result["rest"] is untouched
        assert (array == 2).all() and untouched[0] == 2
    assert comm.all_reduce(counts(a=1))["b"] == 0
    assert comm.all_reduce(Attributes({"a": 1})).a == 2
    assert is_exactly(comm.all_reduce(Particular(loss=1)), {"loss": 2})
    for tree in {}, [], (), {"a": {}, "b": None}, [np.ones((0, 3))], (np.ones(()), np.ones(2)):
        assert comm.all_reduce(tree) is tree and comm.iall_reduce(tree).wait() is tree


@ranks(2, paths=["shm"])
def test_a_request_takes_the_tree_as_it_was_at_the_call(comm):
    metrics = {"loss": 1.0, "counts": [1, 2]}
    request = comm.iall_reduce(metrics)
    metrics["counts"].clear()
    metrics.clear()
    assert request.wait() == {"loss": 2.0, "counts": [2, 4]}
    assert request.wait() is request.wait()

    async def awaited():
        return await comm.iall_reduce((comm.rank, 0.5), "max")

    assert asyncio.run(awaited()) == (1, 0.5)


@dataclasses.dataclass(frozen=True)
class Metrics:
    loss: float
    confusion: np.ndarray
    extra: object = None


class Listed:
    def __init__(self, values, count):
        self.values, self.count = [*values], count


class Phase(enum.Enum):
    TRAIN = 1
    TEST = 2


@ranks(2, paths=["shm"])
def test_registered_types_come_back_as_themselves(comm):
    for kind in Metrics, Pair, Phase:
        tw.register(kind)
    tw.register(Listed, lambda one: (np.array(one.values), one.count), lambda both: Listed(*both))
    metrics = Metrics(0.5, np.eye(2), {Phase.TEST: Pair(1, np.ones(1))})
    result = comm.all_reduce(metrics)
    assert type(result) is Metrics and (result.loss, metrics.loss) == (1.0, 0.5)
    assert result.confusion is metrics.confusion and result.confusion.trace() == 4
    assert type(pair := result.extra[Phase.TEST]) is Pair and pair.loss == pair.gradient == 2
    only_arrays = Metrics(np.ones(1), np.ones(1))
    assert comm.all_reduce(only_arrays) is only_arrays and only_arrays.loss == 2
    assert vars(comm.all_reduce(Listed([1, 2], 1))) == {"values": [2, 4], "count": 2}
    assert comm.all_reduce(tw.Unregistered("Far", {"n": 1})) == tw.Unregistered("Far", {"n": 2})
    with pytest.raises(TypeError, match=r"x\['extra'\]: its type is Phase"):
        comm.all_reduce(Metrics(1, np.ones(1), Phase.TEST))
    tw.register(Particular, dict, lambda _: 1 / 0)
    for call in comm.all_reduce, lambda x: comm.iall_reduce(x).wait():
        with pytest.raises(tw.MismatchError, match=r"Particular.*ZeroDivisionError"):
            call(Particular(loss=1))
    with pytest.raises(tw.MismatchError, match="registered type 'Pair'"):
        pair = Pair(1, np.ones(1))
        comm.all_reduce(pair if comm.rank else pair._asdict())


def holding_itself():
    tree = {}
    tree["b"] = [tree]
    return tree


def bad_leaves():
    return [
        (np.ones(2, "i4"), "mean", ValueError, "'mean' is not defined for dtype int32"),
        (np.ones(0, "f4"), "xor", ValueError, "'xor' is not defined for dtype float32"),
        (np.ones(2, ">f4"), "sum", ValueError, "not defined for dtype >f4"),
        (0.5, "or", ValueError, "'or' is not defined for a float"),
        (1j, "max", ValueError, "'max' is not defined for a complex"),
        (np.float32(1), "and", ValueError, "'and' is not defined for dtype float32"),
        (np.datetime64(1, "s"), "sum", ValueError, "not defined for dtype datetime64"),
        ("text", "sum", TypeError, "its type is str"),
        (b"bytes", "sum", TypeError, "its type is bytes"),
        ({1}, "sum", TypeError, "its type is set"),
        (Level.HIGH, "sum", TypeError, "its type is Level"),
        (object(), "sum", TypeError, "its type is object.*tw.register"),
        (np.frombuffer(b"12345678"), "sum", ValueError, "read-only"),
        (np.lib.stride_tricks.as_strided(np.ones(1), (3,), (0,)), "sum", ValueError, "broadcast"),
    ]


@ranks(2, paths=["shm"])
def test_a_bad_leaf_is_named_before_anything_moves(comm):
    for leaf, op, kind, text in bad_leaves() * 2 * comm.rank:
        for call in comm.all_reduce, comm.iall_reduce:
            with pytest.raises(kind, match=rf"cannot combine x\['b'\]\[1\]: .*{text}") as caught:
                call({"a": 1, "b": [None, leaf]}, op)
            assert caught.value.path == ("b", 1) and caught.value.reason
    for call, kind, text in [
        (lambda: comm.all_reduce(None), TypeError, "not None"),
        (lambda: comm.all_reduce("text"), TypeError, "its type is str"),
        (lambda: comm.all_reduce({}, "avg"), ValueError, "one of sum"),
        (lambda: comm.all_reduce([1], max), TypeError, "op must be a string"),
        (lambda: comm.all_reduce(holding_itself()), ValueError, "contains itself"),
        (lambda: comm.all_reduce(1, timeout=-1), ValueError, "timeout"),
        (lambda: comm.reduce({"a": np.ones(1)}), TypeError, "expected an array, not dict"),
        (lambda: comm.scan(1), TypeError, "expected an array, not int"),
    ] * comm.rank:
        with pytest.raises(kind, match=text):
            call()
    assert comm.all_reduce({"a": 1, "b": [None, 2]}) == {"a": 2, "b": [None, 4]}


def differing_trees():
    """Two trees, and what the error says of one of them."""
    ones, tied = functools.partial(np.ones, dtype="f4"), np.ones(2)
    many = {f"layer{n}": ones(3) for n in range(200)}
    return [
        ({"a": ones(2)}, {"b": ones(2)}, "x['b']: float32 of shape (2,)"),
        ({"a": ones(6)}, {"a": ones((2, 3))}, "x['a']: float32 of shape (2, 3)"),
        ([ones(2), ones(3)], [ones(3), ones(2)], "x[0]: float32 of shape (3,)"),
        ([ones(2)], [np.ones(2, "i4")], "x[0]: int32 of shape (2,)"),
        ({"a": ones(2)}, {"a": None}, "x['a']: None"),
        ({"a": 1}, {"a": None}, "x['a']: None"),
        ({"a": ones(())}, {"a": 0}, "x['a']: a number"),
        ({1: 1}, {1.0: 1}, "x[1.0]: a number"),
        ({0: 1}, [1], "x: a list"),
        ({}, {"a": {}}, "x['a']: a dict"),
        (ones(2), [ones(2)], "1 array (float32[2]) and 0 numbers"),
        (many, many | {"layer150": ones(4)}, "x['layer150']: float32 of shape (4,)"),
        ([np.ones(2), np.ones(2)], [tied, tied], "x[1]: float64 of shape (2,), tied to x[0]"),
    ]


@ranks(3, paths=TWO_PATHS)
def test_ranks_whose_trees_differ_are_told_where(comm):
    for number, (usual, odd, text) in enumerate(differing_trees()):
        group = comm.group(range(3))
        with pytest.raises(tw.MismatchError) as caught:
            group.all_reduce(odd if comm.rank == number % 3 else usual)
        assert text in str(caught.value)
        comm.barrier()  # To drop a group is to be lost in it.


@ranks(3, paths=TWO_PATHS)
def test_an_array_that_occurs_twice_is_combined_once(comm):
    for count in 4, 40_000:
        for make in np.array, strided, shared:
            # The same description serves for trees that are tied and trees that are not.
            for is_tied in True, False, True, True:
                a, b = make(np.ones(count)), make(np.full(count, 2.0))
                items = [("z", a), ("b", b), ("a", a[:] if is_tied else make(np.ones(count)))]
                tree = dict(items[comm.rank :] + items[: comm.rank])
                comm.all_reduce(tree)
                assert (a == 3).all() and (b == 6).all() and (tree["a"] == 3).all()
    matrix = np.ones((4, 3))
    comm.all_reduce([matrix, matrix.reshape(-1)])
    comm.all_reduce([*matrix.T, matrix[:, 1]])
    comm.all_reduce([tw.take(matrix, [3, 0]), tw.take(matrix, [2]), tw.take(matrix, [3, 0])])
    comm.all_reduce(tw.take(matrix, [1]))
    assert (matrix == 27).all()


@ranks(2, paths=["shm"])
def test_other_overlaps_are_refused(comm):
    x = np.ones((4, 4))
    comm.all_reduce({"a": x[:2], "b": x[2:]})
    for a, b in [
        (x[:2], x[1:3]),
        (x, x[1]),
        (x[1], x),
        (x, x.T),
        (x, x[::-1]),
        (x, x.view("i8")),
        (x[:, 0], x[0]),
        (tw.take(x, [0, 1]), tw.take(x, [1, 0])),
        (tw.take(x, [0, 1]), x[1]),
    ] * comm.rank:
        with pytest.raises(ValueError, match=r"x\['b'\]: it overlaps x\['a'\]"):
            comm.all_reduce({"a": a, "b": b})
    assert comm.all_reduce(1) == 2 and (x == 2).all()


@pytest.mark.parametrize("has_shortcuts", [True, False])
@ranks(2, paths=["shm"], torch=True)
def test_tensors_mix_with_arrays_and_get_new_versions(comm, has_shortcuts):
    import torch

    if not has_shortcuts:
        torch_layout._optional = lambda search, torch, count: (0,) * count
    for _ in range(2):
        weight = torch.nn.Parameter(torch.ones(3, 2))
        tree = {
            "weight": weight,
            "tied": weight.data,
            "half": torch.ones(5, dtype=torch.bfloat16),
            "turned": torch.ones(2, 3).t(),
            "loss": torch.tensor(1.0),
            "either": torch.ones(4) if comm.rank else np.ones(4, "f4"),
            "steps": np.ones(2, "i8"),
        }
        stale = (weight * weight).sum()
        assert comm.all_reduce(tree) is tree
        assert all((leaf == 2).all() for leaf in tree.values())
        assert {leaf._version for leaf in tree.values() if torch.is_tensor(leaf)} == {1}
        with pytest.raises(RuntimeError, match="modified by an inplace"):
            stale.backward()
        tree["half"].resize_(1000)
    with torch.inference_mode():
        frozen = [torch.ones(2), torch.ones(2)]
    assert (comm.all_reduce(frozen)[1] == 2).all()


@ranks(2, paths=["shm"], torch=True)
def test_no_tensor_of_a_running_request_can_be_resized(comm):
    import torch

    tensors = [torch.ones(3) for _ in range(300)]
    if comm.rank == 1:
        comm.side.hear(0)
    first, second = comm.iall_reduce(tensors), comm.iall_reduce(tensors[::2])
    if comm.rank == 0:
        assert not any(tensor.untyped_storage().resizable() for tensor in tensors)
        comm.side.tell(1)
    tw.wait_all([first, second])
    assert [tensor[0] for tensor in tensors] == [4, 2] * 150
    assert all(tensor.untyped_storage().resizable() for tensor in tensors)


@ranks(2, paths=["shm"], torch=True)
def test_numbers_keep_denormals_whatever_the_thread_says(comm):
    import torch

    torch.set_flush_denormal(comm.rank == 0)
    total = comm.all_reduce(5e-324)
    torch.set_flush_denormal(False)
    assert total == 1e-323


@ranks(2, paths=["shm"], torch=True)
def test_a_repeated_call_runs_no_python_for_its_arrays(comm):
    import torch

    def calls_for(count, **more):
        for _ in range(2):
            makers = [np.ones, torch.ones, lambda n: np.ones(2 * n, "i4")[::2]]
            tree = {str(n): makers[n % 3](n) for n in range(count)}
            tree |= {"tied": tree["1"], "frozen": None, **more}
            names, _ = python_in(comm.all_reduce, tree)
        return names

    assert calls_for(50) == []
    assert calls_for(5, loss=1.0) == calls_for(50, loss=1.0)


@ranks(1, paths=["shm"])
def test_plans_hold_no_arrays_and_are_not_kept_without_end(comm):
    from tensorwire._comm.collectives.trees.numbers import Numbers

    array = np.ones(3)
    alive = weakref.ref(array)
    comm.all_reduce({"a": array, "n": 1})
    del array
    assert alive() is None
    keys = [*range(600)] * 2
    random.Random(0).shuffle(keys)
    assert all(comm.all_reduce({key: key}) == {key: key} for key in keys)
    assert sum(type(one) is Numbers for one in gc.get_objects()) <= 512
