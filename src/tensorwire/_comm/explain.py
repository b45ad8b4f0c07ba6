"""Turning an operation that did not succeed into an exception that says why."""

from typing import TYPE_CHECKING, cast

from tensorwire._base import errors
from tensorwire._core import Endpoint, Failure, Kind, Misfit, Outcome, Status
from tensorwire._values.registry import UnbuiltError

if TYPE_CHECKING:
    from tensorwire._comm.communicator import Communicator

_MOST_LISTED = 10


class _UnsupportedError(errors.Error, ValueError):
    """This kind of communicator has no such call."""


def no_collectives() -> Exception:
    return _UnsupportedError(
        "a server and its clients have no collectives, because clients come and go. "
        "Use comm.group([0, k]) for those between the server and its client k"
    )


def no_regroup(is_star: bool) -> Exception:
    if is_star:
        return _UnsupportedError(
            "a server needs no regroup(): its clients come and go by themselves"
        )
    return _UnsupportedError(
        "a group has no regroup(): call it on the job's communicator, and make the group anew"
    )


def why_closed(comm: Endpoint) -> str:
    if comm._is_replaced():
        return "regroup() has replaced its communicator"
    return "its communicator is closed"


def forked() -> Exception:
    return errors.ClosedError(
        "this communicator belongs to the parent process: a forked child needs its own tw.init()"
    )


def taken(status: Status) -> Exception:
    return errors.ClosedError(
        f"an await of this request was cancelled, and its message from rank {status.source} on tag "
        f"{status.tag} was left for the next receive. It is no longer waiting."
    )


def explain_unbuilt(error: UnbuiltError, status: Status | None, value: object) -> None:
    """Say where the value is: still waiting as the message of `status`, or else in the error."""
    error.status, error.value = status, value
    if status is None:
        fate = "The collective has finished, and its result is this error's .value"
    else:
        fate = (
            f"The message from rank {status.source} on tag {status.tag} is not lost: "
            "ask for it again inside `with tw.as_unregistered():` to get its parts"
        )
    error.args = (f"{error}. {fate}.",)


def error_of(comm: Endpoint, failure: Failure) -> Exception:
    if failure.kind is Kind.COLLECTIVE and failure.outcome is not Outcome.PENDING:
        return _of_collective(comm, failure)
    rank = f"rank {comm.rank}"
    cannot = f"{rank} cannot {failure.aim}"
    match failure.outcome:
        case Outcome.MISMATCH if failure.misfit and failure.status:
            return _mismatch(rank, failure, failure.status, failure.misfit)
        case Outcome.PEER_LOST:
            alone = failure.from_any and not comm._is_star and len(comm._lost()) == comm.size - 1
            others = "every other rank is lost, and " if alone else ""
            return errors.PeerLostError(
                f"{cannot}: {others}rank {failure.lost} was lost ({failure.detail})", failure.lost
            )
        case Outcome.PENDING | Outcome.TIMED_OUT:
            return errors.TimeoutError(f"{rank} {_timed_out(failure)}\n{_unmatched(comm)}")
        case Outcome.NO_MEMORY if failure.status is None:
            return MemoryError(
                f"{cannot}: it has no memory for what was sent to it earlier. "
                "The call was withdrawn, and nothing is lost."
            )
        case Outcome.NO_MEMORY:
            return MemoryError(f"{rank} has no memory for {failure.status}, which is still waiting")
        case Outcome.DEVICE_FAILED:
            return errors.Error(f"{cannot}: {failure.detail}")
        case Outcome.CLOSED:
            return errors.ClosedError(f"{cannot}: {why_closed(comm)}")
        case _:
            return errors.ClosedError(f"{rank}'s request to {failure.aim} was cancelled")


def _timed_out(failure: Failure) -> str:
    text = f"timed out after {failure.seconds:g} s, waiting to {failure.aim}"
    if failure.others_pending:
        text += f", and for {failure.others_pending} more requests"
    if failure.outcome is Outcome.PENDING:
        return text + ". The request is still running."
    if failure.kind is Kind.SEND:
        return text + ". No receive matched the send, which was withdrawn."
    return text + ". The receive was withdrawn."


def _mismatch(rank: str, failure: Failure, status: Status, misfit: Misfit) -> Exception:
    source, tag = status.source, status.tag
    aim = f"receive the message from rank {source} on tag {tag}"
    fate = "was discarded" if misfit.discarded else f"is still waiting for recv({source}, {tag})"
    if failure.is_published:
        aim, fate = failure.aim, "can still be received"
    text = f"{rank} cannot {aim}: {misfit.text}. The buffer is untouched, and the message {fate}."
    return errors.MismatchError(text, status, misfit.path, misfit.sent, misfit.expected)


def _of_collective(comm: Endpoint, failure: Failure) -> Exception:
    match failure.outcome:
        case Outcome.MISMATCH:
            return errors.MismatchError(f"the members disagree: {failure.detail}")
        case Outcome.PEER_LOST:
            return errors.PeerLostError(failure.detail, failure.lost)
        case Outcome.TIMED_OUT:
            return errors.TimeoutError(f"{failure.detail}\n{_unmatched(comm)}")
        case Outcome.CLOSED:
            return errors.ClosedError(failure.detail or f"rank {comm.rank}: {why_closed(comm)}")
        case Outcome.NO_MEMORY:
            return MemoryError(failure.detail)
        case _:
            return errors.Error(failure.detail)


def _unmatched(comm: Endpoint) -> str:
    """List the messages that wait at this rank, its own communicator's first."""
    messages, total = comm._unmatched(_MOST_LISTED)
    if total == 0:
        return f"No messages are waiting unmatched at rank {comm.rank}."
    context, members = comm._membership()
    lines = [f"Waiting unmatched at rank {comm.rank}:"]
    for route, nbytes, what, _ in messages:
        if route.context == context and route.peer is not None:
            origin = f"from rank {route.peer if comm._is_star else members.index(route.peer)}"
        else:
            [rank] = cast("Communicator", comm)._ranks_in_job([route.peer or 0])
            sender = f"world rank {rank}" if rank >= 0 else "a former member"
            origin = f"in another group, from {sender}"
        rest = ": part of a collective" if route.of_collective else f" on tag {route.tag}: {what}"
        lines.append(f"  {origin}{rest}, {nbytes} bytes")
    if total > _MOST_LISTED:
        lines.append(f"  and {total - _MOST_LISTED} more")
    return "\n".join(lines)


def undelivered(rank: int, seconds: float, sends: list[tuple[int, int]], peers: list[int]) -> str:
    """`sends` holds (peer, tag) pairs; `peers` have not taken all that was buffered for them."""
    parts = [f"a send to rank {peer} on tag {tag}" for peer, tag in sends[:_MOST_LISTED]]
    if len(sends) > _MOST_LISTED:
        parts.append(f"{len(sends) - _MOST_LISTED} more sends")
    parts += [f"buffered messages to rank {peer}" for peer in peers]
    return f"rank {rank} closed after {seconds:g} s with these undelivered: {', '.join(parts)}"
