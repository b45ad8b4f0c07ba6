"""Registered objects. Servers and files keep them as `tw.Unregistered`, so they need no classes."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

import tensorwire as tw
from tensorwire.lowlevel import Take, is_array, join_types, leaves, map_leaves, split_types


def unbuilt(value: Any) -> Any:
    """With its objects as `tw.Unregistered`, but for those in keys and sets. Nothing is copied."""
    return join_types(*split_types(value), builds=False)


def built(value: Any) -> Any:
    """A value that was received inside `tw.as_unregistered()`, as it would have been outside."""
    return join_types(*split_types(value)) if unbuilt_name(value) is not None else value


def unbuilt_name(value: Any) -> str | None:
    """The name of some `tw.Unregistered` in it, if there is one."""
    if isinstance(value, tw.Unregistered):
        return value.name
    if isinstance(value, dict | list | tuple | set | frozenset):
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            if (name := unbuilt_name(item)) is not None:
                return name
    return None


def has_plain(out: Any) -> bool:
    """Whether a buffer has leaves that a receive cannot fill."""
    if type(out).__name__ in ("ndarray", "Tensor", "Parameter"):  # A state dict has hundreds.
        return False
    return not all(_is_filled(leaf) for _, leaf in leaves(out))


def around(out: Any, value: Any) -> Any:
    """`value`, with the arrays of the buffer that it has filled in the place of its own."""
    arrays = {path: leaf for path, leaf in leaves(out) if _is_filled(leaf)}
    return map_leaves(arrays.get, value)


def _is_filled(leaf: Any) -> bool:
    return isinstance(leaf, Take) or (is_array(leaf) and not isinstance(leaf, np.generic))


class BuiltValues(Mapping[str, Any]):
    """A server's values, whose objects are built when they are read."""

    def __init__(self, values: dict[str, Any]) -> None:
        self._values = values

    def __getitem__(self, key: str) -> Any:
        return built(self._values[key])

    def __contains__(self, key: object) -> bool:
        return key in self._values

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return repr(self._values)

    # A `MappingProxyType` passes these on.

    def __reversed__(self) -> Iterator[str]:
        return reversed(self._values)

    def copy(self) -> dict[str, Any]:
        return dict(self)

    def __or__(self, other: dict[str, Any]) -> dict[str, Any]:
        return dict(self) | other

    def __ror__(self, other: dict[str, Any]) -> dict[str, Any]:
        return other | dict(self)
