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
set_version_bumps = _Communicator._set_version_bumps
loss_reasons = _Communicator._lost
job_id = _Communicator._job_id
latest = _Communicator._latest
is_replaced = _Communicator._is_replaced
member_ids = _Communicator._member_ids
cut_off = _Communicator._cut_off
stop_receiving = _Communicator._stop_receiving
close_after_failure = _Communicator._close_after_failure
close_before = _Communicator._close_before
close_when_dropped = _Communicator._close_when_dropped

run_collective = _Collectives._perform
start_collective = _Collectives._begin
fail_collectives = _Collectives._break_off

wait_or_withdraw = _Request._wait_or_withdraw
has_failed = _Request._failed
abandon = _Request._abandon
watch = _Request._watch
unwatch = _Request._unwatch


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
