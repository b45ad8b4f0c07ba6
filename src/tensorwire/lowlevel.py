"""What a pattern or an adapter needs beyond the public API. See docs/reference/lowlevel.md.

Ours use nothing else, so whatever they do, yours can too.
"""

from tensorwire._base.arguments import checked_integer, checked_rank
from tensorwire._base.deadline import Deadline
from tensorwire._base.importing import require
from tensorwire._base.interrupts import begin_step, when_dropped
from tensorwire._base.lifetime import after_closing_at_exit, is_failure
from tensorwire._base.locks import allocating, new_lock, new_rlock
from tensorwire._base.sentinels import DEFAULT, Timeout, Wildcard
from tensorwire._base.settings import TORCH_LENIENT
from tensorwire._base.sha256 import digest_of_pieces
from tensorwire._base.threads import Bell, Daemon, despite_shortage
from tensorwire._bootstrap.interfaces import own_addresses
from tensorwire._bootstrap.net.hosts import split_endpoint
from tensorwire._bootstrap.peer_address import JOIN_KEYS
from tensorwire._comm.callbacks import call_when_done
from tensorwire._comm.collectives import calls as prepare
from tensorwire._comm.collectives.arithmetic import Op
from tensorwire._comm.collectives.methods import Collectives as _Collectives
from tensorwire._comm.collectives.parts import Split
from tensorwire._comm.communicator import Communicator as _Communicator
from tensorwire._comm.copying import copy_tree
from tensorwire._comm.job import init_on
from tensorwire._comm.observe.foreign_waits import Waiting
from tensorwire._core import Fit, News, Notifier, Publication, Subscription
from tensorwire._core import Request as _Request
from tensorwire._values.arrays import from_numpy, is_array, to_numpy
from tensorwire._values.dtypes import dtype_name, numpy_dtype
from tensorwire._values.extents import Extent
from tensorwire._values.gpus import Gpu, GpuLibrary
from tensorwire._values.libraries.torch import plain_tensor
from tensorwire._values.library import Array, Library
from tensorwire._values.registry import without_building
from tensorwire._values.streams import (
    is_capturing,
    relax_capture_for_good,
    relaxed_capture,
    stream_handle,
)
from tensorwire._values.taking import Take
from tensorwire._values.trees import Path, leaves, map_leaves, path_text, replace_leaves
from tensorwire._values.type_splitting import join_types, split_types
from tensorwire.stores._wrappers import as_store

# The methods themselves. A function around one would cost time on every message, and give a
# signal handler a place to raise between the call and its caller.
set_fit = _Communicator._set_fit
"""Set which messages may fill a single array in this communicator's `recv_into`.

With `discard_misfits`, one that does not fit is dropped as `tw.MismatchError` is raised.
"""
set_version_bumps = _Communicator._set_version_bumps
"""Set whether these calls tell autograd that they overwrote a CPU tensor. By default both do."""
loss_reasons = _Communicator._lost
"""Why each lost rank was lost."""
job_id = _Communicator._job_id
"""Text that is the same on every rank of one `tw.init`, and differs for any other."""
latest = _Communicator._latest
"""The job's communicator since its last regroup, given any earlier one or a group."""
is_replaced = _Communicator._is_replaced
"""Whether a regroup has finished it, so that it is `closed` but can still receive."""
member_ids = _Communicator._member_ids
"""For each rank, a number that it keeps in groups and through regroups, and no other ever gets."""
cut_off = _Communicator._cut_off
"""End the link to another rank of a job at once, in every group. Each sees the other as lost."""
stop_receiving = _Communicator._stop_receiving
"""The part of `close` that does not wait."""
close_after_failure = _Communicator._close_after_failure
"""Close as a `with` block that raised does, waiting a second at most."""
close_before = _Communicator._close_before
"""Call `close(after_failure)` once, before the job closes or the process exits.

It returns a function that takes this back.
"""
close_when_dropped = _Communicator._close_when_dropped
"""Close a communicator from `tw.init` in the background, once `owner` is freed."""

run_collective = _Collectives._perform
"""Make a call from `prepare`, as its blocking method would."""
start_collective = _Collectives._begin
"""Start a call from `prepare`, as its `i` method would."""
fail_collectives = _Collectives._break_off
"""Fail the next collective, and every later one, on all members. Their errors quote `call`.

With one member it does nothing.
"""

wait_or_withdraw = _Request._wait_or_withdraw
"""Wait as a blocking call does: a timeout or Ctrl-C withdraws the request."""
has_failed = _Request._failed
"""Whether it has finished with an error, or been cancelled."""
abandon = _Request._abandon
"""Withdraw it, or let the next receive have its message, unless a call waits for it."""
watch = _Request._watch
"""Post `token` to `notifier` once the request has finished, failed or been cancelled."""
unwatch = _Request._unwatch
"""Take back a `watch`. The request goes on."""


def duplicate(comm: _Communicator, name: str = "") -> _Communicator:
    """A group of all the ranks, as they are numbered here. A server's takes new clients too."""
    return comm._duplicate(name)


__all__ = [
    "DEFAULT",
    "JOIN_KEYS",
    "TORCH_LENIENT",
    "Array",
    "Bell",
    "Daemon",
    "Deadline",
    "Extent",
    "Fit",
    "Gpu",
    "GpuLibrary",
    "Library",
    "News",
    "Notifier",
    "Op",
    "Path",
    "Publication",
    "Split",
    "Subscription",
    "Take",
    "Timeout",
    "Waiting",
    "Wildcard",
    "abandon",
    "after_closing_at_exit",
    "allocating",
    "as_store",
    "begin_step",
    "call_when_done",
    "checked_integer",
    "checked_rank",
    "close_after_failure",
    "close_before",
    "close_when_dropped",
    "copy_tree",
    "cut_off",
    "despite_shortage",
    "digest_of_pieces",
    "dtype_name",
    "duplicate",
    "fail_collectives",
    "from_numpy",
    "has_failed",
    "init_on",
    "is_array",
    "is_capturing",
    "is_failure",
    "is_replaced",
    "job_id",
    "join_types",
    "latest",
    "leaves",
    "loss_reasons",
    "map_leaves",
    "member_ids",
    "new_lock",
    "new_rlock",
    "numpy_dtype",
    "own_addresses",
    "path_text",
    "plain_tensor",
    "prepare",
    "relax_capture_for_good",
    "relaxed_capture",
    "replace_leaves",
    "require",
    "run_collective",
    "set_fit",
    "set_version_bumps",
    "split_endpoint",
    "split_types",
    "start_collective",
    "stop_receiving",
    "stream_handle",
    "to_numpy",
    "unwatch",
    "wait_or_withdraw",
    "watch",
    "when_dropped",
    "without_building",
]
