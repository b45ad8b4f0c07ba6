"""Parting a value's registered types from its contents, and putting the two together again.

A receive runs `unflatten` on whatever it gets. So a pattern that has work left to do on the leaves
sends them in plain containers, and builds the objects afterwards.
"""

import itertools
from collections.abc import Mapping
from typing import Any, TypeAlias

from tensorwire._values import registry
from tensorwire._values.registry import Unregistered
from tensorwire._values.trees import check_depth

Types: TypeAlias = dict[int, list[str]]
"""The names of the objects around a node, outermost first. Parents are numbered before children."""


def split_types(value: Any) -> tuple[Any, Types]:
    """The value with each object replaced by what it flattens to, and where those objects were.

    The containers are new and plain, and the leaves are shared. Keys and sets stay as they are.
    """
    types: Types = {}
    return _split(value, types, itertools.count(), 0), types


def _split(value: Any, types: Types, numbers: "itertools.count[int]", depth: int) -> Any:
    number = next(numbers)
    while opened := registry.flatten(value):
        check_depth(depth)
        types.setdefault(number, []).append(opened[0])
        value, depth = opened[1], depth + 1
    if not isinstance(value, (dict, list, tuple, Mapping)):
        return value
    check_depth(depth)
    if isinstance(value, Mapping):
        return {key: _split(item, types, numbers, depth + 1) for key, item in value.items()}
    items = [_split(item, types, numbers, depth + 1) for item in value]
    return items if isinstance(value, list) else tuple(items)


def join_types(tree: Any, types: Types, *, builds: bool = True) -> Any:
    """The inverse of `split_types`, whose tree may have had leaves replaced by other leaves.

    Objects are made as by a receive, and so is any `Unregistered` in a key or a set. Unless it
    `builds` them, they are all `Unregistered`.
    """
    return _join(tree, types, itertools.count(), builds)


def _join(node: Any, types: Types, numbers: "itertools.count[int]", builds: bool) -> Any:
    names, kind = types.get(next(numbers), ()), type(node)
    if kind is dict:
        keys = map(_built, node) if builds else node
        items = [_join(item, types, numbers, builds) for item in node.values()]
        node = dict(zip(keys, items, strict=True))
    elif kind is list or kind is tuple:
        node = kind([_join(item, types, numbers, builds) for item in node])
    elif builds:
        node = _built(node)
    for name in reversed(names):
        node = registry.unflatten(name, node) if builds else Unregistered(name, node)
    return node


def _built(value: Any) -> Any:
    """For a key or a set. An object in it that is built already stays the same object."""
    kind = type(value)
    if kind is Unregistered:
        return registry.unflatten(value.name, _built(value.value))
    if kind is dict:
        return {_built(key): _built(item) for key, item in value.items()}
    if kind is tuple or kind is list or kind is set or kind is frozenset:
        return kind([_built(item) for item in value])
    return value
