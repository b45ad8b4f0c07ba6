"""What is compared with what, at which sizes, and the target for each."""

from benchmarks.suite.cases import (
    backend,
    collectives,
    elastic,
    features,
    feeding,
    hosts,
    messages,
    publishing,
    resources,
    rivals,
    servers,
    special,
    values,
)
from benchmarks.suite.cases.case import Case

DEFAULT_SETS = {
    "messages": messages.CASES,
    "features": features.CASES,
    "values": values.CASES,
    "collectives": collectives.CASES,
    "backend": backend.CASES,
    "resources": resources.CASES,
    "feeding": feeding.CASES,
    "publishing": publishing.CASES,
}
SETS = DEFAULT_SETS | {
    "hosts": hosts.CASES,
    "rivals": rivals.CASES,
    "servers": servers.CASES,
    "elastic": elastic.CASES,
    "special": special.CASES,
}
BY_DEFAULT: dict[str, Case] = {k: v for cases in DEFAULT_SETS.values() for k, v in cases.items()}
CASES: dict[str, Case] = {k: v for cases in SETS.values() for k, v in cases.items()}
SET_OF = {name: title for title, cases in SETS.items() for name in cases}
