"""One call that joins a list of actors into a communicator."""

import uuid
from collections.abc import Iterable
from typing import Any, Self

import ray

import tensorwire as tw
from tensorwire.lowlevel import Deadline
from tensorwire.ray import _membership
from tensorwire.ray._seats import Seat, own_actor_id
from tensorwire.ray._store import RayStore

# The actors' own timeouts come first, since their errors say who is missing.
_GRACE_SECONDS = 5.0


class Group:
    """The caller's handle on connected actors. Dropping it leaves them connected."""

    def __init__(self, actors: list[Any], name: str) -> None:
        self.actors, self.name = actors, name
        self._id = uuid.uuid4().hex

    def close(self) -> None:
        """Close the latest communicator in each actor that is alive, after its earlier tasks."""
        leaving = {_ask_to_leave(self, actor): actor for actor in self.actors}
        unreached: list[Any] = []
        try:
            self._await_leaving(leaving, unreached)
        finally:
            _start_closing(self, unreached)

    def _await_leaving(self, leaving: dict[Any, Any], unreached: list[Any]) -> None:
        is_cleared = False
        while leaving:
            [finished], _ = ray.wait([*leaving])
            actor = leaving.pop(finished)
            try:
                # With one member gone no regroup is to come, so stop those who wait for one.
                if ray.get(finished) and not is_cleared:
                    RayStore(self._id).clear()
                    is_cleared = True
            except ray.exceptions.RayActorError:
                unreached.append(actor)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *details: object) -> None:
        if failure:  # An actor may be stuck, and the error must not wait for it.
            _start_closing(self, self.actors)
        else:
            self.close()

    def __repr__(self) -> str:
        return f"<tensorwire.ray.Group {self.name!r} of {len(self.actors)} actors>"


def connect(
    actors: Iterable[Any],
    name: str = "default",
    *,
    timeout: float | None = 600.0,
    elastic: bool = False,
) -> Group:
    """Join `actors` into a communicator, ranked in list order, and return once all have joined.

    Each then gets it from `communicator(name)`. `timeout` is as in `tw.init`. If an actor is dead,
    this raises `tw.PeerLostError` with its rank, and the others are free again at once.

    With `elastic=True`, an actor that Ray restarts can come back by `communicator(name).regroup()`,
    until the group is closed.
    """
    if not isinstance(name, str):
        raise TypeError(f"name must be a str, not {type(name).__name__}")
    if not isinstance(elastic, bool):
        raise TypeError(f"elastic must be True or False, not {elastic!r}")
    timeout = Deadline(timeout).seconds
    group = Group(_checked(list(actors)), name)
    store = RayStore(group._id)
    store.invite()
    try:
        arguments = len(group.actors), Seat(group._id, name, timeout), elastic
        # Without retries, a task for an actor that Ray is restarting fails at once.
        calls = [actor.__ray_call__.options(max_task_retries=-1) for actor in group.actors]
        joins = [call.remote(_membership.join, rank, *arguments) for rank, call in enumerate(calls)]
        _wait_for(joins, timeout)
    except BaseException:
        _start_closing(group, group.actors)
        raise
    if not elastic:
        store.clear()
    return group


def _checked(actors: list[Any]) -> list[Any]:
    if not actors:
        raise ValueError("connect needs at least one actor")
    for actor in actors:
        if not isinstance(actor, ray.actor.ActorHandle):
            raise TypeError(f"expected actor handles, not {type(actor).__name__}")
    identities = {actor._actor_id.hex() for actor in actors}
    if len(identities) < len(actors):
        raise ValueError("an actor appears twice in the list")
    if own_actor_id() in identities:
        raise ValueError("an actor cannot connect itself, since it would wait for its own task")
    return actors


def _wait_for(joins: list[Any], timeout: float | None) -> None:
    deadline = Deadline(timeout)
    running = joins
    while running:
        finished, running = ray.wait(running, timeout=deadline.left(_GRACE_SECONDS))
        if not finished:
            raise tw.TimeoutError(
                f"after {timeout:g} s, the actors of ranks {[*map(joins.index, running)]} have not "
                "joined: they are busy, or Ray has no room to start them"
            )
        try:
            failure = ray.get(finished[0])
        except ray.exceptions.RayActorError as error:
            rank = joins.index(finished[0])
            raise tw.PeerLostError(f"the actor of rank {rank} is dead", rank) from error
        if failure is not None:
            raise failure


def _start_closing(group: Group, actors: list[Any]) -> None:
    RayStore(group._id).clear()
    for actor in actors:  # With retries: one that Ray restarts may have come back just before that.
        _ask_to_leave(group, actor, max_task_retries=-1)


def _ask_to_leave(group: Group, actor: Any, max_task_retries: int = 0) -> Any:
    call = actor.__ray_call__.options(max_task_retries=max_task_retries)
    return call.remote(_membership.leave, group.name, group._id)
