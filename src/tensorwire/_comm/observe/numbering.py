"""After a regroup the engine's numbers are not the ranks, and the job's context is not 0."""

from collections.abc import Iterable
from typing import TypeVar

from tensorwire._core import Event, Pending, Route, Unmatched

_Routed = TypeVar("_Routed", Pending, Unmatched, Event)


class Numbering:
    def __init__(self, context: int, members: list[int]) -> None:
        self.context, self.members = context, members
        self._rank_of = {member: rank for rank, member in enumerate(members)}

    def has(self, member: int | None) -> bool:
        return member is None or not self.context or member in self._rank_of

    def rank_of(self, member: int) -> int:
        return self._rank_of[member] if self.context else member

    def renumbered(self, items: Iterable[_Routed]) -> list[_Routed]:
        """Without those that involve a former member."""
        if not self.context:
            return list(items)
        return [
            one._replace(route=self._of(one.route)) for one in items if self.has(one.route.peer)
        ]

    def _of(self, route: Route) -> Route:
        return route._replace(
            context=0 if route.context == self.context else route.context,
            peer=None if route.peer is None else self.rank_of(route.peer),
        )
