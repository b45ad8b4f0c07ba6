"""`tw.register`: the classes whose objects travel as a name and a value."""

import contextlib
import enum
import sys
from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar, copy_context
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar, overload

import numpy as np

from tensorwire._base import errors
from tensorwire._base.interrupts import is_from_signal_handler
from tensorwire._values import standard_classes

_T = TypeVar("_T")

# The native module never asks about these, so registering one would have no effect.
_VALUES_ALREADY = (
    *(type(None), bool, int, float, complex, str, bytes, bytearray, memoryview),
    *(list, tuple, dict, set, frozenset, np.ndarray),
)
_TENSORS = {("torch", "Tensor"), ("torch.nn.parameter", "Parameter")}


@dataclass(frozen=True, slots=True)
class Unregistered:
    """An object whose class is not registered here. Sent on, it is that object again.

    `name` is what its sender registered the class as, and `value` is what it was flattened to.
    """

    name: str
    value: Any

    def __post_init__(self) -> None:
        if not isinstance(self.name, str):
            raise TypeError(f"a name must be a str, not {type(self.name).__name__}")

    def __hash__(self) -> int:
        return hash((self.name, _hashable(self.value)))


Unregistered.__module__ = "tensorwire"


def _hashable(value: object) -> object:
    """A key's object may have been flattened to a dict or a list."""
    if isinstance(value, dict):
        return frozenset((key, _hashable(item)) for key, item in value.items())
    if isinstance(value, list | tuple):
        return tuple(map(_hashable, value))
    if isinstance(value, set | bytearray):
        return len(value)
    return value if isinstance(value, Hashable) else id(value)  # Comparing arrays would raise.


class UnbuiltError(errors.MismatchError):
    """A registered class has refused what was sent under its name."""

    value: Any = None


class Registration(NamedTuple):
    """The native module reads the first three by position."""

    cls: type
    name: str
    plain_fields: tuple[str, ...] | None
    flatten: Callable[[Any], object]
    unflatten: Callable[[Any], object]
    given: tuple[Any, Any]  # The two as they were passed.
    module: str | None  # Whose top level registered it.


by_name: dict[str, Registration] = {}
by_class: dict[int, Registration] = {}  # By identity, since not every class can be hashed.
leaves_unbuilt = ContextVar("tensorwire.as_unregistered", default=False)


@overload
def register(cls: type[_T], *, name: str | None = None) -> type[_T]: ...
@overload
def register(
    cls: type[_T],
    flatten: Callable[[_T], object],
    unflatten: Callable[[Any], _T],
    *,
    name: str | None = None,
) -> type[_T]: ...
@overload
def register(*, name: str | None = None) -> Callable[[type[_T]], type[_T]]: ...
def register(
    cls: Any = None, flatten: Any = None, unflatten: Any = None, *, name: str | None = None
) -> Any:
    """Let objects of exactly this class travel, and arrive as themselves. Returns the class.

    A dataclass, named tuple or enum needs nothing more, so this can be its decorator. For any other
    class, `flatten(obj)` returns a value, and `unflatten(value)` the object. Only `name` travels,
    by default the class's qualified name, and the receiver looks it up among its own classes.
    """
    caller = sys._getframe(1)
    module = caller.f_globals.get("__name__") if caller.f_code.co_name == "<module>" else None
    if cls is None and flatten is None and unflatten is None:
        return lambda decorated: enter(decorated, (None, None), name, module)
    return enter(cls, (flatten, unflatten), name, module)


def enter(cls: type, given: tuple[Any, Any], name: str | None, module: str | None) -> type:
    _check_class(cls)
    if given == (None, None):
        converters = standard_classes.converters(cls)
    elif all(map(callable, given)):
        converters = standard_classes.Converters(None, *given)
    else:
        raise TypeError(f"{cls.__qualname__} needs both flatten and unflatten, as functions")
    if name is None:
        name = cls.__qualname__
    if not isinstance(name, str):
        raise TypeError(f"a name must be a str, not {type(name).__name__}")
    if not name:
        raise ValueError("a name must not be empty")
    registration = Registration(cls, name, *converters, given, module)
    if (holder := by_name.setdefault(name, registration).cls) is not cls:
        raise ValueError(
            f"the name {name!r} is taken by another class, {holder.__module__}."
            f"{holder.__qualname__}: pass a different name= to tw.register"
        )
    by_name[name] = by_class[id(cls)] = registration
    return cls


def _check_class(cls: object) -> None:
    if not isinstance(cls, type):
        raise TypeError(f"tw.register takes a class, not an object of type {type(cls).__name__}")
    is_tensor = (cls.__module__, cls.__qualname__) in _TENSORS
    if is_tensor or any(cls is kind for kind in (*_VALUES_ALREADY, Unregistered)):
        raise ValueError(f"{cls.__qualname__} is a value already, and cannot be registered")


def registrations() -> list[Registration]:
    """Entering these in order gives the same registry."""
    return sorted([*by_name.values()], key=lambda one: by_class.get(id(one.cls)) is one)


@contextlib.contextmanager
def as_unregistered() -> Iterator[None]:
    """Within the block, this thread or task receives every object as a `tw.Unregistered`.

    That gets at a message whose class refuses it, and lets a relay skip `unflatten`.
    """
    token = leaves_unbuilt.set(True)
    try:
        yield
    finally:
        leaves_unbuilt.reset(token)


def without_building(call: Callable[..., _T], /, *arguments: Any, **keywords: Any) -> _T:
    """Call it as inside `as_unregistered()`, which even an interrupt cannot leave in force."""
    context = copy_context()
    context.run(leaves_unbuilt.set, True)
    return context.run(call, *arguments, **keywords)


def has_parts(value: object) -> bool:
    """Whether it is an object that a walk over a tree enters. An enum's member is a leaf."""
    kind = type(value)
    return kind is Unregistered or (id(kind) in by_class and not isinstance(value, enum.Enum))


def flatten(value: Any) -> tuple[str, Any] | None:
    """Its name and what it travels as, or None if its class is not registered."""
    registration = by_class.get(id(type(value)))
    if registration is None:
        return (value.name, value.value) if type(value) is Unregistered else None
    try:
        return registration.name, registration.flatten(value)
    except Exception as error:
        error.add_note(f"while flattening an object of the type {registration.name!r}")
        raise


def unflatten(name: str, value: object, must_build: bool = True) -> object:
    registration = by_name.get(name)
    if registration is None or leaves_unbuilt.get():
        return Unregistered(name, value)
    try:
        return registration.unflatten(value)
    except MemoryError:
        raise
    except Exception as error:
        if is_from_signal_handler(error):
            raise
        if not must_build:
            return Unregistered(name, value)
        is_explained = isinstance(error, standard_classes.DefinitionsDifferError)
        cause = error if is_explained else f"its unflatten raised {error!r}"
        raise UnbuiltError(f"an object of the type {name!r} cannot be built: {cause}") from error
