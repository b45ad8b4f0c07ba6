"""What every test relies on. This imports nothing that a bare machine with a GPU may lack."""

import signal

import pytest
from support.children import launcher_variables

pytest_plugins = [
    "support.selection",
    "support.forkers",
    "support.command",
    "support.hosts",
    "support.interop",
    "support.manual",
    "support.process_groups",
    "support.redis_server",
    "support.terminal",
]


def pytest_configure():
    """Let the signals that tests send have their usual effect, however pytest was started.

    A shell's `&` and `nohup` ignore some. New programs inherit that, but they inherit no handler.
    """
    if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    for number in signal.SIGHUP, signal.SIGQUIT, signal.SIGTERM:
        if signal.getsignal(number) is signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


@pytest.fixture(autouse=True)
def no_launcher(monkeypatch):
    for name in launcher_variables():
        monkeypatch.delenv(name)
