"""The group in which a communicator's members ask each other for tensors, and who is who in it."""

import contextlib
import itertools
import uuid

import tensorwire as tw
from tensorwire.lowlevel import DEFAULT, Deadline, despite_shortage, has_failed, new_lock

ASKING_TAG = 0
_ROLL_CALL_TAG = 1  # Each answer has a tag of its own, above this.

PROCESS_ID = uuid.uuid4().hex
"""Unlike a rank it outlasts a regroup, and unlike an actor's id it does not outlast a restart."""


class Line:
    """It is finished when a regroup replaces `parent`."""

    def __init__(self, parent: tw.Communicator) -> None:
        self.parent = parent
        self.tags = itertools.count(_ROLL_CALL_TAG + 1)
        self._replies: dict[int, tw.Request[str]] = {}
        self._ranks = {PROCESS_ID: parent.rank}
        self._lock = new_lock()
        # Last, since a group that is lost to a failure would be made again under another number.
        self.comm = parent.group(range(parent.size), "tensors between Ray tasks")

    def call_roll(self) -> None:
        """Tell every other member which process has this rank, and listen for the same."""
        for rank in {*range(self.comm.size)} - {self.comm.rank}:
            with contextlib.suppress(tw.PeerLostError):
                despite_shortage(self.comm.isend, PROCESS_ID, rank, _ROLL_CALL_TAG)
            self._replies[rank] = despite_shortage(self.comm.irecv, rank, _ROLL_CALL_TAG)

    def rank_of(self, process_id: str) -> int | None:
        """None if every live member has replied to the roll call, and it is none of them."""
        if process_id in self._ranks:
            return self._ranks[process_id]
        deadline, awaited = Deadline(DEFAULT, self.comm.timeout), self._renewed_replies()
        doubt = None
        while awaited:
            reply = tw.wait_any([*awaited], deadline.left())
            rank = awaited.pop(reply)
            try:
                self._ranks[reply.wait()] = rank
            except tw.PeerLostError as error:
                if rank not in self.comm.lost:
                    doubt = error
            if process_id in self._ranks:
                return self._ranks[process_id]
        if doubt:
            raise doubt
        return None

    def _renewed_replies(self) -> dict[tw.Request[str], int]:
        """A receive fails while its sender regroups, and that regroup may come to nothing."""
        with self._lock:
            for rank, reply in self._replies.items():
                if has_failed(reply):
                    self._replies[rank] = self.comm.irecv(rank, _ROLL_CALL_TAG)
            return {reply: rank for rank, reply in self._replies.items()}
