"""Addresses as people type them give the clean one's result, or say at once what is wrong."""

import socket

import pytest
from support.children import free_port
from support.meshes import finish, join_and_greet, start

import tensorwire as tw
from tensorwire._bootstrap import launchers
from tensorwire._bootstrap.net import sockets
from tensorwire.stores import TCPStore
from tensorwire.stores._urls import open_url


@pytest.fixture(autouse=True)
def no_name_is_looked_up(monkeypatch):
    resolve = socket.getaddrinfo

    def only_loopback(host, *args, **options):
        assert sockets.is_loopback(host), f"{host!r} would have been looked up"
        return resolve(host, *args, **options)

    monkeypatch.setattr(socket, "getaddrinfo", only_loopback)


@pytest.mark.parametrize(
    "form",
    [
        "file://{path}?rank={rank}&world_size=2",
        "file://{path}/?world_size=2&rank={rank}&\r\n",
        "'file://{path}?RANK={rank}&World_Size=2'",
        'file://"{path}"?rank="{rank}"&world_size= 2',
        "tcp://127.0.0.1:{port}?rank={rank}&world_size=2",
        ' "tcp://localhost:{port}/?rank={rank}&world_size=2&use_libuv=0" ',
        "env://?rank={rank}&world_size=2",
    ],
)
def test_a_url_gives_rank_and_size_as_in_torch(form, tmp_path, monkeypatch):
    port = free_port()
    monkeypatch.setenv("MASTER_ADDR", f"localhost:{port}")
    monkeypatch.setenv("RANK", "5")  # The URL overrules a launcher.
    monkeypatch.setenv("WORLD_SIZE", "6")
    urls = [form.format(path=tmp_path / "store", port=port, rank=rank) for rank in (0, 1)]
    meshes = finish([start(None, None, url, timeout=10) for url in urls])
    assert [(mesh["rank"], mesh["size"]) for mesh in meshes] == [(0, 2), (1, 2)]
    assert [path.name for path in tmp_path.iterdir()] == ["store"] * ("file" in form)


def test_a_url_in_the_setting_meets_the_clean_one(tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORWIRE_STORE", f'"file://{tmp_path}?rank=1&world_size=2"\r')
    finish([start(0, 2, f"file://{tmp_path}", timeout=10), start(None, None, None, timeout=10)])


@pytest.mark.parametrize("name", ["what?", "a?b=c", "x?rank=0/store"])
def test_any_other_question_mark_is_part_of_the_path(tmp_path, name):
    open_url(f"file://{tmp_path}/{name}", may_serve=False).set("key", b"")
    assert (tmp_path / name).is_dir()


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("file:///x?rank=1&world_size=2", "says rank=1, but the call says 0"),
        ("file:///x?rank=0&world_size=3", "says world_size=3, but the call says 2"),
        ("file:///x?rank=0&worldsize=2", "only rank and world_size"),
        ("file:///x?rank=0&amp;world_size=2", "only rank and world_size"),
        ("file:///x?rank={rank}", "rank must be one whole number"),
        ("file:///x?rank=0&rank=1", "rank must be one whole number"),
        ("tcp://node[01-04]:29500", "single host"),
        ("tcp://a,b:29500", "single host"),
        ("tcp://$MASTER_ADDR:29500", "not expanded"),
        ("tcp://head:$MASTER_PORT", "must be a number"),
        ("tcp://head:29500:29500", "must be a number"),
        ("env://head:29500", "takes no host"),
    ],
)
def test_a_url_that_is_unclear_is_refused(url, cause):
    with pytest.raises(ValueError, match=cause):
        join_and_greet(0, 2, url, timeout=5)


@pytest.mark.parametrize(
    "url", ["""tcp://"head":'29500'""", "tcp://head\r:29500\r", "tcp://tcp://head:29500//"]
)
def test_a_url_put_together_from_untidy_variables(url):
    store = open_url(url, may_serve=False)
    assert (store.host, store.port) == ("head", 29500)


@pytest.mark.parametrize(
    ("address", "port", "host"),
    [
        ('"head"', "'29500'", "head"),
        ("\u201chead\u201d", "29500", "head"),
        (" head\r", "29500\r", "head"),
        ("head:29500", "29500", "head"),
        ("head:29500", "", "head"),
        ("tcp://head", "29500", "head"),
        ("'TCP://head.cluster.:29500/'", "", "head.cluster."),
        ("http://my_head-0/", "29500", "my_head-0"),
        ("node[07]", "29500", "node07"),
        ("fd00::1", "29500", "fd00::1"),
        ("[fd00::1]", "29500", "fd00::1"),
        ("tcp://[fd00::1]:29500", "", "fd00::1"),
    ],
)
def test_master_addr_is_tidied(monkeypatch, address, port, host):
    monkeypatch.setenv("TENSORWIRE_SECRET", "a secret")
    monkeypatch.setenv("MASTER_ADDR", address)
    monkeypatch.setenv("MASTER_PORT", port)
    monkeypatch.setattr(sockets, "resolve", lambda host: [host])
    store = launchers.find_store("default", may_serve=False)
    assert (store.host, store.port) == (host, 29501)


@pytest.mark.parametrize("agent", ["False", "True"])
@pytest.mark.parametrize(
    ("address", "cause"),
    [
        ("node[01-04]", "single host"),
        ("node[01,03]", "single host"),
        ("node1\nnode2", "single host"),
        ("10.0.0.1 172.17.0.1", "single host"),
        ("head:1234", "not that of MASTER_PORT=29500"),
        ("head:", "must be a number"),
        ("$(hostname)", "not expanded"),
        ("<node0>", "not expanded"),
        ("me@head", "nothing but a host"),
        ("10.0.0.1/24", "nothing but a host"),
        ("10.0.0.256", "not a host name"),
        ("29500", "not a host name"),
    ],
)
def test_a_master_addr_that_is_unclear_is_refused(monkeypatch, address, cause, agent):
    monkeypatch.setenv("TORCHELASTIC_USE_AGENT_STORE", agent)
    monkeypatch.setenv("MASTER_ADDR", address)
    monkeypatch.setenv("MASTER_PORT", "29500")
    with pytest.raises(ValueError, match=f"(?s)MASTER_ADDR=.*{cause}"):
        tw.init(1, 2, timeout=5)


def test_a_job_that_does_not_need_master_addr_may_have_any(monkeypatch):
    variables = {"MASTER_ADDR": "node[01-04]", "MASTER_PORT": free_port()}
    for name, value in (variables | {"WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2}).items():
        monkeypatch.setenv(name, str(value))
    finish([start(rank, None, None, timeout=10) for rank in (0, 1)])


def test_a_store_class_checks_its_host_too():
    assert TCPStore("[::1]", 1).host == "::1"
    with pytest.raises(ValueError, match="nothing but a host"):
        TCPStore("head:29500", 29500)
