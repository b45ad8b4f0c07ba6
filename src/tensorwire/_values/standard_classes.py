"""How a dataclass, a named tuple and an enum are flattened, when their owner does not say."""

import dataclasses
import enum
import functools
import inspect
import operator
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

_OTHER_ATTRIBUTES = "__dict__"  # The key for a dataclass's attributes that are no fields.


class Converters(NamedTuple):
    plain_fields: tuple[str, ...] | None  # If the native module can get and set them by itself.
    flatten: Callable[[Any], Any]
    unflatten: Callable[[Any], Any]


class DefinitionsDifferError(ValueError):
    """The sender's class has other fields or members."""


def converters(cls: type) -> Converters:
    if issubclass(cls, enum.Flag):
        return Converters(None, _flatten_flags, functools.partial(_unflatten_flags, cls))
    if issubclass(cls, enum.Enum):
        return Converters(None, operator.attrgetter("_name_"), functools.partial(_member, cls))
    if dataclasses.is_dataclass(cls):
        form: _Dataclass | _NamedTuple = _Dataclass(cls)
    elif issubclass(cls, tuple) and hasattr(cls, "_fields"):
        form = _NamedTuple(cls)
    else:
        raise TypeError(
            f"{cls.__qualname__} is no dataclass, named tuple or enum: pass flatten and unflatten "
            "too, or put @tw.register above @dataclass"
        )
    return Converters(form.names if form.is_plain else None, form.flatten, form.unflatten)


def _member(cls: type[enum.Enum], name: object) -> Any:
    if not isinstance(name, str) or name not in cls.__members__:
        raise DefinitionsDifferError(f"the sender's has the member {name!r}, which this one lacks")
    return cls.__members__[name]


def _flatten_flags(flags: enum.Flag) -> str:
    """Such as "READ|WRITE", with a number for the bits that have no name."""
    named = [member for member in type(flags) if member in flags]
    rest = flags.value & ~sum(member.value for member in named)
    return "|".join([*(str(member.name) for member in named), *([str(rest)] if rest else [])])


def _unflatten_flags(cls: type[enum.Flag], text: str) -> enum.Flag:
    parts = filter(None, text.split("|"))
    bits = (int(part) if part.lstrip("-").isdigit() else _member(cls, part).value for part in parts)
    return cls(functools.reduce(operator.or_, bits, 0))


def _check_fields(sent: object, ours: Collection[str]) -> None:
    if not isinstance(sent, dict):
        raise DefinitionsDifferError(f"the sender's is flattened to a {type(sent).__name__}")
    extra = [repr(name) for name in sent if name not in ours and name != _OTHER_ATTRIBUTES]
    missing = [repr(name) for name in ours if name not in sent]
    sides = (("the sender's", extra), ("this one", missing))
    if texts := [f"only {side} has {', '.join(names)}" for side, names in sides if names]:
        raise DefinitionsDifferError(f"the fields differ: {', and '.join(texts)}")


class _NamedTuple:
    is_plain = True

    def __init__(self, cls: Any) -> None:
        self._cls, self.names = cls, tuple(cls._fields)

    def flatten(self, record: tuple[Any, ...]) -> dict[str, Any]:
        return dict(zip(self.names, record, strict=True))

    def unflatten(self, fields: Any) -> object:
        _check_fields(fields, self.names)
        # Not its own __new__, which may take other arguments or convert them again.
        return tuple.__new__(self._cls, [fields[name] for name in self.names])


class _Dataclass:
    """As `copy` does, it sets the attributes and skips `__init__`, which may convert them again."""

    def __init__(self, cls: Any) -> None:
        self._cls = cls
        self._fields = dataclasses.fields(cls)
        self.names = tuple(field.name for field in self._fields)
        in_class = (inspect.getattr_static(cls, name, None) for name in self.names)
        has_setters = any(
            inspect.isdatadescriptor(one) and not inspect.ismemberdescriptor(one)
            for one in in_class
        )
        # One that is also a dict, say, has contents that only its constructor can set.
        self._is_ordinary = cls.__new__ is object.__new__
        self.is_plain = self._is_ordinary and not has_setters

    def flatten(self, record: Any) -> dict[str, Any]:
        fields = {name: getattr(record, name) for name in self.names}
        others = {
            name: value
            for name, value in getattr(record, "__dict__", {}).items()
            if name not in fields
            and not name.endswith("__")
            and not isinstance(getattr(self._cls, name, None), functools.cached_property)
        }
        return fields | {_OTHER_ATTRIBUTES: others} if others else fields

    def unflatten(self, fields: Any) -> object:
        _check_fields(fields, self.names)
        if self._is_ordinary:
            record = object.__new__(self._cls)
        else:
            record = self._cls(**{one.name: fields[one.name] for one in self._fields if one.init})
        for name in self.names:
            object.__setattr__(record, name, fields[name])
        if _OTHER_ATTRIBUTES in fields:
            vars(record).update(fields[_OTHER_ATTRIBUTES])
        return record
