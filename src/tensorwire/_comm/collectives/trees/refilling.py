"""A tree like another, but with other numbers. Only the containers that lead to one are new."""

import copy
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from enum import Enum
from functools import partial
from operator import is_
from typing import Any, TypeAlias

from tensorwire._values import registry

Route: TypeAlias = "int | dict[int, Route]"
"""At a number, its index. At a container, the route on from each place that leads to one."""
Opened: TypeAlias = dict[int, Any]
"""By identity: a registered object's name and value, or the dict that stood for another mapping.

These have the very arrays that are combined, which opening the container again might not give.
"""
_Rebuild: TypeAlias = Callable[[list[Any]], Any] | str
"""What makes a container's like out of other items, or the name of its registered class."""


def route_to(numbers: Sequence[tuple[int, ...]]) -> Route:
    """Each number is given as the places on the way to it."""
    top: dict[int, Any] = {}
    for index, places in enumerate(numbers):
        *above, last = 0, *places
        level = top
        for place in above:
            level = level.setdefault(place, {})
        level[last] = index
    route: Route = top[0]
    return route


def _indices(route: Route) -> list[int]:
    if isinstance(route, int):
        return [route]
    return [index for onward in route.values() for index in _indices(onward)]


class Frame:
    """A container as it is now, since its owner may change it before a request is waited for."""

    __slots__ = ("_items", "_rebuild", "_route")

    def __init__(
        self, container: Any, route: dict[int, Route], opened: Opened, numbers: list[Any]
    ) -> None:
        """It puts the numbers that it finds in `numbers`."""
        if isinstance(container, Enum):  # It is to be refused, whatever it is flattened to.
            for index in _indices(route):
                numbers[index] = container
            return
        items, self._rebuild = _take_apart(container, opened)
        self._items, self._route = items, route
        for place, onward in route.items():
            if isinstance(onward, int):
                numbers[onward] = items[place]
            else:
                items[place] = Frame(items[place], onward, opened, numbers)

    def filled(self, numbers: Sequence[Any], must_build: bool = True) -> Any:
        """Unless it `must_build` them, objects that their classes refuse are `Unregistered`."""
        items = self._items.copy()
        for place, onward in self._route.items():
            if isinstance(onward, int):
                items[place] = numbers[onward]
            else:
                items[place] = items[place].filled(numbers, must_build)
        if isinstance(self._rebuild, str):
            return registry.unflatten(self._rebuild, items[0], must_build)
        return self._rebuild(items)


def _take_apart(container: Any, opened: Opened) -> tuple[list[Any], _Rebuild]:
    """Its items, in the order of its description."""
    kind = type(container)
    if kind is dict:
        return [*container.values()], partial(_dict, [*container])
    if kind is list or kind is tuple:
        return [*container], kind
    plain = opened.get(id(container))
    if isinstance(plain, tuple):
        name, value = plain
        return [value], partial(_unregistered, name) if kind is registry.Unregistered else name
    if plain is not None:
        if isinstance(container, defaultdict) or kind is OrderedDict:
            # A copy keeps the default, and the attributes that torch gives a `state_dict()`.
            return [*plain.values()], partial(_updated, copy.copy(container), [*plain])
        return [*plain.values()], partial(_mapping, kind, [*plain])
    return [*container], partial(_sequence, kind)


def _unregistered(name: str, items: list[Any]) -> object:
    return registry.Unregistered(name, items[0])


def _dict(keys: list[Any], items: list[Any]) -> dict[Any, Any]:
    return dict(zip(keys, items, strict=True))


def _updated(model: dict[Any, Any], keys: list[Any], items: list[Any]) -> dict[Any, Any]:
    made = copy.copy(model)
    made.update(zip(keys, items, strict=True))
    return made


# A class of the user's may take other arguments, or convert its items. Then the base type serves.


def _mapping(kind: Any, keys: list[Any], items: list[Any]) -> Any:
    with suppress(TypeError, ValueError, AttributeError, LookupError):
        made = kind(_dict(keys, items))
        if [*made] == keys and all(map(is_, made.values(), items)):
            return made
    return _dict(keys, items)


def _sequence(kind: Any, items: list[Any]) -> Any:
    with suppress(TypeError, ValueError, AttributeError, LookupError):
        made = getattr(kind, "_make", kind)(items)
        if len(made) == len(items) and all(map(is_, made, items)):
            return made
    return items if issubclass(kind, list) else tuple(items)
