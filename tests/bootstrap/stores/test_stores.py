"""Every kind of store keeps values, and ranks can meet through it."""

import os
import stat
import subprocess
import sys
import threading

import pytest
from support.children import DEADLINE, free_port
from support.meshes import finish, join_and_greet, meet, start
from support.redis_server import PASSWORD, accepts

import tensorwire as tw
from tensorwire.stores import FileStore, MemoryStore, PrefixStore, RedisStore, TCPStore, TorchStore


@pytest.fixture(params=["memory", "file", "prefix", "tcp server", "tcp client", "redis", "torch"])
def store(request, tmp_path):
    match request.param:
        case "memory":
            yield MemoryStore()
        case "file":
            yield FileStore(tmp_path / "new" / "store")
        case "prefix":
            yield PrefixStore("job", MemoryStore())
        case "redis":
            port = request.getfixturevalue("redis_port")
            with RedisStore("127.0.0.1", port, password=PASSWORD) as store:
                yield store
        case "torch":
            yield TorchStore(pytest.importorskip("torch.distributed").HashStore())
        case _:
            with (
                TCPStore("127.0.0.1", 0, serve=True) as server,
                TCPStore("127.0.0.1", server.port) as client,
            ):
                yield server if request.param == "tcp server" else client


def test_values_are_kept_and_overwritten(store):
    keys = ["", "a/b", "a_b", "../up", "ü\0\n", "k" * 5000]
    for index, key in enumerate(keys):
        assert store.get(key) is None
        store.set(key, b"old")
        store.set(key, bytes([index]) * index)
    assert [store.get(key) for key in keys] == [bytes([i]) * i for i in range(len(keys))]
    large = os.urandom(1 << 20)
    store.set("large", large)
    assert store.get("large") == large


def test_wrong_types_are_refused(store):
    with pytest.raises(TypeError, match="keys are str, not int"):
        store.get(1)
    with pytest.raises(TypeError, match="values are bytes, not str"):
        store.set("key", "text")


def test_ranks_meet_twice(store):
    first, second = meet(3, store), meet(3, store)
    assert first[0]["job"] != second[0]["job"]


class Returning:
    def __init__(self):
        self.values = {}
        self.changed = threading.Condition()

    def set(self, key, value):
        assert type(key) is str and type(value) is bytes
        with self.changed:
            self.values[key] = value
            self.changed.notify_all()

    def get(self, key):
        return self.values.get(key)


class Raising(Returning):
    def get(self, key):
        return self.values[key]


class Blocking(Returning):
    def get(self, key):
        with self.changed:
            self.changed.wait_for(lambda: key in self.values)
            return self.values[key]


@pytest.mark.parametrize("kind", [Returning, Raising, Blocking])
def test_a_users_object_serves_as_a_store(kind):
    store = kind()
    with pytest.raises(tw.TimeoutError, match="missing rank 0"):
        join_and_greet(1, 2, store, timeout=0.05)
    finish([start(rank, 3, store) for rank in (2, 1, 0)])


def test_an_error_in_a_users_store_reaches_the_caller():
    class Broken(Returning):
        def get(self, key):
            raise ZeroDivisionError("mine")

    with pytest.raises(ZeroDivisionError, match="mine"):
        join_and_greet(1, 2, Broken())


def test_torchs_stores_are_taken_as_they_are(tmp_path):
    dist = pytest.importorskip("torch.distributed")

    class Minimal(dist.Store):
        def __init__(self):
            super().__init__()
            self.inner = Blocking()

        def set(self, key, value):
            self.inner.set(key, value)

        def get(self, key):
            return self.inner.get(key)

    server = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    # The threads share one connection, which a blocking get would lock.
    for store in (dist.PrefixStore("p", server), dist.FileStore(str(tmp_path / "f")), Minimal()):
        finish([start(rank, 3, store) for rank in (2, 1, 0)])
    assert TorchStore(dist.PrefixStore("p", server)).host == "127.0.0.1"


def test_prefixes_keep_jobs_apart():
    shared = MemoryStore()
    PrefixStore("a", shared).set("key", b"1")
    assert (shared.get("a/key"), PrefixStore("b", shared).get("key")) == (b"1", None)
    finish([start(rank, 2, PrefixStore(prefix, shared)) for rank in (0, 1) for prefix in "ab"])


@pytest.mark.parametrize("path", ["new/deep", "with space?#", ".", "existing"])
def test_a_file_url_takes_any_path(tmp_path, path):
    (tmp_path / "existing").write_text("untouched")
    meet(2, f"file://{tmp_path / path}")
    assert (tmp_path / "existing").read_text() == "untouched"


def test_a_file_store_is_private(tmp_path):
    meet(2, f"file://{tmp_path}/store")
    paths = [tmp_path / "store", *(tmp_path / "store").iterdir()]
    assert len(paths) > 1
    assert not any(stat.S_IMODE(path.stat().st_mode) & 0o077 for path in paths)


@pytest.mark.parametrize("form", ["tcp://127.0.0.1:{}", " TCP://localhost:{}/ "])
def test_rank_0_serves_a_tcp_url_and_frees_the_port(form):
    port = free_port()
    for _ in range(3):
        finish([start(rank, 3, form.format(port)) for rank in (2, 1, 0)])
    assert not accepts(port)


def test_a_redis_url_with_a_password(redis_port):
    meet(3, f"redis://:p%40ss%2Fw%3Ard@127.0.0.1:{redis_port}/2")
    with pytest.raises(tw.Error, match="password is wrong") as caught:
        join_and_greet(0, 2, f"redis://:hunter2@127.0.0.1:{redis_port}")
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize("scheme", ["tcp", "redis"])
def test_a_store_that_is_down_is_named(scheme):
    pytest.importorskip("redis")
    port = free_port()
    with pytest.raises(tw.TimeoutError, match=rf"missing rank 0: .*{port} does not answer"):
        join_and_greet(1, 2, f"{scheme}://127.0.0.1:{port}", timeout=1.5)


def test_redis_py_is_an_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "redis", None)
    with pytest.raises(ImportError, match=r"pip install 'redis>="):
        RedisStore("127.0.0.1")


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("", "one of file:///path"),
        ("/tmp/store", "one of file:///path"),
        ("etcd://:hunter2@localhost:1", "etcd:// is not known"),
        ("file://relative/path", "must be absolute"),
        ("tcp://localhost", "port is missing"),
        ("tcp://:80", "host is missing"),
        ("tcp://localhost:0", "1 to 65535"),
        ("tcp://localhost:70000", "up to 65535"),
        ("tcp://::1:80", "in brackets"),
        ("tcp://[::1:80", "in brackets"),
        ("tcp://localhost:80/path", "nothing but a host"),
        ("tcp://localhost:80?timeout=5", "only rank and world_size"),
        ("tcp://:hunter2@localhost:80", "nothing but a host"),
        ("redis://:hunter2", "must be a number"),
        ("redis://:hunter2@localhost:1/x", "database must be a number"),
    ],
)
@pytest.mark.parametrize("size", [1, 2])
def test_a_malformed_url_is_refused_without_its_password(url, cause, size):
    with pytest.raises(ValueError, match=cause) as caught:
        join_and_greet(0, size, url)
    assert "hunter2" not in str(caught.value)


def test_importing_tensorwire_stays_light():
    heavy = "{'torch', 'typer', 'rich', 'redis', 'asyncio', 'cloudpickle', 'psutil'}"
    code = f"import sys, tensorwire; tensorwire.stores; print({heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], timeout=DEADLINE) == b"set()\n"
