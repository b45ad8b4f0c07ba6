"""Registered objects, plain leaves and the other kinds of value on a parameter server."""

import enum
import os

import numpy as np
import pytest
from support.boxes import Box, dataclass_of
from support.ranks import in_thread, ranks
from support.services import clients, key_on

import tensorwire as tw
from tensorwire import codecs, params


def with_other_classes():
    dataclass_of("other")
    tw.register(Box, vars, lambda _: os._exit(1))
    return {}


@clients(1, servers=2, make=with_other_classes)
def test_a_servers_own_classes_do_not_matter(comm, client):
    Box.enrol()
    Batch, Kind = dataclass_of("x", "n"), tw.register(enum.Enum("Kind", "A B"))
    a, b, path = key_on(0, 2), key_on(1, 2), comm.side.folder / "file"
    other = {Kind.A: [Kind.B, {Kind.A, 1}, 2j, bytearray(b"a")]}
    client.store_many({a: Box({Kind.A: Batch(np.ones(2), 1j)}), b: other})
    for codec in None, codecs.Cast(), codecs.TopK(k=2):
        client.store(a, Box({Kind.A: Batch(np.ones(2), 2)}), "accumulate", codec=codec)
    client.save(path)
    assert not Box.built and client.swap(b, 0) == other
    client.load(path)
    for options in {}, {"codec": codecs.Cast()}, {"shared": True}:
        got = client.get_many(**options)
        batch = got[a].contents[Kind.A]
        assert (type(batch), batch.x.tolist(), batch.n, got[b]) == (Batch, [4, 4], 6 + 1j, other)


@clients(1)
def test_only_the_same_types_are_added(comm, client):
    Box.enrol()
    Batch, Other = dataclass_of("x"), dataclass_of("x", name="Other")
    client.store("sum", Batch(1))
    for delta, error, text in [
        ({"x": 1}, ValueError, "'Batch' on the server, but absent"),
        (Other(1), ValueError, "'Batch' on the server, but an object of the type 'Other'"),
        (Batch(np.ones(1)), ValueError, r"\['x'\], in the type 'Batch', is a number"),
        (Batch({1}), TypeError, "in the type 'Batch', is a set, and cannot be added"),
    ]:
        with pytest.raises(error, match=text):
            client.add("sum", delta)
    assert client.add("sum", Batch(2)) == Batch(3)
    for count in 1, 2:
        x, numbers = client.add("shaped", Box({(3,): (np.ones(3), [1])})).contents[3,]
        assert (x[0], numbers) == (count, [count])
    with pytest.raises(ValueError, match=r"\[\(3,\)\].*but absent"):
        client.add("shaped", Box({(1,): (np.ones(3), [1])}))
    client.store_many(
        {"real": np.array(1.0), "complex": np.array(1j), "boxed": Box(np.ones((2, 2)))}
    )
    assert client.add("complex", 1j) == 2j
    with pytest.raises(ValueError, match="float64"):
        client.add("real", 1j)
    with pytest.raises(TypeError, match="no rows: it is an object of the type 'Box'"):
        client.pull_rows("boxed", [0])


@clients(1, servers=2)
def test_an_out_with_plain_leaves_objects_and_takes(comm, client):
    Batch, a, b = dataclass_of("x", "step"), key_on(0, 2), key_on(1, 2)
    table = np.arange(6.0).reshape(3, 2)
    client.store_many({a: Batch(tw.take(table, [2, 0]), 7), b: table, "name": "text"})
    for codec in None, codecs.Cast():
        out = Batch(np.zeros((2, 2)), 0)
        got = client.get(a, out, codec=codec)
        assert got.x is out.x and got.step == 7 and out.x.tolist() == [[4, 5], [0, 1]]
        outs = {a: out, b: np.zeros((3, 2)), "name": ""}
        got = client.get_many(out=outs, codec=codec)
        assert (got[a].step, got["name"]) == (7, "text") and got[b] is outs[b]
        client.pull_rows(b, [1], tw.take(out.x, [0]), codec=codec)
        assert out.x.tolist() == [[2, 3], [0, 1]]
        client.push_rows(b, [0], tw.take(np.zeros((4, 2)), [3]), codec=codec)
        with pytest.raises(tw.MismatchError, match="in the type 'Batch'"):
            client.get(a, Batch(np.zeros(3), 0), codec=codec)
    with pytest.raises(TypeError, match="not a bytearray"):
        client.get("name", bytearray(4))


@clients(1)
def test_an_answer_that_the_clients_class_refuses_is_not_lost(comm, client):
    Box.enrol(KeyError("no"))
    client.store("box", Box(1))
    for call, parts in [
        (lambda: client.get("box", default=None), 1),
        (lambda: client.get("box", codec=codecs.Cast()), 1),
        (lambda: client.add("box", Box(2)), 3),
        (lambda: client.swap("box", Box(4)), 3),
    ]:
        with pytest.raises(tw.MismatchError, match=r"'Box'.*KeyError") as raised:
            call()
        assert raised.value.value == tw.Unregistered("Box", parts)
    with pytest.raises(tw.MismatchError, match="out does not fit"):
        client.get("box", np.zeros(1))
    with tw.as_unregistered():
        assert client.get("box") == tw.Unregistered("Box", 4)
    assert comm._unmatched()[1] == 0


@clients(1)
def test_keys_and_modes_may_be_members_of_a_registered_enum(comm, client):
    Word = tw.register(enum.StrEnum("Word", "table first accumulate overwrite"))
    key = Word.table
    client.store(key, np.ones(2), Word.overwrite)
    assert not client.store(key, 0, Word.first)
    client.push_rows(key, [0], np.ones(1), Word.accumulate)
    assert client.add(key, np.ones(2))[0] == client.pull_rows(key, 0) == client.get(key)[0] == 3
    assert [*client.get_many([key])] == client.keys() == ["table"]
    client.delete(key)


@ranks(1, paths=["shm"])
def test_a_servers_values_are_built_when_they_are_read(comm):
    Box.enrol(ValueError("no"))
    Kind = tw.register(enum.Enum("Kind", "A"))
    server = params.Server(comm, {"box": Box(1), "keyed": {Kind.A: {Kind.A}}, "plain": [1]})
    server.save(comm.side.folder / "file")
    server.load(comm.side.folder / "file")
    assert "box" in server.values and server.values["plain"] is server.values["plain"]
    with pytest.raises(tw.MismatchError, match="'Box'"):
        server.values["box"]
    Box.refusal = None
    assert server.values["box"].contents == 1 and server.values["keyed"] == {Kind.A: {Kind.A}}


@ranks(1, forker="training_forker", paths=["shm"])
def test_objects_in_an_optimizer(comm):
    import torch

    Decay, Kind = dataclass_of("rate", name="Decay"), tw.register(enum.IntEnum("Kind", "A"))
    path = comm.side.folder / "file"

    def server_with(option, **options):
        weight = torch.nn.Parameter(torch.zeros(1))
        optimizer = torch.optim.SGD([{"params": [weight], "mine": option, "decay": Decay(0.5)}])
        return params.Server(comm, {"w": weight}, optimizer=optimizer, **options), optimizer

    server, _ = server_with({Kind.A: Decay(0.5)}, clients=[0])
    serving = in_thread(server.serve)
    with server.client() as client:
        for change in {"lr": tw.Unregistered("Rate", 0.1)}, {"decay": {"rate": 1}}:
            with pytest.raises(ValueError, match=r"numbers|must be like"):
                client.configure(**change)
        with pytest.raises(ValueError, match="'Gradient'"):
            client.push({"w": tw.Unregistered("Gradient", torch.ones(1))})
    serving.result()
    server.save(path)
    server, optimizer = server_with(None)
    server.load(path)
    [(key, decay)] = optimizer.param_groups[0]["mine"].items()
    assert key is Kind.A and decay == Decay(0.5)
    server_with(tw.Unregistered("Unknown", 1))[0].save(path)
    with pytest.raises(ValueError, match="'Unknown', which the server must register"):
        server.load(path)


@clients(1)
def test_a_filled_object_that_is_refused_keeps_its_plain_leaves(comm, client):
    tw.register(Box, lambda box: box.contents, lambda _: 1 / 0)
    client.store("box", Box([np.ones(2), 7]))
    for codec in None, codecs.Cast():
        with pytest.raises(tw.MismatchError, match=r"'Box'.*\.value") as raised:
            client.get("box", Box([out := np.zeros(2), 0]), codec=codec)
        array, number = raised.value.value.value
        assert array is out and out.all() and number == 7
