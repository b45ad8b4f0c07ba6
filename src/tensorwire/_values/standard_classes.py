"""How a dataclass, a named tuple and an enum are flattened, when their owner does not say."""

import dataclasses
import enum
import functools
import inspect
import operator
from collections import OrderedDict
from collections.abc import Callable, Collection
from types import MemberDescriptorType
from typing import Any, NamedTuple

# The keys for what an object holds besides its fields.
_OTHER_ATTRIBUTES, _ITEMS = "__dict__", "__items__"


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
        return Converters(None, _name_of_member, functools.partial(_member, cls))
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


def _name_of_member(member: enum.Enum) -> str:
    if member._name_ not in type(member)._member_map_:  # Its class's `_missing_` has made it.
        raise TypeError(f"{member!r} is no member of its enum: pass flatten and unflatten too")
    return member._name_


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


def _check_fields(sent: object, ours: Collection[str], optional: Collection[str]) -> None:
    if not isinstance(sent, dict):
        raise DefinitionsDifferError(f"the sender's is flattened to a {type(sent).__name__}")
    extra = [repr(name) for name in sent if name not in ours and name not in optional]
    missing = [repr(name) for name in ours if name not in sent]
    sides = (("the sender's", extra), ("this one", missing))
    if texts := [f"only {side} has {', '.join(names)}" for side, names in sides if names]:
        raise DefinitionsDifferError(f"the fields differ: {', and '.join(texts)}")


class _OtherAttributes:
    """Those of an object that are no fields."""

    def __init__(self, cls: type, fields: Collection[str]) -> None:
        self._cls, self._fields = cls, fields
        self.slots = {
            name: slot
            for base in reversed(cls.__mro__)
            if "__slots__" in vars(base)
            for name, slot in vars(base).items()
            if isinstance(slot, MemberDescriptorType) and self._travels(name)
        }

    def _travels(self, name: str) -> bool:
        return (
            name not in self._fields
            and not (name.startswith("__") and name.endswith("__"))
            and not isinstance(getattr(self._cls, name, None), functools.cached_property)
        )

    def flatten(self, record: Any) -> dict[str, Any]:
        attributes = getattr(record, "__dict__", {})
        others = {name: value for name, value in attributes.items() if self._travels(name)}
        others |= {name: getattr(record, name) for name in self.slots if hasattr(record, name)}
        return {_OTHER_ATTRIBUTES: others} if others else {}

    def restore(self, record: Any, sent: dict[str, Any]) -> None:
        for name, value in sent.get(_OTHER_ATTRIBUTES, {}).items():
            if name in self.slots:
                self.slots[name].__set__(record, value)
            else:
                vars(record)[name] = value


class _NamedTuple:
    def __init__(self, cls: Any) -> None:
        self._cls, self.names = cls, tuple(cls._fields)
        self._others = _OtherAttributes(cls, self.names)
        self.is_plain = not cls.__dictoffset__

    def flatten(self, record: tuple[Any, ...]) -> dict[str, Any]:
        return dict(zip(self.names, record, strict=True)) | self._others.flatten(record)

    def unflatten(self, fields: Any) -> object:
        _check_fields(fields, self.names, [_OTHER_ATTRIBUTES])
        # Not its own __new__, which may take other arguments or convert them again.
        record = tuple.__new__(self._cls, [fields[name] for name in self.names])
        self._others.restore(record, fields)
        return record


class _Dataclass:
    """As `copy` does, it sets the attributes and skips `__init__`, which may convert them again."""

    def __init__(self, cls: Any) -> None:
        self._cls = cls
        self.names = tuple(field.name for field in dataclasses.fields(cls))
        self._others = _OtherAttributes(cls, self.names)
        self._base = _built_in_base(cls)
        in_class = (inspect.getattr_static(cls, name, None) for name in self.names)
        has_setters = any(
            inspect.isdatadescriptor(one) and not inspect.ismemberdescriptor(one)
            for one in in_class
        )
        self.is_plain = self._base is object and not has_setters and not self._others.slots

    def flatten(self, record: Any) -> dict[str, Any]:
        fields = {name: getattr(record, name) for name in self.names}
        items = _items_of(record, fields)
        return fields | self._others.flatten(record) | ({_ITEMS: items} if items else {})

    def unflatten(self, fields: Any) -> object:
        optional = [_OTHER_ATTRIBUTES] if self._base is object else [_OTHER_ATTRIBUTES, _ITEMS]
        _check_fields(fields, self.names, optional)
        record = self._base.__new__(self._cls)
        for name in self.names:
            object.__setattr__(record, name, fields[name])
        self._others.restore(record, fields)
        if _ITEMS in fields:
            _put_items(record, fields)
        return record


def _built_in_base(cls: type) -> Any:
    """The class whose `__new__` makes its objects, once those written in Python have run."""
    makers = (vars(one).get("__new__") for one in cls.__mro__)
    base: Any = next(filter(inspect.isbuiltin, makers)).__self__
    if base not in (object, dict, OrderedDict, list) and not issubclass(base, BaseException):
        raise TypeError(
            f"{cls.__qualname__} is also a {base.__name__}, which has contents besides its fields: "
            "pass flatten and unflatten too"
        )
    return base


def _items_of(record: object, fields: dict[str, Any]) -> Any:
    """Of a dataclass that is also a dict, a list or an exception."""
    if isinstance(record, dict):
        # An item that is the field of its name, as in a `ModelOutput`, must not travel twice.
        return {
            key: () if key in fields and item is fields[key] else (item,)
            for key, item in record.items()
        }
    if isinstance(record, BaseException):
        return record.args
    return [*record] if isinstance(record, list) else None


def _put_items(record: Any, sent: dict[str, Any]) -> None:
    if isinstance(record, dict):
        base: Any = OrderedDict if isinstance(record, OrderedDict) else dict
        for key, item in sent[_ITEMS].items():
            base.__setitem__(record, key, item[0] if item else sent[key])
    elif isinstance(record, BaseException):
        object.__setattr__(record, "args", sent[_ITEMS])
    else:
        list.extend(record, sent[_ITEMS])
