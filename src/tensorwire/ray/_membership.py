"""An actor's side of `connect`: joining a group, coming back after a restart, and leaving."""

import tensorwire as tw
from tensorwire import lowlevel
from tensorwire.ray import _seats
from tensorwire.ray._jobs import Job
from tensorwire.ray._seats import Seat
from tensorwire.ray._store import RayStore

_jobs_by_name: dict[str, Job] = {}
_changing = lowlevel.new_lock()


def communicator(name: str = "default") -> tw.Communicator:
    """In an actor: the latest communicator of the group that `connect` made under this name.

    If Ray has restarted the actor and the group is elastic, that is a newcomer's, as from
    `tw.join`: it has size 1, and its `regroup()` returns once the members have called theirs.
    """
    job = _jobs_by_name.get(name) or _come_back(name)
    if job is None:
        raise tw.Error(
            f"this process has no communicator named {name!r} (it has {sorted(_jobs_by_name)}): "
            "call this in an actor, after tensorwire.ray.connect(actors). An actor that Ray has "
            "restarted has one only if its group was connected with elastic=True and is still open"
        )
    return job.comm


def join(actor: object, rank: int, size: int, seat: Seat, elastic: bool) -> Exception | None:
    """Return any failure. Once one actor has failed, Ray would log what the others raise."""
    try:
        if earlier := _jobs_by_name.get(seat.name) or _come_back(seat.name):
            if earlier.id == seat.group_id:  # Ray has repeated this task.
                return None
            if not earlier.closed:
                return ValueError(
                    f"the actor of rank {rank} already has a communicator named {seat.name!r}: "
                    "close that group, or choose another name"
                )
            leave(actor, seat.name, earlier.id)
        _found(rank, size, seat, elastic)
    except Exception as failure:
        failure.add_note(f"This happened in the actor of rank {rank}.")
        return failure
    return None


def leave(actor: object, name: str, group_id: str) -> bool:
    """Return whether it was a member, as a waiting newcomer is not."""
    with _changing:
        _seats.give_up(group_id)
        job = _jobs_by_name.get(name)
        if job is None or job.id != group_id:
            return False
        del _jobs_by_name[name]
    was_member = not job.closed and job.is_admitted(job.comm)
    job.close()
    return was_member


def _found(rank: int, size: int, seat: Seat, elastic: bool) -> None:
    store = RayStore(seat.group_id, needs_invitation=True)
    comm = tw.init(rank, size, store, name=seat.name, timeout=seat.timeout, elastic=elastic)
    _jobs_by_name[seat.name] = Job(seat.group_id, comm)
    if elastic:
        _seats.take(seat)


def _come_back(name: str) -> Job | None:
    with _changing:
        if name not in _jobs_by_name and (seat := _seats.find(name)):
            store = RayStore(seat.group_id, needs_invitation=True)
            comm = tw.join(store, name=name, timeout=seat.timeout)
            _jobs_by_name[name] = Job(seat.group_id, comm, is_newcomer=True)
        return _jobs_by_name.get(name)
