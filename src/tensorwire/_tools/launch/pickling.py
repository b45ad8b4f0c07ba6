"""Pickling for `tw.spawn`: a user's own function goes to their own children, and results return.

Pickles travel in inherited anonymous files. Nothing that a peer sent is ever unpickled.
"""

import importlib.machinery
import io
import marshal
import os
import pickle
import sys
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle  # type: ignore[import-untyped]

from tensorwire._base import locks
from tensorwire._tools.launch import lazy_annotations
from tensorwire._values import registry

_SLOW_IMPORTS = {"torch": "torch", "pytest": "pytest", "_pytest": "pytest"}
"""Libraries that take long to import and are known to be safe to fork after."""

_registry_lock = locks.new_rlock()  # cloudpickle's list of by-value modules is global.


class Registrations:
    """Last in a pickle, it has `tw.register` repeated for what the rest uses.

    A class that goes by value is made without its decorators, and without its module's code.
    """


def _register_all(entries: list[tuple[Any, ...]]) -> None:
    for entry in entries:
        registry.enter(*entry)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Sends by value what a new process could not import, such as a test module's functions."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.modules: set[str] = set()
        self.registered: list[ModuleType] = []
        self.names: set[str] = set()
        self.classes: set[int] = set()

    def reducer_override(self, item: Any) -> Any:
        if isinstance(item, CodeType):  # cloudpickle would drop the file name from tracebacks.
            return marshal.loads, (marshal.dumps(item),)
        if isinstance(item, Registrations):
            return _register_all, (self._registrations_used(),)
        if isinstance(item, type):
            self.classes.add(id(item))
        if isinstance(item, FunctionType):
            self.names |= _names_in(item.__code__)
        if isinstance(item, FunctionType | type | ModuleType):
            self._meet(item.__name__ if isinstance(item, ModuleType) else item.__module__)
        return lazy_annotations.reduce(item, super().reducer_override)

    def _registrations_used(self) -> list[tuple[Any, ...]]:
        return [
            (one.cls, one.given, one.name, one.module)
            for one in registry.registrations()
            if id(one.cls) in self.classes or one.module in (*self.modules, "__main__")
        ]

    def _meet(self, name: object) -> None:
        if not isinstance(name, str) or name in self.modules:
            return
        self.modules.add(name)
        module = sys.modules.get(name)
        by_value = cloudpickle.list_registry_pickle_by_value()
        if module and module.__name__ not in by_value and not _importable(name, module):
            cloudpickle.register_pickle_by_value(module)
            self.registered.append(module)


def _names_in(code: CodeType) -> set[str]:
    inner = (_names_in(item) for item in code.co_consts if isinstance(item, CodeType))
    return set(code.co_names).union(*inner)


def _importable(name: str, module: ModuleType) -> bool:
    source = getattr(module, "__file__", None)
    if name == "__main__" or not isinstance(source, str) or not source.endswith(".py"):
        return True  # cloudpickle knows what to do with these.
    top = name.partition(".")[0]
    for finder in sys.meta_path:
        if spec := hasattr(finder, "find_spec") and finder.find_spec(top, None):
            roots = spec.submodule_search_locations or ()
            if finder is importlib.machinery.FrozenImporter or spec.origin == source:
                return True
            inside = any(source.startswith(os.path.join(root, "")) for root in roots)
            return inside or (top != name and bool(spec.origin))
    return False


def pack(value: object) -> tuple[bytes, set[str]]:
    """The pickle, and the slow imports that using it is likely to need."""
    file = io.BytesIO()
    pickler = _Pickler(file)
    with _registry_lock:
        try:
            pickler.dump(value)
        finally:
            for module in pickler.registered:
                cloudpickle.unregister_pickle_by_value(module)
    tops = {name.partition(".")[0] for name in pickler.names | pickler.modules}
    return file.getvalue(), {_SLOW_IMPORTS[top] for top in tops & _SLOW_IMPORTS.keys()}


def put(descriptor: int, value: object) -> None:
    """Write plain data, which any process can load."""
    with open(descriptor, "wb", closefd=False) as file:
        pickle.dump(value, file)


def take(descriptor: int) -> Any:
    """What was put there, or `None` if its writer died first."""
    with open(descriptor, "rb", closefd=False) as file:
        file.seek(0)
        try:
            return pickle.load(file)
        except (EOFError, pickle.UnpicklingError):
            return None
