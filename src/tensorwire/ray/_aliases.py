"""Who made the tensors that a newcomer offered before it had a member id. Ray's store tells."""

import contextlib
import time

import tensorwire as tw
from tensorwire.lowlevel import Deadline
from tensorwire.ray._store import RayStore

# A newcomer publishes from a thread, so a consumer may hear of its admission first.
_GRACE_SECONDS = 5.0
_POLL_SECONDS = 0.05


def publish(job_id: str, alias: str, member_id: int | str) -> None:
    with contextlib.suppress(tw.Error):  # The group is closing.
        RayStore(job_id, needs_invitation=True).set(f"alias-{alias}", str(member_id).encode())


def resolve(job_id: str, alias: str) -> int | None:
    """None if that newcomer has not been admitted."""
    store, deadline = RayStore(job_id), Deadline(_GRACE_SECONDS)
    while (value := store.get(f"alias-{alias}")) is None and not deadline.has_passed():
        time.sleep(_POLL_SECONDS)
    return None if value is None else int(value)
