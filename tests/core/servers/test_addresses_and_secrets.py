"""Where a server listens, and whom it lets in."""

import os
import socket

import pytest
from support.children import DEADLINE, Child, hear, tell
from support.hosts import SECRET, Network
from support.ranks import LARGE, in_thread, is_pattern, pattern, ranks
from support.stars import ANYWHERE, connect, listen

import tensorwire as tw


@pytest.mark.parametrize(
    "form", ["tcp://127.0.0.1:{}", "127.0.0.1:{}", ' "TCP://localhost:{}/"\n', "tcp://0.0.0.0:{}"]
)
def test_an_address_works_as_people_type_it(form):
    with tw.listen("localhost:0") as server:
        assert server.address.startswith("tcp://localhost:")
        with tw.connect(form.format(server.address.rpartition(":")[2]), timeout=DEADLINE) as client:
            assert client.transport(0) == "shm"


@pytest.mark.parametrize(
    ("address", "cause"),
    [
        ("tcp://127.0.0.1", "port is missing"),
        ("ipc:///tmp/x", "ipc:// is not known"),
        ("tcp://127.0.0.1:70000", "up to 65535"),
        ("tcp://$HOST:1", "not expanded"),
        ("", "host is missing"),
    ],
)
def test_a_malformed_address_is_refused_at_once(address, cause):
    for call in (tw.listen, tw.connect):
        with pytest.raises(ValueError, match=cause):
            call(address)


def test_other_bad_arguments_name_their_cause():
    for call, kind, cause in [
        (lambda: tw.connect(ANYWHERE), ValueError, "port must be from 1"),
        (lambda: tw.connect(("127.0.0.1", 1)), TypeError, "address must be a str"),
        (lambda: tw.connect("127.0.0.1:1", timeout=-1), ValueError, "timeout"),
        (lambda: listen(secret=" "), ValueError, "secret is empty"),
        (lambda: listen(secret=1), TypeError, "secret must be"),
        (lambda: listen(max_clients=0), ValueError, "max_clients"),
        (lambda: tw.listen("tcp://0.0.0.0:0"), ValueError, "without a secret.*loopback only"),
        (lambda: tw.listen("tcp://*:0"), ValueError, "without a secret.*loopback only"),
    ]:
        with pytest.raises(kind, match=cause):
            call()
    with listen() as server, pytest.raises(tw.Error, match="already in use"):
        tw.listen(server.address)


def test_another_program_at_the_address_is_named():
    def answer(listener):
        with listener.accept()[0] as caller:
            caller.sendall(b"HTTP/1.1 400 Bad Request\r\n" * 5)
            while caller.recv(999):
                pass

    with socket.create_server(("127.0.0.1", 0)) as listener:
        in_thread(answer, listener)
        with pytest.raises(tw.Error, match=r"cannot connect.*another program"):
            tw.connect(f"127.0.0.1:{listener.getsockname()[1]}", timeout=DEADLINE)


@ranks(1, joins=False, paths=["tcp"])
def test_an_end_that_asks_for_encryption_never_goes_without(side):
    with listen(secret="key") as plain:
        os.environ["TENSORWIRE_ENCRYPT"] = "on"
        for call in (listen, lambda: connect(plain)):
            with pytest.raises(tw.Error, match="no secret to make the keys from"):
                call()
        with pytest.raises(tw.Error, match="it has TENSORWIRE_ENCRYPT off"):
            connect(plain, secret="key")
        with listen(secret="key") as encrypted:
            connect(encrypted, secret="key").close()
            del os.environ["TENSORWIRE_ENCRYPT"]
            with pytest.raises(tw.Error, match="it has TENSORWIRE_ENCRYPT on"):
                connect(encrypted, secret="key")
            assert (plain.size, encrypted.size) == (1, 2)


@ranks(1, joins=False, paths=["shm", "tcp"])
def test_only_the_same_secret_gets_in(side):
    with listen(secret="right") as closed, listen() as open_to_this_user:
        for server, secret in [(closed, "wrong"), (closed, None), (open_to_this_user, "right")]:
            with pytest.raises(tw.Error, match="another secret") as caught:
                connect(server, secret=secret)
            assert not isinstance(caught.value, tw.TimeoutError)
        os.environ["TENSORWIRE_SECRET"] = "right\n"
        with connect(closed), connect(closed, secret=b"right"):
            assert closed.peers == {1, 2}


def _serve_and_call(comm, address):
    with tw.connect(address, timeout=DEADLINE) as client, listen() as server:
        client.send(server.address, 0)
        return server.recv()


def test_a_launchers_secret_does_not_part_this_users_processes():
    with listen() as server:
        job = in_thread(tw.spawn, _serve_and_call, 1, args=(server.address,))
        with tw.connect(server.recv(), timeout=DEADLINE) as client:
            client.send("hello", 0)
        assert job.result(DEADLINE) == ["hello"]


def _call_as_another_user(address):
    with pytest.raises(tw.Error):  # So that all is imported.
        tw.connect(address, secret="wrong")
    os.setuid(65534)
    tw.connect(address, timeout=DEADLINE)


@pytest.mark.skipif(os.geteuid() != 0, reason="becoming another user needs root")
@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_without_a_secret_another_user_is_refused(transport):
    with listen() as server:
        child = Child(
            _call_as_another_user, server.address, env={"TENSORWIRE_TRANSPORT": transport}
        )
        try:
            with pytest.raises(tw.Error, match="another user"):
                child.result()
        finally:
            child.close()
        assert server.size == 1


def _transport_as_another_user(address):
    tw.connect(address, timeout=DEADLINE).close()  # So that all is imported.
    os.setuid(65534)
    with tw.connect(address, timeout=DEADLINE) as client:
        return client.transport(0)


@pytest.mark.skipif(os.geteuid() != 0, reason="becoming another user needs root")
@pytest.mark.parametrize(("encrypt", "transport"), [("off", "shm"), ("on", "tcp")])
def test_with_encryption_another_users_socket_is_not_trusted(monkeypatch, encrypt, transport):
    env = {"TENSORWIRE_SECRET": SECRET, "TENSORWIRE_ENCRYPT": encrypt}
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    with listen() as server:
        child = Child(_transport_as_another_user, server.address, env=env)
        try:
            assert child.result() == transport
        finally:
            child.close()


def test_an_openssl_without_tls_1_3_is_named_at_once(tmp_path):
    sections = "openssl_conf = a\n[a]\nssl_conf = b\n[b]\nsystem_default = c\n[c]\n"
    (tmp_path / "conf").write_text(sections + "Protocol = ALL, -TLSv1.3\n")
    env = {
        "TENSORWIRE_SECRET": SECRET,
        "TENSORWIRE_ENCRYPT": "on",
        "OPENSSL_CONF": tmp_path / "conf",
    }
    child = Child(tw.listen, ANYWHERE, env=env)
    try:
        with pytest.raises(tw.Error, match=r"needs TLS 1\.3"):
            child.result()
    finally:
        child.close()


def _call_the_only_free_port():
    with open("/proc/sys/net/ipv4/ip_local_port_range", "w") as ports:
        ports.write("50000 50000")
    tw.connect("127.0.0.1:50000", timeout=0.1)


def test_a_client_that_waits_is_not_fooled_by_reaching_itself():
    with Network(1) as network, pytest.raises(tw.TimeoutError):
        network.hosts[0].start(_call_the_only_free_port).result()


def _serve_everywhere():
    with tw.listen("tcp://0.0.0.0:0", timeout=DEADLINE) as server:
        tell(server.address)
        for _ in range(2):
            value, status = server.recv_from()
            server.send(value, status.source)
        tell((server.hosts, server.transport(1), server.transport(2)))
        with pytest.raises(tw.PeerLostError, match="has not answered"):
            server.recv(2)
        return server.peers


def _ask(address):
    client = tw.connect(address, timeout=DEADLINE)
    assert is_pattern(client.sendrecv(pattern(LARGE), 0, 0), LARGE)
    tell(client.group([0, client.rank]).hosts)
    hear()


def test_clients_come_from_this_host_and_another_which_may_vanish():
    env = {"TENSORWIRE_SECRET": SECRET, "TENSORWIRE_HOST_TIMEOUT": 2}
    with Network(2) as network:
        here, there = network.hosts
        server = here.start(_serve_everywhere, env=env)
        address = server.hear()
        assert address.startswith(f"tcp://{here.address}:")
        assert here.start(_ask, address, env=env).hear() == (0, 0)
        with pytest.raises(tw.Error, match="another secret"):
            there.start(_ask, address).result()
        assert there.start(_ask, address, env=env).hear() == (0, 1)
        assert server.hear() == ((0, 0, 1), "shm", "tcp")
        network.partition(here, there)
        assert server.result() == {1}
