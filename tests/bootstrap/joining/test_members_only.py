"""Promise 10 at the ranks' own listeners."""

import contextlib
import json
import os
import random
import socket

import pytest
from support.children import DEADLINE, Child, wait_until
from support.meshes import finish, join_and_greet, listening, meet, start

import tensorwire as tw
from tensorwire._bootstrap import member, store_worker
from tensorwire._bootstrap.net import handshake
from tensorwire._bootstrap.peer_address import PeerAddress
from tensorwire.stores import FileStore, MemoryStore

LEADER_KEY = "tensorwire/default/leader"
NOBODY = 65534


def published_address(store):
    return wait_until(lambda: PeerAddress.from_entry(store.get(LEADER_KEY)))


def pester(address, stack):
    """Leave silent and babbling connections at each of a address's addresses."""
    junk = random.Random(0).randbytes(2000)
    places = [(socket.AF_UNIX, "\0" + address.unix_name), (socket.AF_INET, address.loopback[0])]
    for family, address in places:
        for data in (b"", b"t", junk, b"twcall" + junk[:32], b"twcall" + junk) * 4:
            sock = stack.enter_context(socket.socket(family))
            sock.connect(address)
            sock.sendall(data)


def test_junk_and_silence_do_not_hold_up_a_join(monkeypatch):
    monkeypatch.setattr(handshake, "PATIENCE_S", 3600)
    store, listen, pestered = MemoryStore(), member.Member.listen_on_host, []

    def listen_and_be_pestered(self, *args, **options):
        listen(self, *args, **options)
        pester(self.address, stack)
        pestered.append(self.config.rank)

    monkeypatch.setattr(member.Member, "listen_on_host", listen_and_be_pestered)
    with contextlib.ExitStack() as stack:
        leader = start(0, 3, store, transport="tcp")
        pester(published_address(store), stack)
        finish([leader, start(1, 3, store, transport="tcp"), start(2, 3, store)])
    assert pestered == [1]


@pytest.mark.parametrize("theirs", ["wrong-secret", ""])
def test_another_secret_is_turned_away_and_the_job_goes_on(tmp_path, monkeypatch, theirs):
    url = f"file://{tmp_path}"

    def outsider():
        member.REFUSAL_GRACE_S = 0.1
        join_and_greet(1, 2, url)

    monkeypatch.setenv("TENSORWIRE_SECRET", "right-secret")
    leader = start(0, 2, url)
    with (
        contextlib.closing(Child(outsider, env={"TENSORWIRE_SECRET": theirs})) as child,
        pytest.raises(tw.Error, match=r"refused us.*TENSORWIRE_SECRET") as caught,
    ):
        child.result()
    assert "-secret" not in str(caught.value)
    assert published_address(FileStore(tmp_path)).secret == ""
    assert not any(b"right-secret" in path.read_bytes() for path in tmp_path.iterdir())
    finish([leader, start(1, 2, url)])


def test_a_secret_in_the_store_does_not_replace_ours(tmp_path, monkeypatch):
    url = f"file://{tmp_path}"
    monkeypatch.setattr(member, "REFUSAL_GRACE_S", 0.1)
    monkeypatch.setenv("TENSORWIRE_SECRET", "ours")
    with contextlib.closing(Child(join_and_greet, 0, 2, url)):
        assert published_address(FileStore(tmp_path)).secret
        with pytest.raises(tw.Error, match="refused us"):
            join_and_greet(1, 2, url)


def test_without_a_secret_one_is_made_for_each_join_and_then_removed(monkeypatch):
    monkeypatch.setattr(member, "REFUSAL_GRACE_S", 0.1)
    store, secrets = MemoryStore(), set()
    for _ in range(2):
        leader = start(0, 2, store)
        address = published_address(store)
        secrets.add(address.secret)
        partial_view = MemoryStore()
        partial_view.set(LEADER_KEY, json.dumps(address.to_message() | {"secret": ""}).encode())
        with pytest.raises(tw.Error, match="refused us"):
            join_and_greet(1, 2, partial_view)
        finish([leader, start(1, 2, store)])
        assert address.secret.encode() not in store.get(LEADER_KEY)
    assert [len(secret) for secret in secrets] == [64, 64]


def test_a_recorded_proof_does_not_work_twice():
    store = MemoryStore()
    leader = start(0, 2, store)
    address = published_address(store)
    authenticator = handshake.Authenticator(address.id, address.secret.encode())
    greeting, proof, answers = b"twcall" + bytes(32), None, []
    for _ in range(2):
        with (
            socket.create_connection(address.loopback[0], DEADLINE) as sock,
            sock.makefile("rb") as f,
        ):
            sock.sendall(greeting)
            reply = f.read(len(greeting))
            proof = proof or authenticator._proof(b"twcall", greeting + reply, sock)
            sock.sendall(proof)
            answers.append(any(f.read(32)))
    assert answers == [True, False]
    finish([leader, start(1, 2, store)])


@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_a_job_on_one_host_listens_on_loopback_only(monkeypatch, transport):
    monkeypatch.setenv("TENSORWIRE_SECRET", "secret")
    before, hosts, listen = listening(), set(), socket.socket.listen

    def record(sock, *args):
        listen(sock, *args)
        if sock.family != socket.AF_UNIX:
            hosts.add(sock.getsockname()[0])

    monkeypatch.setattr(socket.socket, "listen", record)
    store = MemoryStore()
    store.set(LEADER_KEY, json.dumps(PeerAddress().to_message()).encode())
    members = [start(rank, 4, store, transport=transport) for rank in (1, 2, 3)]
    wait_until(lambda: store.get("tensorwire/default/knock"))  # They took it for a remote rank's.
    finish([*members, start(0, 4, store, transport=transport)])
    meet(4, store, transport=transport)
    assert hosts == {"127.0.0.1"}
    assert listening() == before


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to act as another user")
@pytest.mark.parametrize("secret", ["", "ours"])
def test_another_user_cannot_join_under_a_launcher(monkeypatch, secret):
    job = {"TENSORWIRE_JOB": os.urandom(8).hex()}

    def other_user():
        store_worker.REFUSAL_GRACE_S = 0.1
        os.setuid(NOBODY)
        join_and_greet(1, 2, None)

    for name, value in (job | {"TENSORWIRE_SECRET": secret}).items():
        monkeypatch.setenv(name, value)
    leader = start(0, 2, None)
    with (
        contextlib.closing(Child(other_user, env=job)) as child,
        pytest.raises(tw.Error, match="refused us"),
    ):
        child.result()
    finish([leader, start(1, 2, None)])
