"""The numbers that keep groups' messages apart. Every member works them out alike."""

import hashlib
import json

from tensorwire import _core
from tensorwire._bootstrap.roster import Roster

GroupKey = tuple[tuple[int, ...] | None, str]  # Its ranks, or None for a star, and its name.


def context_for(roster: Roster | None) -> int:
    """A job's. Those of its groups derive from it, so a newcomer's counts can start from 0."""
    if roster is None or roster.regroups == 0:
        return 0
    # No call of `group` has a negative number.
    return context_of(0, (tuple(roster.members), "members"), -roster.regroups)


def context_of(parent: int, key: GroupKey, number: int) -> int:
    digest = hashlib.blake2b(json.dumps([parent, key, number]).encode(), digest_size=8)
    return _core.context_from(int.from_bytes(digest.digest()), key[0] is None)
