"""pygloo's stores: as dictionaries, and as the place where contexts meet."""

import threading

import numpy as np
import pytest
from support.children import DEADLINE
from support.pygloo_programs import connect
from support.ranks import in_thread
from support.redis_server import PASSWORD

from tensorwire.compat import pygloo
from tensorwire.compat.pygloo import rendezvous


class Dictionary:
    """A user's store that, as with pygloo, need not expect a `get` without a `wait`."""

    def __init__(self):
        self.values, self.changed = {}, threading.Condition()

    def set(self, key, value):
        assert (type(key), type(value)) == (str, bytes)
        with self.changed:
            self.values[key] = value
            self.changed.notify_all()

    def get(self, key):
        assert key in self.values
        return self.values[key]

    def wait(self, keys):
        with self.changed:
            assert self.changed.wait_for(lambda: self.values.keys() >= set(keys), DEADLINE)

    def del_keys(self, keys):
        for key in keys:
            del self.values[key]


@pytest.fixture
def server(redis_port):
    import redis

    with redis.Redis("127.0.0.1", redis_port, password=PASSWORD) as client:
        client.flushall()
        client.port = redis_port
        yield client


@pytest.fixture(params=["hash", "file", "prefix", "redis", "custom"])
def store(request, tmp_path):
    match request.param:
        case "hash":
            return rendezvous.HashStore()
        case "file":
            return rendezvous.FileStore(str(tmp_path))
        case "prefix":
            return rendezvous.PrefixStore("job", rendezvous.FileStore(str(tmp_path)))
        case "custom":
            return rendezvous.CustomStore(Dictionary())
    store = rendezvous.RedisStore("127.0.0.1", request.getfixturevalue("server").port)
    store.authorize(PASSWORD)
    return store


def meet_and_sum(store, size=3):
    def program(rank):
        context, x = connect(pygloo, rank, size, store), np.array([rank + 1.0])
        pygloo.allreduce(context, x.ctypes.data, x.ctypes.data, 1, pygloo.glooFloat64)
        context.closeConnections()
        return x[0]

    ranks = [in_thread(program, rank) for rank in reversed(range(size))]
    assert [rank.result() for rank in ranks] == [size * (size + 1) / 2] * size


def test_get_waits_for_a_list_of_characters(store):
    every_byte = [chr(code) for code in range(256)]
    reading = in_thread(store.get, "../a key")
    store.set("../a key", every_byte)
    assert reading.result() == every_byte
    store.set("empty", [])
    assert store.get("empty") == []


@pytest.mark.parametrize("store", ["hash", "file", "prefix", "redis"], indirect=True)
def test_a_key_is_set_once(store):
    store.set("key", list("first"))
    with pytest.raises(RuntimeError, match="already set"):
        store.set("key", list("second"))
    assert store.get("key") == list("first")


def test_get_gives_up(monkeypatch):
    monkeypatch.setattr("tensorwire.compat.pygloo._stores._GET_SECONDS", 0.02)
    with pytest.raises(RuntimeError, match="nobody set the key 'absent'"):
        rendezvous.HashStore().get("absent")


def test_contexts_meet_again_without_cleaning_up(store):
    meet_and_sum(store)
    meet_and_sum(store, size=2)


def test_prefixes_keep_jobs_apart():
    store = rendezvous.HashStore()
    jobs = [in_thread(meet_and_sum, rendezvous.PrefixStore(f"{n}", store), n) for n in (2, 3)]
    for job in jobs:
        job.result()
    rendezvous.PrefixStore("a", rendezvous.PrefixStore("b", store)).set("c", ["x"])
    assert store.get("b/a/c") == ["x"]


KEYS = [f"job/{form}{rank}" for rank in range(3) for form in ("", "rank_")]


def test_pygloos_cleanup_empties_a_custom_store():
    dictionary = Dictionary()
    store = rendezvous.CustomStore(dictionary)
    meet_and_sum(rendezvous.PrefixStore("job", store))
    store.delKeys(KEYS)
    assert dictionary.values == {}


def test_pygloos_cleanup_empties_redis(server):
    store = rendezvous.RedisStore("127.0.0.1", server.port)
    prefixed = rendezvous.PrefixStore("job", store)
    store.authorize(PASSWORD)
    meet_and_sum(prefixed)
    assert sorted(map(bytes.decode, server.keys())) == sorted(KEYS)
    store.delKey(KEYS[0])
    store.delKeys(KEYS[1:])
    assert server.keys() == []


def test_a_wrong_redis_password_raises(server):
    store = rendezvous.RedisStore("127.0.0.1", server.port)
    for call in (lambda: store.authorize("guess"), lambda: connect(pygloo, 0, 2, store)):
        with pytest.raises(RuntimeError, match="password is wrong or missing"):
            call()
