"""Walking the dicts, lists and tuples of a value."""

import itertools
from collections.abc import Callable
from typing import Any, TypeAlias

Path: TypeAlias = tuple[Any, ...]
"""The keys and indices that lead to a leaf."""

_DEEPEST = 256


def map_leaves(function: Callable[[Path, Any], Any], value: Any, path: Path = ()) -> Any:
    """A tree of the same form, made of plain containers, with `function(path, leaf)` as leaves."""
    if not isinstance(value, dict | list | tuple):
        return function(path, value)
    if len(path) >= _DEEPEST:
        raise ValueError(f"the tree contains itself, or is nested more than {_DEEPEST} deep")
    if isinstance(value, dict):
        return {key: map_leaves(function, item, (*path, key)) for key, item in value.items()}
    items = [map_leaves(function, item, (*path, index)) for index, item in enumerate(value)]
    return items if isinstance(value, list) else tuple(items)


def leaves(value: Any) -> list[tuple[Path, Any]]:
    """The leaves, in an order that a journey to another rank does not change."""
    found: list[tuple[Path, Any]] = []
    map_leaves(lambda path, leaf: found.append((path, leaf)), value)
    return found


def replace_leaves(value: Any, replacements: dict[int, Any]) -> Any:
    """A tree with some leaves replaced. They are numbered in the order of `leaves`."""
    numbers = itertools.count()
    return map_leaves(lambda _, leaf: replacements.get(next(numbers), leaf), value)


def path_text(path: Path) -> str:
    """As in Python, such as `['layers'][0]`."""
    return "".join(f"[{step!r}]" for step in path)
