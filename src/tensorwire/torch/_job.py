"""The links that a group has joined, which outlive it when it shrinks."""

from collections.abc import Collection
from typing import NewType

import tensorwire as tw
from tensorwire import lowlevel

Job = NewType("Job", tw.Communicator)
"""A communicator from `tw.init`. Closing it closes all its groups, so one group owns it."""


def cut_off_excluded(old: tw.Communicator, excluded: Collection[int], new: tw.Communicator) -> None:
    """End the links to these ranks of `old`, once every member of `new` has called this.

    A slower member may be in an earlier collective, and need what an excluded rank passes on from
    us. We do not wait for that here, as it may first need an error from a group that we then leave.
    """

    def cut_off() -> None:
        for rank in excluded:
            lowlevel.cut_off(old, rank, "shrink_group excluded it")

    lowlevel.call_when_done(new.ibarrier(), cut_off, cut_off)
