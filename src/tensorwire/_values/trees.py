"""Walking the mappings, lists, tuples and registered objects of a value."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from tensorwire._values import registry
from tensorwire._values.registry import Unregistered

Path: TypeAlias = tuple[Any, ...]
"""The keys and indices that lead to a leaf. A registered object adds none of its own."""

_Visit: TypeAlias = Callable[[Path, Any], Any]
_DEEPEST = 256


def is_tree(value: object) -> bool:
    """Whether it is no leaf."""
    return isinstance(value, (dict, list, tuple, Mapping)) or registry.has_parts(value)


def check_depth(depth: int) -> None:
    """Before a walk enters a container that has `depth` others around it."""
    if depth >= _DEEPEST:
        raise ValueError(f"the tree contains itself, or is nested more than {_DEEPEST} deep")


def _walk(visit: _Visit, value: Any, path: Path, depth: int, builds: bool) -> Any:
    if not is_tree(value):
        return visit(path, value)
    check_depth(depth)
    depth += 1
    if opened := registry.flatten(value):
        if not registry.has_parts(value):  # An enum whose members are tuples.
            return visit(path, value)
        inner = _walk(visit, opened[1], path, depth, builds)
        is_built = builds and type(value) is not Unregistered
        return registry.unflatten(opened[0], inner) if is_built else Unregistered(opened[0], inner)
    if isinstance(value, Mapping):
        return {key: _walk(visit, item, (*path, key), depth, builds) for key, item in value.items()}
    items = [_walk(visit, item, (*path, at), depth, builds) for at, item in enumerate(value)]
    return items if isinstance(value, list) else tuple(items)


def map_leaves(function: _Visit, value: Any, path: Path = ()) -> Any:
    """A tree of the same form, with `function(path, leaf)` as leaves.

    Its containers are plain ones, and its registered objects are made by their `unflatten`.
    """
    return _walk(function, value, path, len(path), builds=True)


def leaves(value: Any) -> list[tuple[Path, Any]]:
    """The leaves, in an order that a journey to another rank does not change."""
    found: list[tuple[Path, Any]] = []
    _walk(lambda path, leaf: found.append((path, leaf)), value, (), 0, builds=False)
    return found


def replace_leaves(value: Any, replacements: dict[int, Any]) -> Any:
    """A tree with some leaves replaced. They are numbered in the order of `leaves`."""
    numbers = itertools.count()
    return map_leaves(lambda _, leaf: replacements.get(next(numbers), leaf), value)


def path_text(path: Path) -> str:
    """As in Python, such as `['layers'][0]`."""
    return "".join(f"[{step!r}]" for step in path)
