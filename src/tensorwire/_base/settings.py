"""Settings from the environment, each read when it is used. See docs/reference/settings.md."""

import math
import os
import re
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, Literal, TypeVar

from tensorwire._base import typed

T = TypeVar("T")

PREFIX = "TENSORWIRE_"


@dataclass(frozen=True)
class Setting(Generic[T]):
    """One environment variable. Unset or blank, it has its default."""

    variable: str
    default: T
    parse: Callable[[str], T]
    tidy: Callable[[str], str] = typed.unquoted

    def read(self) -> T:
        text = self.tidy(os.environ.get(self.variable, ""))
        if not text:
            return self.default
        try:
            return self.parse(text)
        except ValueError as error:
            raise ValueError(f"{self.variable}={text!r} is not valid: {error}") from None


def declared() -> list[Setting[object]]:
    return [value for value in globals().values() if isinstance(value, Setting)]


def check_all() -> None:
    for setting in declared():
        setting.read()


def undeclared() -> dict[str, str | None]:
    """The variables that are set and only look like ours, each with the one that it is close to."""
    known = {setting.variable for setting in declared()}
    unknown = sorted(name for name in os.environ if name.startswith(PREFIX) and name not in known)
    return {name: _closest(name, known) for name in unknown if os.environ.get(name, "").strip()}


def _closest(name: str, known: set[str]) -> str | None:
    import difflib

    # With the prefix, every name would be close to every other.
    endings = [variable.removeprefix(PREFIX) for variable in known]
    found = difflib.get_close_matches(name.removeprefix(PREFIX).upper(), endings, n=1)
    return PREFIX + found[0] if found else None


def _warn_of_misspellings() -> None:
    for name, meant in undeclared().items():
        if meant is not None:
            text = f"{name} is not a setting, and is ignored: did you mean {meant}?"
            warnings.warn(text, RuntimeWarning, stacklevel=_level_of_user())


def _level_of_user() -> int:
    """The `stacklevel` at which our caller finds the first frame outside this package."""
    level, frame = 1, sys._getframe(1)
    while frame.f_back and str(frame.f_globals.get("__name__")).startswith("tensorwire."):
        level, frame = level + 1, frame.f_back
    return level


def switch(text: str) -> bool:
    if text.lower() in ("1", "on", "true", "yes"):
        return True
    if text.lower() in ("0", "off", "false", "no"):
        return False
    raise ValueError("expected on or off")


def byte_count(text: str) -> int:
    """Read a size such as `4096`, `64 KiB` or `1.5g`. Every unit is a power of 1,024."""
    found = re.fullmatch(r"(\d+(?:\.\d+)?)\s*(?:([kmgt])i?)?b?", text.strip().lower(), re.ASCII)
    if found is None:
        raise ValueError("expected a size such as 4096, 64KiB or 1GiB")
    count = float(found[1]) * 1024 ** " kmgt".index(found[2] or " ")
    if count >= 2**60:
        raise ValueError("expected a size below 2**60 bytes")
    return int(count)


def size_text(count: int) -> str:
    """Such as `512 B` or `1.5 MiB`."""
    power = min(max(count.bit_length() - 1, 0) // 10, 4)
    number = f"{count / 1024**power:.1f}".removesuffix(".0")
    return f"{number} {['B', 'KiB', 'MiB', 'GiB', 'TiB'][power]}"


def seconds(text: str) -> float:
    found = re.fullmatch(r"(\d+(?:\.\d*)?|\.\d+)\s*s?", text.lower(), re.ASCII)
    if found is None or not 0 < float(found[1]) < math.inf:
        raise ValueError("expected a positive number of seconds")
    return float(found[1])


def port_range(text: str) -> range:
    found = re.fullmatch(r"(\d{1,5})(?:\s*[-:]\s*(\d{1,5}))?", text, re.ASCII)
    if found is None or not 0 < int(found[1]) <= int(found[2] or found[1]) < 65536:
        raise ValueError("expected ports from 1 to 65535, such as 50000-50099")
    return range(int(found[1]), int(found[2] or found[1]) + 1)


def ptracer(text: str) -> int | Literal["parent", "off"] | None:
    if text.lower() == "parent":
        return "parent"
    if text.lower() in ("0", "off", "false", "no"):
        return "off"
    # Whoever writes 1 may mean "on", and would admit every process.
    if not re.fullmatch("[0-9]{1,9}", text) or int(text) < 2:
        raise ValueError("expected parent, off, or a process id above 1")
    return int(text)


def one_of(*choices: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text.lower() not in choices:
            raise ValueError(f"expected one of {', '.join(choices)}")
        return text.lower()

    return parse


TRANSPORT = Setting("TENSORWIRE_TRANSPORT", "auto", one_of("auto", "tcp"))
CROSS_MEMORY = Setting("TENSORWIRE_CROSS_MEMORY", True, switch)
PTRACER = Setting("TENSORWIRE_PTRACER", None, ptracer)
BUDGET = Setting("TENSORWIRE_BUDGET", 256 << 20, byte_count)
RECYCLE_LIMIT = Setting("TENSORWIRE_RECYCLE_LIMIT", 1 << 30, byte_count)
PINNED_LIMIT = Setting("TENSORWIRE_PINNED_LIMIT", 32 << 20, byte_count)
HOST_TIMEOUT = Setting("TENSORWIRE_HOST_TIMEOUT", 30.0, seconds)
SECRET = Setting("TENSORWIRE_SECRET", b"", os.fsencode, str.strip)  # Quotes may be part of it.
ENCRYPT = Setting("TENSORWIRE_ENCRYPT", False, switch)
STORE = Setting("TENSORWIRE_STORE", "", str)
INTERFACE = Setting("TENSORWIRE_INTERFACE", "", str)
PORTS = Setting("TENSORWIRE_PORTS", range(0), port_range)
JOB = Setting("TENSORWIRE_JOB", "", str)
LAUNCH = Setting("TENSORWIRE_LAUNCH", "", str)
INCARNATION = Setting("TENSORWIRE_INCARNATION", "", str)
REPLACEMENT = Setting("TENSORWIRE_REPLACEMENT", False, switch)
STATUS = Setting("TENSORWIRE_STATUS", True, switch)
TRACE_SINK = Setting("TENSORWIRE_TRACE_SINK", "", str)
TORCH_LENIENT = Setting("TENSORWIRE_TORCH_LENIENT", False, switch)
"""Its `read()` gives the setting `TENSORWIRE_TORCH_LENIENT`."""


class RankSettings:
    """Those that a rank uses once it has joined. Read before, a malformed one fails at once."""

    def __init__(self) -> None:
        _warn_of_misspellings()
        self.budget = BUDGET.read()
        self.recycle_limit = RECYCLE_LIMIT.read()
        self.cross_memory = CROSS_MEMORY.read()
        self.ptracer = PTRACER.read()
        self.host_timeout = HOST_TIMEOUT.read()
        self.status = STATUS.read()
        self.trace_sink = TRACE_SINK.read()
