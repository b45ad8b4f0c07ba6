"""A repeated call runs no Python, and is never taken for a call that only looks like it."""

import itertools
import random

import numpy as np
import pytest
from support.collective_cases import FORMS, Case, is_same, python_in, shared, strided
from support.ranks import ranks


def forms_that_run_python(comm, forms):
    found = set()
    for form, count, prefix in itertools.product(forms, (12, 30_000), ("", "i")):
        case = Case(form, comm.size, count, root=1)
        case.check(comm, blocking=not prefix)
        arguments, expected = case.call(comm.rank)
        names, result = python_in(getattr(comm, prefix + case.method), *arguments)
        if prefix:
            later, result = python_in(result.wait)
            names += later
        assert is_same(result, expected), case
        found |= {(prefix + form, name) for name in names}
    return found


@ranks(3, paths=["shm"])
def test_a_repeated_call_runs_no_python(comm):
    comm.all_reduce(np.ones(1, "f4"))  # It takes Python to get to know a dtype.
    # Rank 0 of an exclusive scan has Python make the identity.
    forms = [form for form in FORMS if form != "exclusive_scan"]
    assert forms_that_run_python(comm, forms) == set()


@ranks(3, paths=["shm"])
def test_calls_on_as_many_bytes_or_elements_are_kept_apart(comm):
    """More kinds than the cache holds, in groups that number the same ranks differently."""
    groups = [comm, comm.group([2, 0, 1]), comm.group([0, 1, 2]), comm.group([comm.rank])]
    kinds = [("float32", "sum"), ("int32", "sum"), ("int32", "max"), ("float32", "mean")]
    kinds += [("float64", "sum"), ("float16", "max")]
    calls = [*itertools.product(groups, FORMS, kinds, (6, 12))] * 2
    dice = random.Random(0)
    for group, form, (dtype, op), count in dice.sample(calls, len(calls)):
        root, uneven = dice.randrange(3) % group.size, dice.random() < 0.3
        case = Case(form, group.size, count, root, dtype, op, uneven, dice.randrange(100))
        case.check(group, dice.random() < 0.5, dice.choice((np.array, strided)))


def frozen(array):
    array = np.array(array)
    array.flags.writeable = False
    return array


@ranks(2, paths=["shm"])
def test_what_a_first_call_refuses_is_refused_after_a_good_one(comm):
    def ones(count=4):
        return np.ones(count, "f4")

    halves = [ones(2), ones(2)]
    for name, good, *bad in [
        ("all_reduce", (ones(),), (frozen(ones()),), (ones().astype(">f4"),)),
        ("all_reduce", (halves,), ([ones(2), frozen(ones(2))],), (halves, "xor")),
        ("all_reduce", ([1], "xor"), ([1.0], "xor"), (["1"], "xor")),
        ("all_reduce", (ones(), "max"), (ones(), "xor"), (ones(), "MAX"), (ones(), None)),
        ("all_reduce", (np.ones((), "f4"),), (None,)),
        ("scan", (np.ones((), "f4"),), (np.float32(1),), (1.0,), (halves,)),
        ("all_reduce", (ones(),), (np.broadcast_to(ones(1), 4),)),
        ("reduce", (ones(), 1), (ones(), 1.0), (ones(), 2), (ones(), 2**64 + 1), (ones(), -1)),
        ("scan", (ones(),), (frozen(ones()),)),
        ("reduce_scatter", (ones(1),), (np.ones((), "f4"),)),
        ("all_to_all", ([1, 2],), ([1],), ([1, 2, 3],), ({0: 1, 1: 2},), ("ab",), (None,)),
        ("all_gather_into", (ones(), ones(2)), (frozen(ones()), ones(2)), (ones(2), ones(2))),
        ("all_gather_into", (ones(), ones(2)), (ones(), np.ones(2, "i4")), ([ones()] * 2, ones(2))),
        ("all_gather_into", (halves, ones(2)), (ones(2), ones(2)), (halves[:1] * 2, ones(2))),
        ("all_gather_into", (halves, ones(2)), ([ones(2), frozen(ones(2))], ones(2))),
        ("all_gather_into", (halves, ones(2)), ([ones(2), np.ones(2, "i4")], ones(2))),
    ]:
        for arguments in bad:
            getattr(comm, name)(*good)
            with pytest.raises((TypeError, ValueError)):
                getattr(comm, name)(*arguments)
    assert comm.all_gather(comm.rank) == [0, 1]


@ranks(3, paths=["shm"])
def test_a_repeated_reduce_scatter_cuts_each_shape_by_its_own_rows(comm):
    shapes = [(12,), (12, 1), (1, 12), (4, 3), (4, 1, 3), (2, 6), (0,), (0, 5), (5, 0), (4, 0)]
    for shape, order in itertools.product(shapes * 2, "CF"):
        x = np.arange(np.prod(shape), dtype="i4").reshape(shape).copy(order)
        part = comm.reduce_scatter(x)
        assert is_same(part, np.array_split(3 * x, 3)[comm.rank]) and part.flags.writeable


@pytest.mark.parametrize("count", [2, 70_000])
@ranks(3, paths=["shm"])
def test_a_repeated_call_may_overlap_where_the_first_did_not(comm, count):
    whole = np.arange(3 * count)
    for keep, where in itertools.product((np.array, shared), (None, comm.rank, 0, 2, None)):
        out = keep(np.zeros((3, count), "i8"))
        x = keep(out[0]) if where is None else out[where]
        x[:] = whole.reshape(3, -1)[comm.rank]
        assert (comm.all_gather_into(out, x).ravel() == whole).all()
        x = keep(whole.reshape(3, -1))
        out = keep(x[0]) if where is None else x[where]
        assert (comm.reduce_scatter_into(out, x) == 3 * whole.reshape(3, -1)[comm.rank]).all()
        x = keep(whole + comm.rank)
        out = comm.all_to_all_into(keep(x) if where is None else x, x).reshape(3, -1)
        assert (out == whole.reshape(3, -1)[comm.rank] + np.arange(3)[:, None]).all()


@ranks(2, paths=["shm"])
def test_one_object_as_two_arguments_does_not_mislead_later_calls(comm):
    alone = comm.group([comm.rank])
    for group, name in itertools.product((comm, alone), ("gather_into", "scatter_into")):
        for both in True, False, True:
            is_root = group.rank == 0
            part, whole = np.full(2, 7), np.full(2 * group.size if is_root else 2, 7)
            whole = part if both and whole.size == 2 else whole
            out, x = (whole, part) if name == "gather_into" else (part, whole)
            out[:] = 7 if out is x else 0
            assert getattr(group, name)(out, x) is out
            assert (x == 7).all() and (
                (out == 7).all() or (name, is_root) == ("gather_into", False)
            )
