"""A buffer's tree may have plain leaves and registered objects, which `status.value` then gives."""

import collections
import dataclasses
import enum
import gc
import weakref

import numpy as np
import pytest
from support.ranks import LARGE, SMALL, is_pattern, pattern, ranks, until_pending

import tensorwire as tw

shm = {"paths": ["shm"]}


def filled(comm, out, value):
    request = comm.isend(value, comm.rank)
    try:
        return comm.recv_into(out, comm.rank)
    except tw.MismatchError:
        comm.recv(comm.rank)
        raise
    finally:
        request.wait()


@pytest.mark.parametrize("nbytes", [0, SMALL, LARGE])
@ranks(2)
def test_plain_leaves_of_any_size_arrive_beside_the_arrays(comm, nbytes):
    def message(step):
        text = "é" * (nbytes // 2) + str(step)
        return {"step": step, "text": text, "w": pattern(nbytes, step), "loss": np.float32(step)}

    if comm.rank == 0:
        for step in range(3):
            comm.side.meet()
            comm.send(message(step), 1)
        return
    out = {"loss": 0.0, "w": np.empty(nbytes, "u1"), "step": None, "text": ""}
    early = comm.irecv_into(out, 0)
    comm.side.meet()
    statuses = [early.wait()]
    assert early.status is statuses[0] and is_pattern(out["w"], nbytes, 0)
    comm.side.meet()
    comm.probe(0, timeout=None)
    statuses.append(comm.recv_into(out, 0))
    comm.side.meet()
    statuses.append(comm.recv_into(out))
    for step, status in enumerate(statuses):
        value, expected = status.value, message(step)
        assert [*value] == [*expected] and value.pop("w") is out["w"]
        assert value.items() <= expected.items() and type(value["loss"]) is np.float32
    assert is_pattern(out["w"], nbytes, 2) and out["step"] is None


@ranks(1, **shm)
def test_registered_objects_are_rebuilt_around_the_buffers_arrays(comm):
    Batch = tw.register(dataclasses.make_dataclass("Batch", ["x", "kind", "seen"]))
    Kind = tw.register(enum.Enum("Kind", "A B"))
    for place, kind in [(Kind.A, Kind.B), (None, Kind.B), (Kind.A, None)]:
        out = Batch(np.zeros(3), place, set())
        value = filled(comm, out, Batch(np.ones(3), kind, {"a", 1})).value
        assert value.x is out.x and out.x.all() and (value.kind, value.seen) == (kind, {"a", 1})
        assert out.kind is place
    out = tw.Unregistered("Other", [np.zeros(1)])
    assert filled(comm, out, tw.Unregistered("Other", [np.ones(1)])).value == out


@ranks(1, **shm)
def test_only_a_tree_has_a_value(comm):
    out = {"a": np.zeros(1), "b": np.zeros(2)}
    for keys in ("ab", "ba"):
        value = filled(comm, out, {key: out[key] + 1 for key in keys}).value
        assert [*value] == [*keys] and all(value[key] is out[key] for key in keys)
    assert filled(comm, [], []).value == []
    assert filled(comm, out["a"], np.ones(1)).value is None
    comm.send(out, 0)
    assert comm.probe().value is None and comm.recv_from()[1].value is None


@ranks(1, **shm)
def test_a_plain_leaf_takes_no_array_or_container(comm):
    Batch = tw.register(dataclasses.make_dataclass("Batch", ["x"]))
    for place, sent, texts in [
        (0, np.ones(1), ("float64 of shape (1,)", "a plain value")),
        (None, [1], ("a list of 1 entry", "a plain value")),
        ("", Batch(1), ("an object of the type 'Batch'", "a plain value")),
        (np.zeros(()), 1.0, ("a float", "float64 of shape ()")),
        (Batch(0), {"x": 1}, ("a dict of 1 entry", "an object of the type 'Batch'")),
    ]:
        out = [np.zeros(1), place]
        with pytest.raises(tw.MismatchError) as raised:
            filled(comm, out, [np.ones(1), sent])
        error = raised.value
        assert (error.path, error.sent, error.expected) == ((1,), *texts) and not out[0].any()


@ranks(1, **shm)
def test_keys_that_are_objects_or_sets_match(comm):
    Kind = tw.register(enum.Enum("Kind", "A B"))
    out = {frozenset([0, 8]): np.zeros(1), Kind.A: np.zeros(1)}
    filled(comm, out, {Kind.A: np.ones(1), frozenset([8, 0]): np.ones(1)})
    assert all(out.values())
    with pytest.raises(tw.MismatchError, match=r"has the key Kind\('B'\)") as raised:
        filled(comm, out, {Kind.B: np.ones(1)})
    assert raised.value.path == (Kind.B,)


@ranks(1, **shm)
def test_an_unflatten_that_raises_spoils_only_the_value(comm):
    Box = type("Box", (), {"x": np.zeros(1)})
    tw.register(Box, lambda box: [box.x, 0], lambda parts: 1 / 0)
    status = filled(comm, Box(), tw.Unregistered("Box", [np.ones(1), 7]))
    with pytest.raises(tw.MismatchError, match=r"'Box'.*ZeroDivisionError"):
        _ = status.value
    with tw.as_unregistered():
        assert status.value.value == [1, 7] and Box.x == 1


@ranks(1, **shm)
def test_nothing_keeps_the_buffer_for_longer_than_its_status(comm):
    out = [np.zeros(1), 0]
    alive = weakref.ref(out[0])
    status = filled(comm, out, out)
    status.value.append(status)
    withdrawn = comm.irecv_into(out, 0)
    until_pending(comm, 1)
    assert withdrawn.cancel()
    del out, status
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize("nbytes", [SMALL, LARGE])
@ranks(4)
def test_broadcast_into_returns_the_roots_plain_leaves(comm, nbytes):
    State = tw.register(dataclasses.make_dataclass("State", ["name", "w", "step"]))
    pair = comm.group([comm.rank & 2, comm.rank | 1])
    for group in (comm, pair):
        for call in (
            group.broadcast_into,
            lambda *given, group=group: group.ibroadcast_into(*given).wait(),
        ):
            for _ in range(2):  # The second has a remembered plan.
                rank = group.rank
                state = State("r" * (1 + rank * nbytes), pattern(nbytes, rank), rank)
                for x in (state, vars(state)):
                    got = call(x, 1)
                    fields = got if isinstance(x, dict) else vars(got)
                    assert (len(fields["name"]), fields["step"]) == (1 + nbytes, 1)
                    assert fields["w"] is state.w and is_pattern(state.w, nbytes, 1)
                    assert type(got) is type(x) and (got is x) == (rank == 1)
    arrays = State(np.full(1, comm.rank), np.zeros(1), np.zeros(0))
    assert comm.broadcast_into(arrays, 2) is arrays and arrays.name == 2


@ranks(1, paths=["shm"])
def test_a_mapping_that_makes_its_arrays_is_not_written_to(comm):
    def lazy(make):
        methods = {"__getitem__": lambda self, key: make(self.data[key])}
        return type("Lazy", (collections.UserDict,), methods)(a=np.zeros(2))

    comm.send(lazy(lambda array: array + 1), 0)
    for call in (comm.recv_into, comm.all_reduce):
        with pytest.raises(ValueError, match="makes a new array whenever 'a'"):
            call(lazy(np.copy))
    comm.recv_into(out := lazy(np.ndarray.view))
    assert out["a"].all()
