"""Settings from the environment, as `tw.init` reads them."""

import sys
import warnings

import pytest
from support.children import DEADLINE
from support.exchange import join_and_exchange
from support.meshes import finish, in_thread

import tensorwire as tw
from tensorwire._base import settings


@pytest.mark.parametrize(
    ("setting", "text", "value"),
    [
        (settings.TRANSPORT, " TCP\n", "tcp"),
        (settings.TRANSPORT, "  ", "auto"),
        (settings.CROSS_MEMORY, " Off ", False),
        (settings.CROSS_MEMORY, "YES", True),
        (settings.PTRACER, " Parent", "parent"),
        (settings.PTRACER, "0", "off"),
        (settings.PTRACER, "4321 ", 4321),
        (settings.BUDGET, "4096", 4096),
        (settings.BUDGET, " 64 kiB ", 64 << 10),
        (settings.RECYCLE_LIMIT, "1.5G", 3 << 29),
        (settings.HOST_TIMEOUT, " 2.5 S", 2.5),
        (settings.PORTS, " 5000 - 5009 ", range(5000, 5010)),
        (settings.PORTS, "65535", range(65535, 65536)),
    ],
)
def test_letter_case_and_spaces_are_tolerated(monkeypatch, setting, text, value):
    monkeypatch.setenv(setting.variable, text)
    assert setting.read() == value


def test_settings_take_effect_in_a_job(monkeypatch, tmp_path):
    monkeypatch.setenv("TENSORWIRE_TRANSPORT", " Tcp ")
    monkeypatch.setenv("TENSORWIRE_STORE", f" FILE://{tmp_path} ")
    monkeypatch.setenv("TENSORWIRE_INTERFACE", " LO ")
    ranks = [in_thread(join_and_exchange, rank=rank, size=2, timeout=DEADLINE) for rank in (0, 1)]
    assert finish(ranks) == [["self", "tcp"], ["tcp", "self"]]
    assert any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("TRANSPORT", "rdma"),
        ("CROSS_MEMORY", "maybe"),
        ("PTRACER", "any"),
        ("PTRACER", "1"),
        ("BUDGET", "-1"),
        ("BUDGET", "9" * 400),
        ("RECYCLE_LIMIT", "1 parsec"),
        ("HOST_TIMEOUT", "0"),
        ("HOST_TIMEOUT", "nan"),
        ("PORTS", "9-1"),
        ("PORTS", "1-70000"),
        ("PORTS", "many"),
        ("INTERFACE", "nosuch0"),
        ("STORE", "tcp://nowhere"),
    ],
)
@pytest.mark.parametrize("size", [1, 2])
def test_a_malformed_setting_is_named_without_waiting_for_a_peer(monkeypatch, name, text, size):
    monkeypatch.setenv("TENSORWIRE_JOB", "a job on this host")
    monkeypatch.setenv(f"TENSORWIRE_{name}", text)
    with pytest.raises(ValueError, match=f"TENSORWIRE_{name}"):
        tw.init(0, size, timeout=DEADLINE)


@pytest.mark.parametrize("password", ["hunter2/x", "hunter2?", "1#hunter2", "[hunter2"])
def test_a_password_that_breaks_its_url_is_explained_and_not_repeated(monkeypatch, password):
    monkeypatch.setenv("TENSORWIRE_STORE", f"redis://:{password}@localhost:1")
    with pytest.raises(ValueError, match="percent-encode the password") as caught:
        tw.init()
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    ("name", "meant"),
    [("ENCRYPTION", "ENCRYPT"), ("SECRETS", "SECRET"), ("encrypt", "ENCRYPT")],
)
def test_each_way_in_warns_once_of_a_misspelt_variable(monkeypatch, tmp_path, name, meant):
    monkeypatch.setenv(f"TENSORWIRE_{name}", "hunter2")
    with warnings.catch_warnings(record=True, action="always", category=RuntimeWarning) as caught:
        tw.init(0, 1).close()
        tw.join(f"file://{tmp_path}").close()
        with tw.listen("127.0.0.1:0") as server:
            tw.connect(server.address, timeout=DEADLINE).close()
    text = f"TENSORWIRE_{name} is not a setting, and is ignored: did you mean TENSORWIRE_{meant}?"
    seen = [(one.category, one.filename, str(one.message)) for one in caught]
    assert seen == [(RuntimeWarning, __file__, text)] * 4


@pytest.mark.parametrize(("name", "text"), [("HOME", "/opt"), ("", "1"), ("SECRETS", " ")])
def test_a_variable_that_is_blank_or_unlike_ours_gives_no_warning(monkeypatch, name, text):
    monkeypatch.setenv(f"TENSORWIRE_{name}", text)
    with warnings.catch_warnings(action="error", category=RuntimeWarning):
        tw.init(0, 1).close()


def test_difflib_is_imported_only_for_an_unknown_variable(monkeypatch):
    monkeypatch.setitem(sys.modules, "difflib", None)
    monkeypatch.setenv("TENSORWIRE_BUDGET", "1")
    tw.init(0, 1).close()
