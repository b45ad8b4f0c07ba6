"""Settings: their forms, and their page in the manual."""

import re
from pathlib import Path

import pytest

from tensorwire._base import settings

PAGE = (Path(__file__).parents[3] / "docs/reference/settings.md").read_text()


def test_the_manual_lists_every_setting_with_its_default():
    declared = {setting.variable: setting for setting in settings.declared()}
    assert set(re.findall(r"TENSORWIRE_\w+", PAGE)) == set(declared)
    rows = re.findall(r"^\| `(TENSORWIRE_\w+)` \| `(.+?)` \|", PAGE, re.M)
    assert rows and all(declared[name].parse(text) == declared[name].default for name, text in rows)


@pytest.mark.parametrize(
    ("setting", "text", "value"),
    [
        (settings.BUDGET, " 1.5 gb\t", 3 << 29),
        (settings.BUDGET, "64K", 1 << 16),
        (settings.BUDGET, "  ", 256 << 20),
        (settings.CROSS_MEMORY, " No ", False),
        (settings.HOST_TIMEOUT, "2.5 S", 2.5),
        (settings.PORTS, "7 - 9", range(7, 10)),
        (settings.TRANSPORT, "TCP ", "tcp"),
    ],
)
def test_case_and_spaces_do_not_matter(monkeypatch, setting, text, value):
    monkeypatch.setenv(setting.variable, text)
    assert setting.read() == value


@pytest.mark.parametrize("text", ["-1", "nan", "inf", "1e3", "²", "9" * 400, "1 2"])
def test_a_malformed_value_names_its_variable(monkeypatch, text):
    for setting in settings.declared():
        if not isinstance(setting.default, str | bytes):
            monkeypatch.setenv(setting.variable, text)
            with pytest.raises(ValueError, match=setting.variable):
                setting.read()
