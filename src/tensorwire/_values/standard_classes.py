"""How a dataclass, a named tuple and an enum are flattened, when their owner does not say."""

import dataclasses
import enum
import functools
import inspect
import operator
from collections.abc import Callable, Collection
from typing import Any

Converters = tuple[Callable[[Any], Any], Callable[[Any], Any]]

_OTHER_ATTRIBUTES = "__dict__"  # The key for a dataclass's attributes that are no fields.


class DefinitionsDifferError(ValueError):
    """The sender's class has other fields or members."""


def converters(cls: type) -> Converters:
    if issubclass(cls, enum.Flag):
        return _flatten_flags, functools.partial(_unflatten_flags, cls)
    if issubclass(cls, enum.Enum):
        return operator.attrgetter("_name_"), functools.partial(_member, cls)
    if dataclasses.is_dataclass(cls):
        form: _Dataclass | _NamedTuple = _Dataclass(cls)
    elif issubclass(cls, tuple) and hasattr(cls, "_fields"):
        form = _NamedTuple(cls)
    else:
        raise TypeError(
            f"{cls.__qualname__} is no dataclass, named tuple or enum: pass flatten and unflatten "
            "too, or put @tw.register above @dataclass"
        )
    return form.flatten, form.unflatten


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
    def __init__(self, cls: Any) -> None:
        self._cls, self._names = cls, cls._fields

    def flatten(self, record: tuple[Any, ...]) -> dict[str, Any]:
        return dict(zip(self._names, record))  # noqa: B905 (the keyword doubles the cost)

    def unflatten(self, fields: Any) -> object:
        # Not its own __new__, which may take other arguments or convert them again.
        if type(fields) is dict and tuple(fields) == self._names:
            return tuple.__new__(self._cls, fields.values())
        _check_fields(fields, self._names)
        return tuple.__new__(self._cls, [fields[name] for name in self._names])


class _Dataclass:
    """As `copy` does, it sets the attributes and skips `__init__`, which may convert them again."""

    def __init__(self, cls: Any) -> None:
        self._cls = cls
        self._fields = dataclasses.fields(cls)
        self._names = tuple(field.name for field in self._fields)
        # One that is also a dict, say, has contents that only its constructor can set.
        self._is_constructed = cls.__new__ is not object.__new__
        defaults = (inspect.getattr_static(cls, name, None) for name in self._names)
        self._has_dict = cls.__dictoffset__ != 0
        self._is_just_its_dict = (
            self._has_dict
            and not self._is_constructed
            and not any(map(inspect.isdatadescriptor, defaults))
        )

    def flatten(self, record: Any) -> dict[str, Any]:
        if self._is_just_its_dict and tuple(attributes := record.__dict__) == self._names:
            return attributes  # type: ignore[no-any-return]
        fields = {name: getattr(record, name) for name in self._names}
        if self._has_dict and (others := self._other_attributes(record)):
            fields[_OTHER_ATTRIBUTES] = others
        return fields

    def _other_attributes(self, record: object) -> dict[str, Any]:
        return {
            name: value
            for name, value in vars(record).items()
            if name not in self._names
            and not name.endswith("__")
            and not isinstance(getattr(self._cls, name, None), functools.cached_property)
        }

    def unflatten(self, fields: Any) -> object:
        others = None
        if type(fields) is not dict or tuple(fields) != self._names:
            _check_fields(fields, self._names)
            others = fields.get(_OTHER_ATTRIBUTES)
            fields = {name: fields[name] for name in self._names}
        if self._is_constructed:
            record = self._cls(**{one.name: fields[one.name] for one in self._fields if one.init})
        else:
            record = object.__new__(self._cls)
        if self._is_just_its_dict:
            record.__dict__.update(fields)
        else:
            assign = object.__setattr__
            for name, value in fields.items():
                assign(record, name, value)
        if others:
            record.__dict__.update(others)
        return record
