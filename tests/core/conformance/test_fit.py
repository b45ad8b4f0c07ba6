"""Promise 2: nothing is misread."""

import numpy as np
import pytest
from support.children import wait_until
from support.ranks import LARGE, SMALL, is_pattern, pattern, ranks

import tensorwire as tw

both_sizes = pytest.mark.parametrize("n", [SMALL, LARGE // 16])


def numbers(shape, dtype="f4", start=1):
    return np.arange(start, start + np.prod(shape, dtype=int)).astype(dtype).reshape(shape)


def leaves(tree):
    if isinstance(tree, np.ndarray):
        return [tree]
    parts = tree.values() if isinstance(tree, dict) else tree
    return [leaf for part in parts for leaf in leaves(part)]


@both_sizes
@ranks(2)
def test_a_flat_array_on_either_side_fits_any_shape(comm, n):
    for sent, wanted in [((2, 3, n), (6 * n,)), ((6 * n,), (3, n, 2)), ((), (1,)), ((1,), ())]:
        if comm.rank == 0:
            comm.send(numbers(sent), 1)
        else:
            out = np.zeros(wanted, "f4")
            assert comm.recv_into(out).shape == sent
            assert np.array_equal(out, numbers(wanted))


@both_sizes
@pytest.mark.parametrize("posted_first", [False, True])
@ranks(2)
def test_a_misfit_names_both_sides_touches_nothing_and_stays(comm, n, posted_first):
    array = numbers((6, n))
    misfits = [((6, n), "i4"), ((6, n), ">f4"), ((6 * n * 4,), "u1")]
    misfits += [(shape, "f4") for shape in [(n, 6), (1, 6, n), (6 * n + 1,), (6 * n - 1,), (0,)]]
    for index, (shape, dtype) in enumerate(misfits):
        if comm.rank == 0:
            comm.side.hear(1)
            tw.wait_all([comm.isend(array, 1, 7), comm.isend("next", 1, 7)])
            continue
        out = np.zeros(shape, dtype)
        request = comm.irecv_into(out, tag=7) if posted_first else None
        comm.side.tell(0)
        wait_until(lambda: comm.probe(0, 7))
        with pytest.raises(tw.MismatchError) as caught:
            request.wait() if request else comm.recv_into(out, tag=tw.ANY)
        for side in (array, out):
            assert f"{side.dtype} of shape {side.shape}" in str(caught.value)
        status = caught.value.status
        assert (status.source, status.tag, status.shape) == (0, 7, (6, n)) and not out.any()
        if index % 2:
            got = comm.recv(status.source, status.tag)
        else:
            comm.recv_into(got := np.zeros(status.shape, status.dtype), status.source, status.tag)
        assert np.array_equal(got, array) and comm.recv(0, 7) == "next"


@both_sizes
@ranks(2)
def test_the_message_of_a_misfit_goes_to_the_next_posted_receive(comm, n):
    if comm.rank == 0:
        comm.side.hear(1)
        comm.send(numbers(n * 4), 1)
        return
    wrong, right = comm.irecv_into(np.zeros(3)), comm.irecv()
    comm.side.tell(0)
    assert np.array_equal(right.wait(), numbers(n * 4))
    for _ in range(2):
        with pytest.raises(tw.MismatchError):
            wrong.wait()


@both_sizes
@ranks(2)
def test_all_leaves_are_checked_before_any_is_written(comm, n):
    def zeros(count=n, dtype="f4"):
        return np.zeros(count, dtype)

    tree = {"a": numbers(n), "b": [numbers(n, start=5), {"c": numbers(n, start=9)}]}
    if comm.rank == 0:
        comm.send(tree, 1)
        return
    for out, named in [
        ({"a": zeros(), "b": [zeros(), {"c": zeros(n, "i4")}]}, r"\['b'\]\[1\]\['c'\].*int32"),
        ({"a": zeros(), "b": [zeros(), {"d": zeros()}]}, "key 'c'"),
        ({"a": zeros(), "b": [zeros(), {"c": zeros()}], "e": zeros()}, "key 'e'"),
        ({"a": zeros(), "b": [zeros()]}, r"\['b'\]"),
        ({"a": zeros(), "b": zeros(2 * n)}, r"\['b'\]"),
        ([zeros(), zeros(), zeros()], "dict.*list"),
        (zeros(3 * n), "dict.*float32"),
    ]:
        with pytest.raises(tw.MismatchError, match=named):
            comm.recv_into(out)
        assert not any(leaf.any() for leaf in leaves(out))
    out = {"b": [zeros(), {"c": zeros()}], "a": zeros()}
    comm.recv_into(out)
    assert np.array_equal(leaves({"a": out["a"], "b": out["b"]}), leaves(tree))


@ranks(2)
def test_what_is_no_array_fits_no_array(comm):
    for value in (b"12345678", "12345678", 7, 1.5, None, True, [], {"a": 1}):
        comm.send(value, 1 - comm.rank)
        for out in (np.zeros(8, "u1"), np.zeros(1, "i8"), np.zeros(()), {"a": np.zeros((), "i8")}):
            with pytest.raises(tw.MismatchError):
                comm.recv_into(out)
        assert comm.recv() == value


@pytest.mark.parametrize("nbytes", [SMALL, LARGE])
@ranks(2)
def test_leaves_of_out_may_alias_each_other(comm, nbytes):
    tied = pattern(nbytes) if comm.rank == 0 else np.zeros(nbytes, np.uint8)
    other = pattern(nbytes, 1) if comm.rank == 0 else np.zeros(nbytes, np.uint8)
    tree = {"embedding": tied, "middle": other, "head": tied, "part": tied[1:-1]}
    comm.send(tree, 1) if comm.rank == 0 else comm.recv_into(dict(reversed(tree.items())))
    assert is_pattern(tied, nbytes) and is_pattern(other, nbytes, 1)
