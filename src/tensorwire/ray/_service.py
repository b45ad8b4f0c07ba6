"""A producer's thread, which answers those who ask for its tensors in one job."""

import contextlib
import time
from typing import Any

import tensorwire as tw
from tensorwire.lowlevel import Daemon, despite_shortage
from tensorwire.ray import _aliases
from tensorwire.ray._jobs import ASKING_TAG, Job

_RESUME_SECONDS = 0.05


class FetchService:
    def __init__(self, job: Job, offered: dict[str, list[Any]]) -> None:
        self._job, self._offered = job, offered
        self._unpublished_alias = job.alias
        Daemon("tensorwire-ray", self._serve).start()

    def _serve(self) -> None:
        while not self._job.closed:
            try:
                despite_shortage(self._serve_one)
            except (tw.ClosedError, tw.PeerLostError):
                # Receives fail while all the others regroup, and that may come to nothing.
                time.sleep(_RESUME_SECONDS)

    def _serve_one(self) -> None:
        job, group = self._job, self._job.transfer_group()
        if self._unpublished_alias and job.is_admitted(group):
            _aliases.publish(job.id, self._unpublished_alias, job.own_id(group))
            self._unpublished_alias = None
        # With all the others lost, a receive from any would fail rather than wait for a regroup.
        source = group.rank if len(group.lost) == group.size - 1 else tw.ANY
        (object_id, tag), status = group.recv_from(source, ASKING_TAG, timeout=None)
        # A consumer that can no longer be answered is lost, or its own regroup fails its receive.
        with contextlib.suppress(tw.ClosedError, tw.PeerLostError):
            despite_shortage(self._answer, group, object_id, status.source, tag)

    def _answer(self, group: tw.Communicator, object_id: str, rank: int, tag: int) -> None:
        """Send the tensors, or a text that says why not."""
        try:
            group.isend(self._offered.get(object_id, "it was freed"), rank, tag)
        except (TypeError, ValueError, MemoryError) as error:
            group.isend(str(error), rank, tag)
