"""The snippets of docs/guides/servers.md and docs/guides/security.md."""

import shutil
import stat

import pytest
from support.children import free_port
from support.terminal import IMPORTS


def test_servers_example(snippets, terminal):
    """A free port takes the place of 7000."""
    port = free_port()
    server, client = (code.replace(":7000", f":{port}") for code in snippets)
    terminal.save(f"{IMPORTS}model = np.negative\n{server}", "server.py")
    terminal.save(f"{IMPORTS}batch = np.arange(3)\n{client}print(answer)", "client.py")
    terminal.start("python server.py")
    assert terminal.run("python client.py; python client.py") == "[ 0 -1 -2]\n" * 2


CALLERS = """\
def call(**settings):
    os.environ.update(settings)
    try:
        with tw.connect(server.address, timeout=60) as client:
            print(client.transport(0))
    except tw.Error as error:
        print(repr(str(error)))

with tw.listen("127.0.0.1:0") as server:
    call()
    call(TENSORWIRE_ENCRYPT="off")
    call(TENSORWIRE_ENCRYPT="on", TENSORWIRE_SECRET="another")
"""


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_security_settings(snippets, terminal):
    make, export = snippets
    terminal.run(make)
    file = terminal.folder / "job.secret"
    assert (stat.S_IMODE(file.stat().st_mode), len(file.read_text().strip())) == (0o600, 64)
    terminal.save(IMPORTS + CALLERS, "callers.py")
    output = terminal.run(f"{export}python callers.py", env={"TENSORWIRE_TRANSPORT": "tcp"})
    holder, in_plain_text, stranger = output.splitlines()
    assert holder == "tcp"
    assert "TENSORWIRE_ENCRYPT" in in_plain_text
    assert "secret" in stranger.lower()
