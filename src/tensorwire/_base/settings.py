"""Settings from the environment. Each is declared and documented here, and read when it is used."""

import math
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Setting(Generic[T]):
    """One environment variable. Unset or blank, it has its default."""

    variable: str
    default: T
    parse: Callable[[str], T]
    meaning: str

    def read(self) -> T:
        text = os.environ.get(self.variable, "").strip()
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


def one_of(*choices: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text.lower() not in choices:
            raise ValueError(f"expected one of {', '.join(choices)}")
        return text.lower()

    return parse


TRANSPORT = Setting(
    "TENSORWIRE_TRANSPORT",
    "auto",
    one_of("auto", "tcp"),
    'What `transport="auto"` means: `tcp` forces TCP without an edit to the program.',
)
CROSS_MEMORY = Setting(
    "TENSORWIRE_CROSS_MEMORY",
    True,
    switch,
    "Whether large messages may be copied straight between processes (cross-memory attach).",
)
BUDGET = Setting(
    "TENSORWIRE_BUDGET",
    256 << 20,
    byte_count,
    "The most that a blocked rank takes in ahead of its receives.",
)
RECYCLE_LIMIT = Setting(
    "TENSORWIRE_RECYCLE_LIMIT",
    1 << 30,
    byte_count,
    "The most freed receive memory that a process keeps for reuse.",
)
PINNED_LIMIT = Setting(
    "TENSORWIRE_PINNED_LIMIT",
    32 << 20,
    byte_count,
    "The pinned memory that a process stages a GPU's arrays through, in 16 equal pieces.",
)
HOST_TIMEOUT = Setting(
    "TENSORWIRE_HOST_TIMEOUT",
    30.0,
    seconds,
    "Seconds that a host may stay silent before its ranks count as lost.",
)
SECRET = Setting(
    "TENSORWIRE_SECRET",
    b"",
    os.fsencode,
    "The text that ranks prove to each other. `tensorwire run` makes one if it is not set.",
)
STORE = Setting(
    "TENSORWIRE_STORE",
    "",
    str,
    "The URL of the store that `tw.init` uses when it is given none.",
)
INTERFACE = Setting(
    "TENSORWIRE_INTERFACE",
    "",
    str,
    "The interfaces that other hosts reach a rank on: names, addresses or subnets, with commas.",
)
PORTS = Setting(
    "TENSORWIRE_PORTS",
    range(0),
    port_range,
    "The TCP ports that ranks may listen on while they join, such as `50000-50099`.",
)
JOB = Setting(
    "TENSORWIRE_JOB",
    "",
    str,
    "Set by `tensorwire run` and `tw.spawn`: the id under which their ranks meet on this host.",
)
STATUS = Setting(
    "TENSORWIRE_STATUS",
    True,
    switch,
    "Whether a rank answers `tensorwire status`, which takes one sleeping thread and one socket.",
)
TRACE_SINK = Setting(
    "TENSORWIRE_TRACE_SINK",
    "",
    str,
    "Set by `tensorwire run --trace`: where its ranks record their operations.",
)
TORCH_LENIENT = Setting(
    "TENSORWIRE_TORCH_LENIENT",
    False,
    switch,
    "Whether the torch backend accepts a shorter or retyped message, as gloo does.",
)
