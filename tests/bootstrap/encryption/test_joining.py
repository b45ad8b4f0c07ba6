"""Joins and stores with encryption: what they need, and what happens when ranks disagree."""

import contextlib

import pytest
from support.children import DEADLINE, Child, free_port, wait_until
from support.meshes import finish, in_thread

import tensorwire as tw
from tensorwire._bootstrap import leader
from tensorwire._bootstrap.net import tls
from tensorwire._bootstrap.peer_address import PeerAddress
from tensorwire._bootstrap.secret import launchers_note, secret_for
from tensorwire.stores import MemoryStore, TCPStore, TorchStore


@pytest.fixture(autouse=True)
def encrypting(no_launcher, monkeypatch):
    monkeypatch.setenv("TENSORWIRE_ENCRYPT", "on")
    monkeypatch.setenv("TENSORWIRE_SECRET", "the secret")


def gather(rank, size, store, transport="tcp"):
    with tw.init(rank, size, store, transport=transport, timeout=DEADLINE) as comm:
        return comm.all_gather(rank), comm.transport((rank + 1) % size)


@pytest.mark.parametrize(("transport", "way"), [("tcp", "tcp"), ("auto", "shm")])
def test_ranks_meet_in_our_store(transport, way):
    url = f"tcp://127.0.0.1:{free_port()}"
    ranks = [in_thread(gather, rank, 4, url, transport) for rank in range(4)]
    assert finish(ranks) == [([0, 1, 2, 3], way)] * 4


def test_no_secret_is_put_in_a_store():
    store = MemoryStore()
    first = in_thread(gather, 0, 2, store)
    entry = wait_until(lambda: store.get("tensorwire/default/leader"))
    assert PeerAddress.from_entry(entry).secret == "" and b"the secret" not in entry
    finish([first, in_thread(gather, 1, 2, store)])


@pytest.mark.parametrize(("setting", "required"), [("on", True), ("off", False)])
def test_a_launchers_secret_is_not_waived_in_a_torch_store(monkeypatch, setting, required):
    monkeypatch.setenv("TENSORWIRE_ENCRYPT", setting)
    monkeypatch.setenv("TENSORWIRE_LAUNCH", launchers_note(b"the secret", 2, "1"))
    assert secret_for(TorchStore(MemoryStore()), 3).is_required == required


def test_without_a_secret_it_raises(monkeypatch):
    monkeypatch.delenv("TENSORWIRE_SECRET")
    for attempt in lambda: gather(0, 2, MemoryStore()), lambda: TCPStore("127.0.0.1", 1):
        with pytest.raises(tw.Error, match="TENSORWIRE_ENCRYPT is on, but there is no secret"):
            attempt()


def test_without_openssl_it_raises():
    def join():
        tls.LIBRARIES = [b"libssl.so.absent"]
        gather(0, 2, MemoryStore())

    env = {"TENSORWIRE_ENCRYPT": "on", "TENSORWIRE_SECRET": "the secret"}
    with (
        contextlib.closing(Child(join, env=env)) as child,
        pytest.raises(tw.Error, match=r"needs OpenSSL.*libssl\.so\.absent"),
    ):
        child.result()


@pytest.mark.parametrize(("ours", "theirs"), [("on", "off"), ("off", "on")])
@pytest.mark.parametrize(
    ("store", "transport", "who"),
    [
        ("tcp", "auto", "a rank at 127.0.0.1"),
        ("file", "tcp", "a rank at 127.0.0.1"),
        ("file", "auto", "rank 2"),
    ],
)
def test_ranks_that_disagree_all_fail_with_the_cause(
    monkeypatch, tmp_path, ours, theirs, store, transport, who
):
    url = f"tcp://127.0.0.1:{free_port()}" if store == "tcp" else f"file://{tmp_path}"
    monkeypatch.setenv("TENSORWIRE_ENCRYPT", ours)
    monkeypatch.setattr(leader, "TELLING_S", DEADLINE)  # It stays for all, however late they are.
    agreeing = [in_thread(gather, rank, 3, url, transport) for rank in range(2)]
    env = {"TENSORWIRE_ENCRYPT": theirs, "TENSORWIRE_SECRET": "the secret"}
    with (
        contextlib.closing(Child(gather, 2, 3, url, transport, env=env)) as child,
        pytest.raises(tw.Error, match="has TENSORWIRE_ENCRYPT") as caught,
    ):
        child.result()
    assert type(caught.value) is tw.Error
    for rank in agreeing:
        error = rank.exception(DEADLINE)
        assert type(error) is tw.Error
        assert f"{who} has TENSORWIRE_ENCRYPT {theirs}, and rank 0 has it {ours}" in str(error)


def test_a_store_outlives_a_disagreement_and_a_later_join_ignores_it(monkeypatch):
    with TCPStore("127.0.0.1", 0, serve=True) as server:
        with monkeypatch.context() as patch:
            patch.setenv("TENSORWIRE_ENCRYPT", "off")
            with pytest.raises(tw.Error, match="it has TENSORWIRE_ENCRYPT on"):
                TCPStore("127.0.0.1", server.port).get("key")
        with TCPStore("127.0.0.1", server.port) as client:
            client.set("key", bytes(1 << 20))
            assert client.get("key") == bytes(1 << 20)
            finish([in_thread(gather, 0, 2, server), in_thread(gather, 1, 2, client)])
