"""A tree's form, read from its description, so that planning never touches the tree itself."""

from collections.abc import Iterator
from typing import Any, NamedTuple, TypeVar

from tensorwire import _core
from tensorwire._values.arrays import is_array
from tensorwire._values.taking import Take
from tensorwire._values.trees import Path, is_tree, path_text

_E = TypeVar("_E", bound=Exception)


class Item(NamedTuple):
    """A leaf or a container."""

    name: tuple[bytes, ...]  # The same on every rank, whatever the order of its dicts.
    path: Path
    places: tuple[int, ...]  # Where each step of the way is in this rank's container.
    kind: str
    detail: Any  # An array's `Layout`, or a registered type's name.

    def __str__(self) -> str:
        if self.kind == "array":
            what = f"{self.detail[0]} of shape {self.detail[1]}"
        elif self.kind == "object":
            what = f"the registered type {self.detail!r}"
        else:
            what = "None" if self.kind == "none" else f"a {self.kind}"
        return f"x{path_text(self.path)}: {what}"


def is_one_array(x: object) -> bool:
    return type(x) is Take or (is_array(x) and not is_tree(x))


def items_of(description: bytes) -> list[Item]:
    """In this rank's order."""
    return [*_walk(_core.outline(description), (), (), ())]


def _walk(
    node: "_core._Outline", name: tuple[bytes, ...], path: Path, places: tuple[int, ...]
) -> Iterator[Item]:
    kind, detail, children = node
    yield Item(name, path, places, kind, None if kind == "dict" else detail)
    for place, child in enumerate(children):
        key, encoded = detail[place] if kind == "dict" else (place, place.to_bytes(4))
        below = path if kind == "object" else (*path, key)
        yield from _walk(child, (*name, encoded), below, (*places, place))


def refusal(kind: type[_E], path: Path, reason: str) -> _E:
    """As the core words it."""
    error = kind(f"cannot combine x{path_text(path)}: {reason}")
    vars(error).update(path=path, reason=reason)
    return error
