"""Sends, receives into buffers, and collectives that have arrays on a GPU."""

from collections.abc import Sequence
from functools import partial

from tensorwire._base import errors
from tensorwire._core import EVERYTHING, Stage, Staged
from tensorwire._values.extents import Extent
from tensorwire._values.gpus import Mirror
from tensorwire._values.staging import worker
from tensorwire._values.staging.copying import Copier, Leaf
from tensorwire._values.staging.ordering import Turn
from tensorwire._values.staging.worker import Job, Task, Wait

Captured = Sequence[tuple[Mirror, int]]  # With each array's offset in the payload.


def _leaves(copier: Copier, captured: Captured) -> list[Leaf]:
    return [copier.leaf(mirror, offset) for mirror, offset in captured]


def _overlap(leaves: list[Leaf]) -> bool:
    """The engine cannot tell, since their mirrors are apart."""
    if not Extent.find_overlap([leaf.gpu.extent(leaf.array) for leaf in leaves]):
        return False
    return bool(Extent.find_overlap([one for leaf in leaves for one in leaf.exact_extents()]))


def begin(
    staged: Staged, sources: Captured, targets: Captured, reads_targets: bool, stream: object
) -> None:
    """Copy for an operation that is about to start."""
    copier = Copier(stream)
    read, written = _leaves(copier, sources), _leaves(copier, targets)
    # Only a collective has both, and its outputs differ.
    if read and len(written) > 1 and _overlap(written):
        raise ValueError("two outputs of the collective overlap in memory")
    copier.mark_earlier_work()
    operation = _Operation(staged, copier, read + written if reads_targets else read, written)
    worker.submit(Task(operation.work, copier.wind_down, operation.end), staged)
    operation.turn.take()  # Only now is there a job that will leave it.


class _Operation:
    def __init__(
        self, staged: Staged, copier: Copier, read: list[Leaf], written: list[Leaf]
    ) -> None:
        self._staged, self._copier, self._read, self._written = staged, copier, read, written
        self._is_published = False
        self.turn = Turn(staged, read, written)

    def work(self) -> Job:
        staged, copier, turn = self._staged, self._copier, self.turn
        while staged.stage is Stage.NEW:
            yield Wait.ENGINE
        is_collective = turn.is_collective()
        if not is_collective:
            turn.leave()
        elif not self._is_published:
            # Even one that only writes: its upload then holds up no later one for long.
            yield from copier.after_earlier_work(self._is_off)
            yield from turn.after_earlier_writers()
            yield from copier.refresh([] if self._is_off() else self._read)
        yield from copier.download(self._read, staged.publish, self._is_off)
        if not self._is_published and not self._is_off():
            staged.publish(EVERYTHING)
            self._is_published = True
        if is_collective:
            yield from self._until_the_engine_is_through()
        yield from copier.upload(self._written, self._arrived, self._is_off)
        if self._written:  # The last of its arrays may have come before the rest of the message.
            yield from self._until_the_engine_is_through()
        if is_collective:
            yield from turn.after_all_earlier()

    def end(self, error: Exception | None) -> None:
        self.turn.leave(failed=error is not None)
        if error is None:
            self._staged.finish()
        else:
            cause = f"{type(error).__name__}: {error}"
            self._staged.fail(f"a copy between the GPU and the host failed: {cause}")

    def _until_the_engine_is_through(self) -> Job:
        while self._staged.stage is Stage.RUNNING:
            yield Wait.ENGINE

    def _is_off(self) -> bool:
        return self._staged.stage in (Stage.BROKEN, Stage.OVER)

    def _arrived(self) -> tuple[int, bool]:
        is_all = self._staged.stage is Stage.ARRIVED  # First, so that the count is no older.
        return self._staged.arrived, is_all


def download(sources: Captured, stream: object, seconds: float | None) -> None:
    """Fill the mirrors of a send before it starts."""
    copier = Copier(stream)
    leaves = _leaves(copier, sources)
    copier.mark_earlier_work()
    job = partial(copier.download, leaves, lambda _: None)
    if not worker.run(job, seconds, copier.wind_down):
        raise errors.TimeoutError(
            f"a send timed out after {seconds:g} s, waiting for earlier work on its GPU stream. "
            "It was withdrawn."
        )
