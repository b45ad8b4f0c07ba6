"""What two values on a server must have in common for one to be added to the other."""

from collections.abc import Iterator
from typing import Any

import numpy as np

import tensorwire as tw
from tensorwire.lowlevel import Path, is_array, leaves, path_text, to_numpy

NUMBERS = int, float, complex
_CONTAINERS = dict, list, tuple, tw.Unregistered
# NumPy takes microseconds to name a dtype.
_DTYPE_TEXTS = {np.dtype(code).str: str(np.dtype(code)) for code in "?bBhHiIlLefdFD"}


def layout_of(value: Any) -> dict[Path, str]:
    """In words, by path. The objects come first, since a wrong type explains what else differs."""
    layout = {path: leaf_text(leaf) for path, leaf in leaves(value)}
    if not isinstance(value, _CONTAINERS) or not (objects := [*_objects(value, ())]):
        return layout
    for path, one in reversed(objects):
        layout[path] = leaf_text(one) + (f" that is {layout[path]}" if path in layout else "")
    return {path: layout[path] for path, _ in objects} | layout


def check_same_layout(key: str, held: Any, given: Any) -> None:
    ours, theirs = layout_of(held), layout_of(given)
    if ours != theirs:
        path = next(path for path in ours | theirs if ours.get(path) != theirs.get(path))
        raise ValueError(
            f"{key!r}{path_text(path)}{type_around(path[:-1], held) if path else ''} is "
            f"{ours.get(path, 'absent')} on the server, "
            f"but {theirs.get(path, 'absent')} in the request"
        )


def type_around(path: Path, value: Any) -> str:
    """Words that name the innermost object at or around this place, if there is one."""
    names = [one.name for start, one in _objects(value, ()) if path[: len(start)] == start]
    return f", in the type {names[-1]!r}," if names else ""


def leaf_text(leaf: Any) -> str:
    if is_array(leaf):
        array = to_numpy(leaf)
        return array_text(array.dtype, array.shape)
    if isinstance(leaf, tw.Unregistered):
        return f"an object of the type {leaf.name!r}"
    return "a number" if type(leaf) in NUMBERS else f"a {type(leaf).__name__}"


def array_text(dtype: np.dtype[Any], shape: tuple[int, ...]) -> str:
    return f"{_DTYPE_TEXTS.get(dtype.str) or dtype}{list(shape)}"


def _objects(value: Any, path: Path) -> Iterator[tuple[Path, tw.Unregistered]]:
    """Each comes before those inside it."""
    while isinstance(value, tw.Unregistered):
        yield path, value
        value = value.value
    if isinstance(value, (dict, list, tuple)):
        for step, item in value.items() if isinstance(value, dict) else enumerate(value):
            if isinstance(item, _CONTAINERS):
                yield from _objects(item, (*path, step))
