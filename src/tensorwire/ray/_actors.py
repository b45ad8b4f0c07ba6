"""One call that joins a list of actors into a communicator."""

import contextlib
import uuid
from collections.abc import Iterable
from typing import Any, NamedTuple, Self

import ray

import tensorwire as tw
from tensorwire.lowlevel import Deadline
from tensorwire.ray import _joining

# The actors' own timeouts come first, since their errors say who is missing.
_GRACE_SECONDS = 5.0


class _Membership(NamedTuple):
    group_id: str
    comm: tw.Communicator


_memberships: dict[str, _Membership] = {}


class Group:
    """The caller's handle on connected actors. Dropping it leaves them connected."""

    __module__ = "tensorwire.ray"

    def __init__(self, actors: list[Any], name: str) -> None:
        self.actors, self.name = actors, name
        self._id = uuid.uuid4().hex

    def close(self) -> None:
        """Close the communicator in each actor that is alive, after its earlier tasks."""
        for closing in _start_leaving(self):
            with contextlib.suppress(ray.exceptions.RayActorError):
                ray.get(closing)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *details: object) -> None:
        if failure:  # An actor may be stuck, and the error must not wait for it.
            _start_leaving(self)
        else:
            self.close()

    def __repr__(self) -> str:
        return f"<tensorwire.ray.Group {self.name!r} of {len(self.actors)} actors>"


def connect(
    actors: Iterable[Any], name: str = "default", *, timeout: float | None = 600.0
) -> Group:
    """Join `actors` into a communicator, ranked in list order, and return once all have joined.

    Each then gets it from `communicator(name)`. `timeout` is as in `tw.init`. If an actor is dead,
    this raises `tw.PeerLostError` with its rank, and the others are free again at once.
    """
    if not isinstance(name, str):
        raise TypeError(f"name must be a str, not {type(name).__name__}")
    timeout = Deadline(timeout).seconds
    group = Group(_checked(list(actors)), name)
    store = _joining.RayStore(group._id)
    store.invite()
    try:
        arguments = len(group.actors), name, timeout, group._id
        # Without retries, a task for an actor that Ray is restarting fails at once.
        calls = [actor.__ray_call__.options(max_task_retries=-1) for actor in group.actors]
        _wait_for(
            [call.remote(_join, rank, *arguments) for rank, call in enumerate(calls)], timeout
        )
    except BaseException:
        _start_leaving(group)
        raise
    finally:
        store.clear()
    return group


def communicator(name: str = "default") -> tw.Communicator:
    """In an actor: the communicator that `connect` made under this name."""
    if name not in _memberships:
        raise tw.Error(
            f"this process has no communicator named {name!r} (it has {sorted(_memberships)}): "
            "call this in an actor, after tensorwire.ray.connect(actors)"
        )
    return _memberships[name].comm


def _checked(actors: list[Any]) -> list[Any]:
    if not actors:
        raise ValueError("connect needs at least one actor")
    for actor in actors:
        if not isinstance(actor, ray.actor.ActorHandle):
            raise TypeError(f"expected actor handles, not {type(actor).__name__}")
    identities = {actor._actor_id.hex() for actor in actors}
    if len(identities) < len(actors):
        raise ValueError("an actor appears twice in the list")
    context = ray.get_runtime_context()
    if context.worker.mode == ray.WORKER_MODE and context.get_actor_id() in identities:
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


def _join(
    actor: object, rank: int, size: int, name: str, timeout: float | None, group_id: str
) -> Exception | None:
    """Return any failure. Once one actor has failed, Ray would log what the others raise."""
    if name in _memberships and not _memberships[name].comm.closed:
        if _memberships[name].group_id == group_id:  # Ray has repeated this task.
            return None
        return ValueError(
            f"the actor of rank {rank} already has a communicator named {name!r}: "
            "close that group, or choose another name"
        )
    store = _joining.RayStore(group_id, needs_invitation=True)
    try:
        _memberships[name] = _Membership(group_id, _joining.join(store, rank, size, name, timeout))
    except Exception as failure:
        failure.add_note(f"This happened in the actor of rank {rank}.")
        return failure
    return None


def _start_leaving(group: Group) -> list[Any]:
    return [actor.__ray_call__.remote(_leave, group.name, group._id) for actor in group.actors]


def _leave(actor: object, name: str, group_id: str) -> None:
    if name in _memberships and _memberships[name].group_id == group_id:
        _memberships.pop(name).comm.close()
