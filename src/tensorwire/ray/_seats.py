"""An actor's place in an elastic group. Ray's store keeps it, under an id that a restart keeps."""

import json
from typing import NamedTuple

import ray

from tensorwire.ray._store import RayStore, values_of


class Seat(NamedTuple):
    group_id: str
    name: str
    timeout: float | None


def own_actor_id() -> str | None:
    context = ray.get_runtime_context()
    return context.get_actor_id() if context.worker.mode == ray.WORKER_MODE else None


def take(seat: Seat) -> None:
    RayStore(seat.group_id, needs_invitation=True).set(_own_key(), json.dumps(seat).encode())


def give_up(group_id: str) -> None:
    RayStore(group_id).delete(_own_key())


def find(name: str) -> Seat | None:
    if own_actor_id() is None:
        return None
    for value in values_of(_own_key()):
        seat = Seat(*json.loads(value))
        if seat.name == name and RayStore(seat.group_id).is_inviting():
            return seat
    return None


def _own_key() -> str:
    return f"seat-{own_actor_id()}"
