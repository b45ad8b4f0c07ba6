"""Storing, reading and adding, with NumPy alone."""

import re
import sys

import ml_dtypes
import numpy as np
import pytest
from support.ranks import LARGE, PATHS, counter, in_thread, is_pattern, pattern, ranks
from support.services import clients, key_on

import tensorwire as tw
from tensorwire import codecs, lowlevel, params


@clients(1, paths=PATHS)
def test_store_and_every_way_to_get(comm, client):
    assert client.store("big", pattern(LARGE)) is True
    assert client.store("big", pattern(3), "first") is False
    assert client.store("tree", {"w": np.ones((2, 3), "f4"), "about": ("x", None)}, "first") is True
    assert is_pattern(client.get("big"), LARGE)
    out = np.empty(LARGE, np.uint8)
    assert client.get("big", out) is out and is_pattern(out, LARGE)
    assert client.get("tree")["about"] == ("x", None)
    client.store("big", np.arange(3))
    assert client.get("big").tolist() == [0, 1, 2] and client.keys() == ["big", "tree"]
    client.delete("big")
    assert client.get("big", default=None) is None and [*client.get_many()] == ["tree"]
    client.join()
    with pytest.raises(tw.ClosedError):
        client.get("tree")
    assert "torch" not in sys.modules


@clients(2, make=lambda: {"values": {"big": pattern(LARGE)}})
def test_what_is_got_into_shared_memory_can_be_handed_on_without_a_copy(comm, client):
    if comm.rank == 1:
        comm.send(client.get("big", shared=True), 2, copy=False)
    else:
        assert is_pattern(comm.recv(1), LARGE) and counter(comm, "handed_off", 1) == 1


@clients(1)
def test_accumulating_trees_scalars_and_unusual_dtypes(comm, client):
    def tree():
        half = np.ones(3, ml_dtypes.bfloat16)
        return {"a": [half, np.int8(2)], "n": 1, "strided": np.ones((3, 4))[:, ::2]}

    client.store("sum", tree(), "accumulate")
    total = client.add("sum", dict(reversed(tree().items())))
    assert total["a"][0].dtype == ml_dtypes.bfloat16 and total["a"][0].tolist() == [2, 2, 2]
    assert (total["a"][1], total["n"], total["strided"].sum()) == (4, 2, 12)
    assert client.swap("lr", 0.5) is None and client.swap("lr", 1) == 0.5
    assert client.add("lr", np.float32(0.25)) == 1.25
    assert client.add("huge", 2**70) + 1 == client.add("huge")
    client.store("count", np.array(5))
    assert client.add("count", 2) == 7
    with pytest.raises(ValueError, match=r"int64\[\] on the server"):
        client.add("count", 0.5)
    client.store("edge", np.float16([60000]))
    assert np.isinf(client.add("edge", np.float16([60000])))


@clients(3, servers=2)
def test_add_swap_and_first_are_atomic_among_ranks_and_threads(comm, client):
    def work(name):
        tickets = [client.add("tickets") for _ in range(50)]
        swapped = [client.swap("token", (*name, n)) for n in range(20)]
        return tickets, swapped, client.store("winner", name, "first")

    threads = [in_thread(work, (comm.rank, thread)) for thread in range(2)]
    with comm.group([2, 3, 4]) as workers:
        results = [
            one for some in workers.all_gather([t.result() for t in threads]) for one in some
        ]
    tickets, swapped, wins = zip(*results, strict=True)
    assert sorted(n for some in tickets for n in some) == [*range(1, 301)]
    assert len({token for some in swapped for token in some} | {client.get("token")}) == 121
    assert sum(wins) == 1


@clients(1, make=lambda: {"values": {"table": np.arange(10.0).reshape(5, 2), "lr": 0.1}})
def test_rows(comm, client):
    assert client.pull_rows("table", [4, 0, 4]).tolist() == [[8, 9], [0, 1], [8, 9]]
    assert client.pull_rows("table", []).shape == (0, 2)
    assert client.pull_rows("table", np.uint8([[1], [2]])).shape == (2, 1, 2)
    client.push_rows("table", [3, 1], np.array([[10.0, 10], [20, 20]]))
    client.push_rows("table", [0, 2, 0], np.array([[1.0, 1], [2, 2], [4, 4]]))
    client.push_rows("table", [4, 4], np.array([[-1.0, -1], [-2, -2]]), "overwrite")
    client.push_rows("table", [], np.zeros((0, 2)))
    out = np.empty((5, 2))
    client.pull_rows("table", range(5), out)
    assert out.tolist() == [[5, 6], [22, 23], [6, 7], [16, 17], [-2, -2]]
    assert client.pull_rows("table", 1).tolist() == [22, 23]
    for rows in ([0, 5], [0, -1]):
        with pytest.raises(IndexError, match=f"row {rows[1]} is out of range"):
            client.push_rows("table", rows, np.ones((2, 2)))
    with pytest.raises(ValueError, match=r"float64\[1, 2\], but got float64\[2\]"):
        client.push_rows("table", [0], np.ones(2))
    for key, rows in [("table", [0.5]), ("table", [True]), ("lr", [0])]:
        with pytest.raises(TypeError):
            client.pull_rows(key, rows)
    assert np.array_equal(client.get("table"), out)


@clients(1, servers=3)
def test_a_bad_request_raises_and_changes_nothing_on_any_server(comm, client):
    a, b, c = (key_on(server, 3) for server in range(3))
    client.store_many({a: np.zeros(2), b: {"x": np.zeros(2), "y": np.zeros(2)}, c: "text"})
    one, out = np.ones(2), np.full(3, 7.0)
    requests = [
        (KeyError, "no key 'nope'", lambda: client.get("nope")),
        (KeyError, "no key 'nope'", lambda: client.get("nope", out)),
        (KeyError, "no key 'nope'", lambda: client.get_many([a, b, "nope"])),
        (KeyError, "no key 'nope'", lambda: client.delete("nope")),
        (tw.MismatchError, r"does not fit.*\(2,\).*\(3,\)", lambda: client.get(a, out)),
        (
            tw.MismatchError,
            rf"fit: \['{b}'\] the value has the key 'y', which the buffer lacks$",
            lambda: client.get(b, {"x": np.ones(2)}),
        ),
        (ValueError, rf"out\['{a}'\]: .*read-only", lambda: client.get(a, np.broadcast_to(1.0, 2))),
        (
            ValueError,
            r"float64\[2\] on the server, but float64\[1\]",
            lambda: client.add(a, one[1:]),
        ),
        (ValueError, r"float32\[2\] in the request", lambda: client.add(a, one.astype("f4"))),
        (ValueError, r"\['y'\]", lambda: client.add(b, {"x": one, "y": np.ones(3)})),
        (ValueError, "absent", lambda: client.store_many({a: one, b: {"x": one}}, "accumulate")),
        (TypeError, "cannot be added", lambda: client.store_many({a: one, c: "!"}, "accumulate")),
        (TypeError, rf"value\['{c}'\]", lambda: client.store_many({a: one, c: object()})),
        (TypeError, "must be a str", lambda: client.store(3, one)),
        (TypeError, "list of keys", lambda: client.get_many(a)),
        (ValueError, "mode", lambda: client.store(a, one, "add")),
        (ValueError, "no optimizer", lambda: client.push({a: one})),
        (ValueError, "timeout", lambda: client.get(a, timeout=-1)),
    ]
    for kind, text, call in requests:
        with pytest.raises(kind, match=text):
            call()
    values = client.get_many()
    assert not (values[a].any() or values[b]["x"].any()) and out.tolist() == [7] * 3
    assert client.store_many({a: np.ones(9), b: 1, c: 2}) == 3  # Nothing stayed prepared.
    assert comm._unmatched()[1] == 0


@clients(1, servers=2)
def test_an_errors_path_starts_at_the_callers_value_with_any_codec(comm, client):
    a, b = key_on(0, 2, "[0]'"), key_on(1, 2, "[1]")
    client.store(a, np.zeros((2, 2)))
    for codec in None, codecs.Cast("float16"), codecs.TopK(0.5):
        for path, call, *arguments in [
            ((a, 1), client.store, a, [0, object()]),
            ((a, 0), client.store, a, [np.ma.zeros(2)]),
            ((b, 1), client.store_many, {a: 0, b: [0, object()]}),
            ((1,), client.push_rows, a, [0], [0, object()]),
            ((a, 0), client.get, a, [object()]),
            ((a,), client.get, a, np.zeros(3)),
            ((0,), client.pull_rows, a, [0], [object()]),
            ((), client.pull_rows, a, [0], np.zeros(3)),
        ]:
            with pytest.raises((TypeError, tw.MismatchError)) as caught:
                call(*arguments, codec=codec)
            assert caught.value.path == path
            where = re.escape(lowlevel.path_text(path))
            assert re.search(rf"(value|out){where}:|fit: {where}", str(caught.value))


@ranks(4, paths=["shm"])
def test_each_server_keeps_its_share_and_a_wrong_list_of_servers_is_named(comm):
    values = {f"layer{number}.weight": np.full(2, number) for number in range(40)}
    if comm.rank < 2:
        server = params.Server(comm, values, servers=[1, 0], clients=[2])
        server.serve()
        assert 10 < len(server.values) < 30
        assert all(value[0] == 2 * values[key][0] for key, value in server.values.items())
    elif comm.rank == 2:
        with params.Client(comm, [0, 1]) as client:
            client.store_many(values, "accumulate")
            out = {key: np.empty(2, int) for key in reversed(values)}
            assert [*client.get_many(out=out)] == [*out] and out["layer7.weight"][0] == 14
            comm.side.hear(3)
    else:
        with pytest.raises(ValueError, match="rank 3 is not a client"):
            params.Client(comm).get("layer0.weight")
        comm.side.tell(2)
    if comm.rank == 0:
        params.Server(comm, servers=[0, 1], clients=[2], name="other").serve()
    elif comm.rank == 2:
        with pytest.raises(ValueError, match="the same servers"):
            params.Client(comm, 0, name="other").store(key_on(1, 2), 1)


@ranks(3, paths=["shm", "tcp"])
def test_every_rank_can_be_both_server_and_client(comm):
    server = params.Server(comm, servers=range(3), clients=range(3))
    with pytest.raises(ValueError, match=r"server\.client\(\)"):
        params.Client(comm, range(3))
    serving = in_thread(server.serve)
    with server.client() as client:
        client.store_many({key_on(rank, 3): np.ones(2**18) for rank in range(3)}, "accumulate")
        client.barrier()
        assert [value.mean() for value in client.get_many().values()] == [3, 3, 3]
        client.join()
    serving.result()
    assert [*server.values] == [key_on(comm.rank, 3)]


class Negated(codecs.Codec):
    def encode(self, array):
        return -array

    def decode(self, payload, shape):
        return -payload


@ranks(3, paths=["shm"])
def test_codecs_compress_what_is_added_and_on_request_the_rest(comm):
    if comm.rank < 2:
        return params.Server(comm, servers=[0, 1], known_codecs=[Negated()]).serve()
    a, b, x = key_on(0, 2), key_on(1, 2), np.linspace(0, 1, 2**16, dtype="f4")
    with params.Client(comm, [0, 1], codec=codecs.TopK(k=1)) as client:
        client.store_many({a: x, b: x})
        assert np.array_equal(client.get(a, codec=Negated()), x)
        before, out = counter(comm, "bytes_received", 1), {a: x * 0, b: x * 0}
        client.get_many(out=out, codec=codecs.Quantize(4))
        assert counter(comm, "bytes_received", 1) - before < x.nbytes / 7
        assert 0 < abs(out[b] - x).max() < 1e-3
        with pytest.raises(tw.MismatchError):
            client.get(a, x[1:], codec=codecs.Cast())
        client.store_many({a: np.zeros(2), b: np.zeros((3, 1))}, codec=Negated())
        with pytest.raises(ValueError):
            client.store_many({a: np.array([9.0, 8]), b: np.zeros(1)}, "accumulate")
        for expected in ([3, 0], [3, 4]):
            client.store(a, np.array([3.0, 2]), "accumulate")
            assert client.get(a).tolist() == expected
        client.push_rows(b, [0, 2, 2], np.array([[5.0], [1], [2]]))
        client.push_rows(b, [2, 1], np.array([[0.0], [1]]))
        assert client.pull_rows(b, [0, 1, 2], codec=codecs.Cast()).tolist() == [[5], [0], [3]]
        with pytest.raises(ValueError, match="'Unknown' is not built in"):
            client.store(a, x, codec=type("Unknown", (Negated,), {})())


@ranks(2, paths=["shm"])
def test_error_feedback_keeps_float16_finite(comm):
    zeros = np.zeros((1, 100), np.float16)
    if comm.rank == 0:
        return params.Server(comm, {"whole": zeros, "rows": zeros}).serve()
    with params.Client(comm, codec=codecs.TopK(k=1)) as client:
        for _ in range(80):
            client.store("whole", zeros + 1000, "accumulate")
            client.push_rows("rows", [0], zeros + 1000)
            sent = [client.swap(key, zeros).max() for key in ("whole", "rows")]
            assert np.isfinite(sent).all()
        assert min(sent) > 60000


@ranks(2, paths=["shm"])
def test_what_is_held_back_for_a_repeated_row_stays_finite(comm):
    zeros = np.zeros((1, 1))
    if comm.rank == 0:
        return params.Server(comm, {"rows": zeros}).serve()
    with params.Client(comm, codec=codecs.TopK(k=1)) as client:
        for values in np.full((3, 1), 1e308), zeros:
            client.push_rows("rows", [0] * len(values), values)
            assert 1e308 <= client.swap("rows", zeros).item() < np.inf
