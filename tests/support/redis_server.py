"""A real Redis server on loopback, which asks for a password."""

import shutil
import socket
import subprocess

import pytest
from support.children import free_port, wait_until

PASSWORD = "p@ss/w:rd"


@pytest.fixture(scope="module")
def redis_port(tmp_path_factory):
    pytest.importorskip("redis")
    if not shutil.which("redis-server"):
        pytest.skip("needs redis-server")
    port = free_port()
    command = ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
    with subprocess.Popen(
        [*command, "--requirepass", PASSWORD],
        cwd=tmp_path_factory.mktemp("redis"),
        stdout=subprocess.DEVNULL,
    ) as server:
        try:
            wait_until(lambda: accepts(port))
            yield port
        finally:
            server.kill()


def accepts(port):
    with socket.socket() as sock:
        return sock.connect_ex(("127.0.0.1", port)) == 0
