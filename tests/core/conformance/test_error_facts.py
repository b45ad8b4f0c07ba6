"""Errors carry their facts as attributes, which survive pickling."""

import enum
import pickle

import numpy as np
import pytest
from support.ranks import ranks

import tensorwire as tw

FLOATS, INTS = "float32 of shape (3,)", "int32 of shape (3,)"


def raised(kind, call, *args):
    """The error as another process would get it."""
    with pytest.raises(kind) as caught:
        call(*args)
    error = pickle.loads(pickle.dumps(caught.value))
    assert type(error) is kind and str(error) == str(caught.value)
    return error


@ranks(2)
def test_a_mismatch_has_the_path_and_both_sides(comm):
    floats, ints, peer = np.zeros(3, "f4"), np.zeros(3, "i4"), 1 - comm.rank
    keys = [None, True, -7, 2**80, 1.5, "it's\0é", b"\xff", (1, ("a",))]
    long = "k" * 20_000
    for value, out, facts in [
        (floats, ints, ((), FLOATS, INTS)),
        ({"a": [floats, floats]}, {"a": [floats, ints]}, (("a", 1), FLOATS, INTS)),
        ([[floats]], [[]], ((0,), "a list of 1 entry", "a list of 0 entries")),
        ([{"a": floats, "b": 1}], [{"a": floats}], ((0, "b"), "an int", None)),
        ([{"a": floats}], [{"a": floats, "b": ints}], ((0, "b"), None, INTS)),
        ({long: [floats]}, {long: [ints]}, (("...", 0), FLOATS, INTS)),
        *(({key: floats}, {key: ints}, ((key,), FLOATS, INTS)) for key in keys),
    ]:
        comm.send(value, peer, 5)
        error = raised(tw.MismatchError, comm.recv_into, out, peer, 5)
        assert (error.path, error.sent, error.expected) == facts
        assert (error.status.source, error.status.tag) == (peer, 5)
        comm.recv(peer, 5)


@ranks(2)
def test_a_collectives_mismatch_has_no_place(comm):
    error = raised(tw.MismatchError, comm.all_reduce, np.zeros(3 + comm.rank))
    assert (error.status, error.path, error.sent, error.expected) == (None, (), None, None)


@ranks(1, paths=["shm"])
def test_what_cannot_travel_has_the_path_and_the_reason(comm):
    class Local(enum.IntEnum):  # It cannot be pickled, and travels as an int.
        KEY = 4

    deep = object()
    for _ in range(20):
        deep = [deep]
    for kind, call, value, path, reason in [
        (TypeError, comm.send, object(), (), "its type is object"),
        (TypeError, comm.isend, {"a": [0, {(1, b""): ...}]}, ("a", 1, (1, b"")), "its type is"),
        (TypeError, comm.send, {Local.KEY: object()}, (4,), "its type is object"),
        (TypeError, comm.send, {"a": {(1, lambda: 0): 0}}, ("a",), "its key is of type function"),
        (TypeError, comm.send, [np.ma.ones(2)], (0,), "a masked array"),
        (TypeError, comm.send, deep, (0,) * 20, "its type is object"),
        (ValueError, comm.recv_into, {"a": np.frombuffer(b"x", "u1")}, ("a",), "the array is read"),
    ]:
        error = raised(kind, call, value, 0)
        assert error.path == path
        assert error.reason.startswith(reason) and str(error).endswith(f": {error.reason}")
