"""Sends, receives into buffers, and collectives that have arrays on a GPU."""

from collections.abc import Callable, Sequence

from tensorwire import _errors
from tensorwire._arrays.library import Exported
from tensorwire._core import Stage, Staged
from tensorwire._staging import worker
from tensorwire._staging.copying import Copier, Leaf
from tensorwire._staging.worker import Job, Wait

Captured = Sequence[tuple[Exported, int]]  # With each array's offset in the payload.

_EVERYTHING = 2**64 - 1


def _leaves(copier: Copier, captured: Captured) -> list[Leaf]:
    mirrored = ((exported.mirrored, offset) for exported, offset in captured)
    return [copier.leaf(gpu, array, mirror, offset) for (gpu, array, mirror), offset in mirrored]


def begin(
    staged: Staged, sources: Captured, targets: Captured, reads_targets: bool, stream: object
) -> None:
    """Copy for an operation that is about to start."""
    copier = Copier(stream)
    read, written = _leaves(copier, sources), _leaves(copier, targets)
    copier.mark_earlier_work()
    job = _serve(staged, copier, read + written if reads_targets else read, written)
    worker.submit(job, staged)


def _serve(staged: Staged, copier: Copier, read: list[Leaf], written: list[Leaf]) -> Job:
    def is_off() -> bool:
        return staged.stage in (Stage.BROKEN, Stage.OVER)

    def arrived() -> tuple[int, bool]:
        is_all = staged.stage is Stage.ARRIVED  # First, so that the count is no older than this.
        return staged.arrived, is_all

    try:
        yield from copier.cleanly(copier.download(read, staged.publish, is_off))
        if not is_off():
            staged.publish(_EVERYTHING)
        yield from copier.cleanly(copier.upload(written, arrived, is_off))
        # The last of its arrays may have come before the rest of the message.
        while written and staged.stage is Stage.RUNNING:
            yield Wait.ENGINE
    except Exception as error:
        staged.fail(f"a copy between the GPU and the host failed: {type(error).__name__}: {error}")
    else:
        staged.finish()


def download(sources: Captured, stream: object, seconds: float | None) -> None:
    """Fill the mirrors of a send before it starts."""
    copier = Copier(stream)
    leaves = _leaves(copier, sources)
    copier.mark_earlier_work()

    def job(is_off: Callable[[], bool]) -> Job:
        return copier.cleanly(copier.download(leaves, lambda _: None, is_off))

    if not worker.run(job, seconds):
        raise _errors.TimeoutError(
            f"a send timed out after {seconds:g} s, waiting for earlier work on its GPU stream. "
            "It was withdrawn."
        )
