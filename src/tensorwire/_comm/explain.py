"""Turning an operation that did not succeed into an exception that says why."""

import enum
from dataclasses import dataclass

from tensorwire._base import errors
from tensorwire._core import Endpoint, Status

_MOST_LISTED = 10
_ANY = -1


class Kind(enum.IntEnum):
    """As `Operation::Kind` in the native core."""

    SEND = 0
    RECEIVE = 1
    COLLECTIVE = 2


class Outcome(enum.IntEnum):
    """As `Outcome` in the native core."""

    PENDING = 0
    DONE = 1
    MISMATCH = 2
    PEER_LOST = 3
    TIMED_OUT = 4
    INTERRUPTED = 5
    CANCELLED = 6
    CLOSED = 7
    NO_MEMORY = 8
    DEVICE_FAILED = 9


def forked() -> Exception:
    return errors.ClosedError(
        "this communicator belongs to the parent process: a forked child needs its own tw.init()"
    )


def taken(status: Status) -> Exception:
    return errors.ClosedError(
        f"an await of this request was cancelled, and its message from rank {status.source} on tag "
        f"{status.tag} was left for the next receive. It is no longer waiting."
    )


@dataclass
class Failure:
    """Made by the native module. Ranks are the communicator's, and -1 stands for ANY."""

    outcome: int
    kind: int
    peer: int
    tag: int
    blamed: int
    detail: str
    status: Status | None
    discarded: bool
    seconds: float
    others_pending: int

    def exception(self, comm: Endpoint) -> BaseException:
        rank = f"rank {comm.rank}"
        if self.kind == Kind.COLLECTIVE and self.outcome != Outcome.PENDING:
            return self._of_collective(comm)
        match self.outcome:
            case Outcome.MISMATCH:
                return errors.MismatchError(self._misfit(rank), self.status)
            case Outcome.PEER_LOST:
                alone = self.peer == _ANY and len(comm._lost()) == comm.size - 1
                others = "every other rank is lost, and " if alone else ""
                return errors.PeerLostError(
                    f"{rank} cannot {self._aim()}: {others}rank {self.blamed} was lost "
                    f"({self.detail})",
                    self.blamed,
                )
            case Outcome.PENDING | Outcome.TIMED_OUT:
                return errors.TimeoutError(f"{rank} {self._wait()}\n{unmatched(comm)}")
            case Outcome.NO_MEMORY if self.status is None:
                return MemoryError(
                    f"{rank} cannot {self._aim()}: it has no memory for what was sent to it "
                    "earlier. The call was withdrawn, and nothing is lost."
                )
            case Outcome.NO_MEMORY:
                return MemoryError(
                    f"{rank} has no memory for {self.status}, which is still waiting"
                )
            case Outcome.DEVICE_FAILED:
                return errors.Error(f"{rank} cannot {self._aim()}: {self.detail}")
            case Outcome.CLOSED:
                return errors.ClosedError(
                    f"{rank} cannot {self._aim()}: its communicator is closed"
                )
            case _:
                return errors.ClosedError(f"{rank}'s request to {self._aim()} was cancelled")

    def _aim(self) -> str:
        if self.kind == Kind.COLLECTIVE:
            return f"finish {self.detail}"
        peer = "any rank" if self.peer == _ANY else f"rank {self.peer}"
        tag = "any tag" if self.tag == _ANY else f"tag {self.tag}"
        return f"{'send to' if self.kind == Kind.SEND else 'receive from'} {peer} on {tag}"

    def _wait(self) -> str:
        text = f"timed out after {self.seconds:g} s, waiting to {self._aim()}"
        if self.others_pending:
            text += f", and for {self.others_pending} more requests"
        if self.outcome == Outcome.PENDING:
            return text + ". The request is still running."
        if self.kind == Kind.SEND:
            return text + ". No receive matched the send, which was withdrawn."
        return text + ". The receive was withdrawn."

    def _misfit(self, rank: str) -> str:
        assert self.status is not None
        source, tag = self.status.source, self.status.tag
        fate = "was discarded" if self.discarded else f"is still waiting for recv({source}, {tag})"
        return (
            f"{rank} cannot receive the message from rank {source} on tag {tag}: {self.detail}. "
            f"The buffer is untouched, and the message {fate}."
        )

    def _of_collective(self, comm: Endpoint) -> BaseException:
        match self.outcome:
            case Outcome.MISMATCH:
                return errors.MismatchError(f"the members disagree: {self.detail}")
            case Outcome.PEER_LOST:
                return errors.PeerLostError(self.detail, self.blamed)
            case Outcome.TIMED_OUT:
                return errors.TimeoutError(f"{self.detail}\n{unmatched(comm)}")
            case Outcome.CLOSED:
                return errors.ClosedError(self.detail or "the communicator is closed")
            case Outcome.NO_MEMORY:
                return MemoryError(self.detail)
            case _:
                return errors.Error(self.detail)


def unmatched(comm: Endpoint) -> str:
    """List the messages that wait at this rank, its own communicator's first."""
    rows, total = comm._unmatched(_MOST_LISTED)
    if total == 0:
        return f"No messages are waiting unmatched at rank {comm.rank}."
    context, members = comm._membership()
    lines = [f"Waiting unmatched at rank {comm.rank}:"]
    for _, its_context, source, tag, nbytes, text, _ in rows:
        if its_context == context:
            origin = f"from rank {members.index(source)} on tag {tag}"
        elif its_context == context + 1:
            origin, text = f"from rank {members.index(source)}", "part of a collective"
        elif its_context % 2:
            origin, text = f"in another group, from world rank {source}", "part of a collective"
        else:
            origin = f"in another group, from world rank {source} on tag {tag}"
        lines.append(f"  {origin}: {text}, {nbytes} bytes")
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
