"""One connection: who gets through the handshake, and what each side is told."""

import contextlib
import shutil
import socket
import ssl
import subprocess
import time

import pytest
from support.children import DEADLINE
from support.meshes import in_thread

from tensorwire import _core
from tensorwire._bootstrap import linking
from tensorwire._bootstrap.net import sockets, tls
from tensorwire._bootstrap.net.connection import Connection, GarbledError
from tensorwire._bootstrap.net.handshake import Authenticator, DisagreementError, RefusedError
from tensorwire._bootstrap.net.loop import READ, Flag, Loop, ready

LONG = "x" * (12 << 20)  # More than the sockets take at once.


@pytest.fixture
def side(monkeypatch):
    def make(encrypt, *secrets, label="test"):
        monkeypatch.setenv("TENSORWIRE_ENCRYPT", encrypt)
        return Authenticator(label, *secrets)

    return make


def run(loop, coroutine):
    return loop.run(coroutine, time.monotonic() + DEADLINE)


@contextlib.contextmanager
def meeting(caller, acceptor):
    """The loop, and each side's connection or error."""
    loop, outcomes, changed = Loop(), {}, Flag()

    async def note(name, work):
        try:
            outcomes[name] = await work
        except OSError as error:
            outcomes[name] = error
        changed.notify()

    async def answer():
        await ready(listener, READ)
        connection = Connection(loop, stack.enter_context(sockets.accept(listener)))
        try:
            await acceptor.answer(connection)
        except OSError:
            connection.hang_up()
            raise
        return connection

    async def meet():
        sock = stack.enter_context(await sockets.connect(listener.getsockname()))
        loop.spawn(note("caller", caller.call(loop, sock)))
        loop.spawn(note("acceptor", answer()))
        while len(outcomes) < 2:
            await changed.wait()

    with contextlib.ExitStack() as stack:
        listener = stack.enter_context(sockets.listen(("127.0.0.1", 0)))
        run(loop, meet())
        yield loop, outcomes["caller"], outcomes["acceptor"]


@pytest.mark.parametrize("secret", [b"first", b"second", b""])
def test_any_accepted_secret_gives_a_connection(side, secret):
    acceptor = side("on", b"first", b"second", b"")
    with meeting(side("on", secret), acceptor) as (loop, called, answered):
        assert answered.secret == secret
        for one, other in (called, answered), (answered, called):
            for text in "", LONG, "last":
                one.post(text=text)
            assert run(loop, texts(other, 3)) == ["", LONG, "last"]


async def texts(connection, count):
    return [(await connection.receive())["text"] for _ in range(count)]


@pytest.mark.parametrize(("calls", "answers"), [("on", "on"), ("on", "off"), ("off", "on")])
def test_another_secret_is_refused_and_is_no_disagreement(side, calls, answers):
    with meeting(side(calls, b"one"), side(answers, b"other")) as (_, called, answered):
        assert type(called) is type(answered) is RefusedError
        assert "TENSORWIRE_SECRET" in str(called)


@pytest.mark.parametrize(("calls", "answers"), [("on", "off"), ("off", "on")])
def test_both_sides_learn_of_a_disagreement(side, calls, answers):
    with meeting(side(calls, b"same"), side(answers, b"same")) as (_, called, answered):
        assert type(called) is type(answered) is DisagreementError
        assert f"it has TENSORWIRE_ENCRYPT {answers}" in str(called)
        assert f"it has TENSORWIRE_ENCRYPT {calls}" in str(answered)


def test_another_listener_is_told_from_another_secret(side):
    with meeting(side("on", b"same"), side("on", b"same", label="other")) as (_, called, answered):
        assert type(called) is type(answered) is GarbledError


@pytest.mark.parametrize("impostor", ["caller", "acceptor"])
def test_knowing_the_identity_of_a_key_is_not_enough(side, impostor):
    sides = {"caller": side("on", b"same"), "acceptor": side("on", b"same")}
    sides[impostor]._key._key = bytes(32)
    with meeting(*sides.values()) as (_, called, answered):
        assert isinstance(called, ConnectionError) and "encrypted" in str(answered)


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl, to make a certificate")
def test_a_certificate_is_no_substitute_for_the_key(side, tmp_path):
    request = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=localhost -keyout key -out cert"
    subprocess.run(request.split(), cwd=tmp_path, check=True, capture_output=True, timeout=DEADLINE)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "cert", tmp_path / "key")

    def serve():
        with listener.accept()[0] as sock, contextlib.suppress(OSError):
            context.wrap_socket(sock, server_side=True).close()

    async def call():
        await side("on", b"secret").call(loop, await sockets.connect(listener.getsockname()))

    with socket.create_server(("127.0.0.1", 0)) as listener:
        serving, loop = in_thread(serve), Loop()
        with pytest.raises(ConnectionError, match="certificate verify failed"):
            run(loop, call())
        serving.result(DEADLINE)


def test_it_is_tls_1_3_with_a_key_exchange():
    key = tls.Key(bytes(16), b"secret")
    caller, acceptor = key.new_session(calls=True), key.new_session(calls=False)
    caller.shake_hands(b"")
    acceptor.shake_hands(caller.take_output())
    hello = acceptor.take_output()
    rest = hello[44 + hello[43] : 5 + int.from_bytes(hello[3:5])]  # From the cipher on.
    cipher, rest, extensions = rest[:2], rest[5:], {}
    while rest:
        end = 4 + int.from_bytes(rest[2:4])
        extensions[int.from_bytes(rest[:2])], rest = rest[4:end], rest[end:]
    pre_shared_key, supported_versions, key_share = 41, 43, 51
    assert extensions.keys() == {pre_shared_key, supported_versions, key_share}
    assert (extensions[supported_versions], cipher) == (b"\x03\x04", b"\x13\x01")


@pytest.mark.parametrize("encrypt", ["on", "off"])
def test_what_was_posted_before_a_link_takes_over_still_arrives(side, encrypt):
    with meeting(side(encrypt, b"same"), side(encrypt, b"same")) as (loop, called, answered):
        answered.post(text=LONG)
        answered.post(text="last")
        engine = _core.Engine(0, 2, 0, 0)
        linking.attach_tcp(engine, 1, answered, DEADLINE)
        engine.start(True)
        assert run(loop, texts(called, 2)) == [LONG, "last"]
