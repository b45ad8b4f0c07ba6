"""The native core. Only `Status`, `Request`, `wait_all`, `wait_any` and the methods of `Endpoint`
without an underscore are public, through `tensorwire`."""

import enum
from collections.abc import Callable, Container, Generator, Iterable, Sequence
from contextvars import ContextVar
from types import ModuleType
from typing import (
    Any,
    Final,
    Generic,
    NamedTuple,
    Protocol,
    Self,
    SupportsIndex,
    TypeAlias,
    TypeVar,
    final,
    overload,
    type_check_only,
)

from numpy import dtype as _Dtype
from numpy.typing import NDArray
from typing_extensions import disjoint_base

from tensorwire._base.sentinels import Default, Timeout, Wildcard
from tensorwire._comm.collectives.arithmetic import Op
from tensorwire._comm.collectives.placement import Placement
from tensorwire._comm.collectives.trees.planning import Recipe
from tensorwire._values.extents import Extent
from tensorwire._values.gpus import Mirror
from tensorwire._values.libraries.torch import TorchApi
from tensorwire._values.library import Exported
from tensorwire._values.registry import Registration
from tensorwire._values.registry import UnbuiltError as _UnbuiltError

_T = TypeVar("_T")
_T_co = TypeVar("_T_co", covariant=True)
_Shape: TypeAlias = tuple[int, ...]
_Captured: TypeAlias = list[tuple[Mirror, int]]
_Pattern: TypeAlias = SupportsIndex | Wildcard

# The tables of native/binding/hooks.hpp. A module stands for each.
@type_check_only
class _Hooks(Protocol):
    @property
    def ANY(self) -> Wildcard: ...
    @property
    def DEFAULT(self) -> Default: ...
    def export(self, value: object, for_writing: bool, /) -> Exported | None: ...
    def build(
        self, raw: NDArray[Any], library: int, dtype: str, shape: _Shape, placement: Any, /
    ) -> object: ...
    def dtype_of(self, library: int, dtype: str, /) -> object: ...
    def numpy_dtype(self, name: str, /) -> _Dtype[Any]: ...
    def torch_api(self, import_it: bool, /) -> TorchApi | None: ...
    def extent_of(
        self, address: int, shape: _Shape, strides: _Shape, itemsize: int, /
    ) -> Extent: ...
    @property
    def by_class(self) -> dict[int, Registration]: ...
    @property
    def by_name(self) -> dict[str, Registration]: ...
    @property
    def leaves_unbuilt(self) -> ContextVar[bool]: ...
    def flatten(self, value: object, /) -> tuple[str, object] | None: ...
    def unflatten(self, name: str, value: object, must_build: bool, /) -> object: ...
    @property
    def Mapping(self) -> type: ...
    @property
    def Unregistered(self) -> type: ...
    @property
    def UnbuiltError(self) -> type[Exception]: ...
    def explain_unbuilt(
        self, error: _UnbuiltError, status: Status | None, value: object, /
    ) -> None: ...
    @property
    def prepare(self) -> ModuleType:
        """Has a function for each collective, of the same name."""
    def error_of(self, comm: Endpoint, failure: Failure, /) -> Exception: ...
    def forked(self) -> Exception: ...
    def no_collectives(self) -> Exception: ...
    def taken(self, status: Status, /) -> Exception: ...
    def wait_across(
        self, requests: tuple[Request[Any], ...], for_any: bool, seconds: float | None, /
    ) -> bool: ...
    def load_awaiting(self) -> _AwaitingHooks: ...
    def load_gifts(self) -> _GiftHooks: ...
    def load_staging(self) -> _StagingHooks: ...
    def load_trees(self) -> _TreeHooks: ...

@type_check_only
class _AwaitingHooks(Protocol):
    def awaiting(self, request: Request[_T], /) -> Generator[Any, None, _T]: ...
    def step(self, request: Request[Any], /) -> object: ...
    def throw(self, request: Request[Any], error: tuple[Any, ...], /) -> object: ...
    def close(self, request: Request[Any], /) -> None: ...

@type_check_only
class _GiftHooks(Protocol):
    def weak_owner(self, array: object, /) -> Callable[[], object] | None: ...
    def has_moved(self, owner: Callable[[], object], address: int, /) -> bool: ...

@type_check_only
class _TreeHooks(Protocol):
    def is_one_array(self, x: object, /) -> bool: ...
    def check_op(self, op: object, /) -> None: ...
    def find_ties(self, description: bytes, arrays: dict[int, Any], /) -> list[tuple[int, int]]: ...
    def recipe_for(
        self, placement: Any, description: bytes, op: str, ties: list[tuple[int, int]], /
    ) -> Recipe: ...

@type_check_only
class _StagingHooks(Protocol):
    def placement(self, device: object, stream: object, /) -> object: ...
    def begin(
        self, staged: Staged, sources: _Captured, targets: _Captured, reads: bool, stream: object, /
    ) -> None: ...
    def download(self, sources: _Captured, stream: object, seconds: float | None, /) -> None: ...

def set_hooks(hooks: _Hooks, /) -> None: ...

@final
class Status:
    """Describes a message. It comes from `recv_from`, `recv_into`, `probe` or a request."""

    source: Final[int]
    """The rank that sent it."""
    tag: Final[int]
    """The tag that it was sent with."""
    nbytes: Final[int]
    """The size of its arrays, strings and bytes."""
    shape: Final[tuple[int, ...] | None]
    """The shape of a single array, and otherwise `None`."""
    dtype: Final[Any]
    """The dtype of a single array, and otherwise `None`."""
    value: Final[Any]
    """After filling a tree, the message's tree with the arrays of `out` in it; else `None`."""

class Kind(enum.Enum):
    SEND = 0
    RECEIVE = 1
    COLLECTIVE = 2

class Outcome(enum.Enum):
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

class Misfit(NamedTuple):
    text: str
    path: tuple[Any, ...]
    sent: str | None
    expected: str | None
    discarded: bool

class Failure(NamedTuple):
    """An operation that did not succeed, or has not yet. Ranks are the communicator's."""

    outcome: Outcome
    kind: Kind
    aim: str  # "send to rank 1 on tag 0" and the like
    from_any: bool
    lost: int  # the rank, with `PEER_LOST`
    detail: str
    status: Status | None  # of the message that a receive met
    misfit: Misfit | None
    seconds: float
    others_pending: int
    is_published: bool  # It is a subscriber's.

class Route(NamedTuple):
    context: int  # of its group; the world's is 0
    of_collective: bool  # a message that a collective sends or receives
    peer: int | None  # in the world; None for ANY, and for a collective itself
    tag: int | None

class Pending(NamedTuple):
    kind: Kind
    route: Route
    nbytes: int
    what: str
    under_way: bool
    number: int
    thread: int  # the one that is blocked on it, or 0
    since_ns: int
    for_any: bool  # any one operation would end that wait
    watched: bool  # a callback or an event loop is told when it finishes
    foreign_waits: list[int]  # the token of each `ForeignWait` for it

class Unmatched(NamedTuple):
    route: Route
    nbytes: int
    what: str
    is_stored: bool

class Event(NamedTuple):
    kind: Kind
    outcome: Outcome
    route: Route
    nbytes: int
    start_ns: int
    end_ns: int
    call: str

EVENT_BYTES: int

def unpack_events(packed: bytes, calls: list[str], /) -> list[Event]: ...

@final
class Request(Generic[_T_co]):
    """An operation that runs by itself, from a method such as `isend` or `iall_reduce`.

    Call `wait()`, or `await` it under asyncio, where a cancel withdraws it if it still can. It has
    no deadline of its own, and goes on if it is dropped.
    """

    def __class_getitem__(cls, item: Any, /) -> Any: ...
    @property
    def status(self) -> Status | None:
        """The message's `Status` once the request is done, and otherwise `None`."""
    def done(self) -> bool:
        """Whether it has finished, failed or been cancelled."""
    def wait(self, timeout: Timeout = ...) -> _T_co:
        """Return or raise what the blocking call would. It can be repeated.

        A timeout raises `tw.TimeoutError` and only stops the waiting: the request goes on.
        """
    def cancel(self) -> bool:
        """Withdraw it, and return whether this call did so. `wait` then raises `tw.ClosedError`.

        A transfer that has committed cannot be withdrawn, and goes on.
        """
    def __await__(self) -> Generator[Any, None, _T_co]: ...
    def send(self, value: None, /) -> Any:
        """With `throw` and `close`, for asyncio, which runs a request as a coroutine."""
    def throw(self, error: Any, /, *legacy: Any) -> Any: ...
    def close(self) -> None: ...
    def _abandon(self) -> None:
        """Withdraw it, or let the next receive have its message, unless a call waits for it."""
    def _reclaim(self) -> None:
        """Take that message anew, if it is still waiting."""
    def _wait_or_withdraw(self, timeout: Timeout = ...) -> _T_co:
        """Wait as a blocking call does: a timeout or Ctrl-C withdraws the request."""
    def _failed(self) -> bool: ...
    def _watch(self, notifier: Notifier, token: int) -> None: ...
    def _unwatch(self, token: int) -> None: ...

def wait_all(requests: Iterable[Request[_T]], timeout: Timeout = ...) -> list[_T]:
    """Return the results of all the requests, in their order.

    It raises the first failure, or `tw.TimeoutError`, and leaves the rest running.
    """

def wait_any(requests: Iterable[Request[_T]], timeout: Timeout = ...) -> Request[_T]:
    """Return the first request to finish or fail. Its `wait()` gives the result.

    The others go on, as all do after `tw.TimeoutError`.
    """

@disjoint_base
class Endpoint:
    rank: Final[int]
    """This process's number in the communicator, from 0 to `size - 1`."""
    size: Final[int]
    """The number of ranks, lost ones included."""
    timeout: float | None
    """Seconds that a call without `timeout=` may wait, or `None` for no limit. It can be set."""
    _placement: Final[Placement]
    _is_star: Final[bool]
    _is_world: Final[bool]
    def __init__(
        self,
        engine: Engine,
        context: int,
        members: list[int],
        timeout: float | None,
        is_world: bool,
        placement: Placement,
        /,
    ) -> None: ...
    def send(
        self,
        value: object,
        dst: SupportsIndex,
        tag: SupportsIndex = 0,
        *,
        timeout: Timeout = ...,
        copy: bool = True,
        stream: object = None,
    ) -> None:
        """Send a value to rank `dst`, and return once it may be changed again.

        The value is an array, a plain value, a registered object or a tree of them; anything else
        is a `TypeError`. `tag` is from 0 to `2**63 - 1`. With `copy=False` its arrays are given
        away, and must not be used again; those from `tw.empty` can then change hands without a
        copy. A send that raises `tw.TimeoutError` never arrives.
        """
    def recv(
        self,
        src: _Pattern = ...,
        tag: _Pattern = 0,
        *,
        timeout: Timeout = ...,
        device: object = None,
        stream: object = None,
    ) -> Any:
        """Return the next message from rank `src` with this tag, newly allocated.

        `src` is by default `tw.ANY`, which `tag` may be too. `device` says where its arrays land:
        "cpu", "cuda", "cuda:1", a GPU's number, or a torch or CuPy device. It raises
        `tw.PeerLostError` once no rank that could send the message is left. After
        `tw.TimeoutError`, a late message goes to the next receive.
        """
    def recv_from(
        self,
        src: _Pattern = ...,
        tag: _Pattern = 0,
        *,
        timeout: Timeout = ...,
        device: object = None,
        stream: object = None,
    ) -> tuple[Any, Status]:
        """Like `recv`, but return the value and its `Status`, which has its source and tag."""
    def recv_into(
        self,
        out: object,
        src: _Pattern = ...,
        tag: _Pattern = 0,
        *,
        timeout: Timeout = ...,
        stream: object = None,
    ) -> Status:
        """Fill `out`, an array or a tree of them, with the next message, and return its `Status`.

        Arrays need the same dtype and shape, except that a flat one on either side fits any shape
        with as many elements. A message that does not fit raises `tw.MismatchError`; `out` is then
        untouched, and the message stays. A tree's plain leaves arrive in `status.value`.
        """
    def sendrecv(
        self,
        value: object,
        dst: SupportsIndex,
        src: _Pattern,
        tag: SupportsIndex = 0,
        *,
        timeout: Timeout = ...,
        copy: bool = True,
        device: object = None,
        stream: object = None,
    ) -> Any:
        """Send `value` to `dst` while receiving from `src`, and return what was received.

        Both use `tag`. If it raises, it may already have sent.
        """
    def probe(
        self, src: _Pattern = ..., tag: _Pattern = 0, *, timeout: Timeout = 0
    ) -> Status | None:
        """Return the `Status` of a waiting message, which stays, or `None` if there is none.

        It waits only if it is given a `timeout`.
        """
    def isend(
        self,
        value: object,
        dst: SupportsIndex,
        tag: SupportsIndex = 0,
        *,
        copy: bool = True,
        stream: object = None,
    ) -> Request[None]:
        """Start a `send`. Leave the value's arrays unchanged until the request is done."""
    def irecv(
        self,
        src: _Pattern = ...,
        tag: _Pattern = 0,
        *,
        device: object = None,
        stream: object = None,
    ) -> Request[Any]:
        """Start a `recv`. The request's result is the value."""
    def irecv_into(
        self, out: object, src: _Pattern = ..., tag: _Pattern = 0, *, stream: object = None
    ) -> Request[Status]:
        """Start a `recv_into`. Leave `out` alone until the request is done."""
    def barrier(self, *, timeout: Timeout = ...) -> None:
        """Return once every member has called it."""
    @overload
    def broadcast(
        self, value: None = None, root: int = 0, *, timeout: Timeout = ..., stream: object = None
    ) -> Any: ...
    @overload
    def broadcast(
        self, value: _T | None, root: int = 0, *, timeout: Timeout = ..., stream: object = None
    ) -> _T:
        """Return the root's `value` on every rank. The others' `value` is ignored.

        The root gets the very object that it passed.
        """
    def broadcast_into(
        self, x: _T, root: int = 0, *, timeout: Timeout = ..., stream: object = None
    ) -> _T:
        """Fill `x`, an array or a tree of them, with the root's, and return it.

        Plain leaves cannot be filled, so with those it returns the root's tree with the arrays of
        `x` in it.
        """
    def gather(
        self, value: _T, root: int = 0, *, timeout: Timeout = ..., stream: object = None
    ) -> list[_T] | None:
        """Return the list of every rank's `value` on the root, and `None` on the others."""
    def all_gather(self, value: _T, *, timeout: Timeout = ..., stream: object = None) -> list[_T]:
        """Return the list of every rank's `value`. They may differ in type and size."""
    def scatter(
        self,
        values: Sequence[Any] | None = None,
        root: int = 0,
        *,
        timeout: Timeout = ...,
        stream: object = None,
    ) -> Any:
        """Return the root's `values[rank]`. The others' `values` is ignored."""
    def all_to_all(
        self, values: Sequence[_T], *, timeout: Timeout = ..., stream: object = None
    ) -> list[_T]:
        """Send `values[r]` to each rank r, and return the list of what each sent to this one."""
    def all_reduce(
        self, x: _T, op: Op = "sum", *, timeout: Timeout = ..., stream: object = None
    ) -> _T:
        """Combine every rank's `x` in place, and return it. All ranks get the same bits.

        `op` is "sum", "prod", "min", "max", "mean", "and", "or" or "xor"; one that does not suit
        the dtype is a `ValueError`. `x` may also be a number, or a tree of arrays and numbers. Its
        arrays change in place, and the combined numbers are in the result.
        """
    def reduce(
        self,
        x: _T,
        root: int = 0,
        op: Op = "sum",
        *,
        timeout: Timeout = ...,
        stream: object = None,
    ) -> _T:
        """Combine every rank's array `x` in the root's, and return `x`. Only the root's changes."""
    def scan(
        self,
        x: _T,
        op: Op = "sum",
        exclusive: bool = False,
        *,
        timeout: Timeout = ...,
        stream: object = None,
    ) -> _T:
        """Combine the arrays `x` of ranks 0 to `rank` in this rank's, and return it.

        `exclusive` leaves out a rank's own, and gives rank 0 the op's identity.
        """
    def reduce_scatter(
        self, x: _T, op: Op = "sum", *, timeout: Timeout = ..., stream: object = None
    ) -> _T:
        """Combine every rank's array `x`, and return this rank's part of that in a new array.

        Axis 0 is split as by `np.array_split`. `x` is unchanged.
        """
    def gather_into(
        self, out: _T, x: object, root: int = 0, *, timeout: Timeout = ..., stream: object = None
    ) -> _T:
        """Put rank r's `x` in part r of the root's `out`. The others' `out` is ignored."""
    def all_gather_into(
        self, out: _T, x: object, *, timeout: Timeout = ..., stream: object = None
    ) -> _T:
        """Put rank r's `x` in part r of every rank's `out`."""
    def scatter_into(
        self, out: _T, x: object, root: int = 0, *, timeout: Timeout = ..., stream: object = None
    ) -> _T:
        """Put part r of the root's `x` in rank r's `out`. The others' `x` is ignored."""
    def all_to_all_into(
        self, out: _T, x: object, *, timeout: Timeout = ..., stream: object = None
    ) -> _T:
        """Put part r of rank s's `x` in part s of rank r's `out`."""
    def reduce_scatter_into(
        self,
        out: _T,
        x: object,
        op: Op = "sum",
        *,
        timeout: Timeout = ...,
        stream: object = None,
    ) -> _T:
        """Combine part r of every rank's `x` in rank r's `out`."""
    def ibarrier(self) -> Request[None]:
        """Start `barrier`, and return a request for its result."""
    def ibroadcast(
        self, value: object = None, root: int = 0, *, stream: object = None
    ) -> Request[Any]:
        """Start `broadcast`, and return a request for its result."""
    def ibroadcast_into(self, x: _T, root: int = 0, *, stream: object = None) -> Request[_T]:
        """Start `broadcast_into`, and return a request for its result."""
    def igather(
        self, value: _T, root: int = 0, *, stream: object = None
    ) -> Request[list[_T] | None]:
        """Start `gather`, and return a request for its result."""
    def iall_gather(self, value: _T, *, stream: object = None) -> Request[list[_T]]:
        """Start `all_gather`, and return a request for its result."""
    def iscatter(
        self, values: Sequence[Any] | None = None, root: int = 0, *, stream: object = None
    ) -> Request[Any]:
        """Start `scatter`, and return a request for its result."""
    def iall_to_all(self, values: Sequence[_T], *, stream: object = None) -> Request[list[_T]]:
        """Start `all_to_all`, and return a request for its result."""
    def iall_reduce(self, x: _T, op: Op = "sum", *, stream: object = None) -> Request[_T]:
        """Start `all_reduce`, and return a request for its result."""
    def ireduce(
        self, x: _T, root: int = 0, op: Op = "sum", *, stream: object = None
    ) -> Request[_T]:
        """Start `reduce`, and return a request for its result."""
    def iscan(
        self, x: _T, op: Op = "sum", exclusive: bool = False, *, stream: object = None
    ) -> Request[_T]:
        """Start `scan`, and return a request for its result."""
    def ireduce_scatter(self, x: _T, op: Op = "sum", *, stream: object = None) -> Request[_T]:
        """Start `reduce_scatter`, and return a request for its result."""
    def igather_into(
        self, out: _T, x: object, root: int = 0, *, stream: object = None
    ) -> Request[_T]:
        """Start `gather_into`, and return a request for its result."""
    def iall_gather_into(self, out: _T, x: object, *, stream: object = None) -> Request[_T]:
        """Start `all_gather_into`, and return a request for its result."""
    def iscatter_into(
        self, out: _T, x: object, root: int = 0, *, stream: object = None
    ) -> Request[_T]:
        """Start `scatter_into`, and return a request for its result."""
    def iall_to_all_into(self, out: _T, x: object, *, stream: object = None) -> Request[_T]:
        """Start `all_to_all_into`, and return a request for its result."""
    def ireduce_scatter_into(
        self, out: _T, x: object, op: Op = "sum", *, stream: object = None
    ) -> Request[_T]:
        """Start `reduce_scatter_into`, and return a request for its result."""
    def regroup(self, min_size: int = 1, *, timeout: Timeout = ...) -> Self:
        """Drop the lost ranks, admit newcomers, and return the communicator to go on with.

        Every live member calls it, in order with the collectives. If no rank is lost, no collective
        has failed and no newcomer waits, it returns this communicator. Otherwise this one and its
        groups are finished; in the new one the survivors keep their order, and newcomers come last.

        With fewer than `min_size` ranks it raises `tw.Error` on all. A timeout or Ctrl-C ends only
        the wait, and the next call returns the result. It is refused on a group and on a server.
        """
    def _run(
        self,
        plan: Plan,
        buffers: tuple[object, ...],
        timeout: Timeout = ...,
        stream: object = None,
    ) -> list[Any]:
        """Run a collective on the buffers that it reads and writes, and return its new values."""
    def _start(
        self,
        plan: Plan,
        buffers: tuple[object, ...],
        finish: Callable[[list[Any]], _T],
        stream: object = None,
    ) -> Request[_T]: ...
    def _set_fit(self, rule: Fit, discard_misfits: bool) -> None: ...
    def _set_version_bumps(self, receives: bool, collectives: bool) -> None: ...
    def _stop_receiving(self) -> None:
        """The part of `_close` that does not wait."""
    def _untold_disagreement(self) -> str: ...
    def _close(
        self, timeout: Timeout, alone: bool = False
    ) -> tuple[list[tuple[int, int]], list[int]]:
        """Return the (peer, tag) of each send given up, and the peers with bytes still to take.

        With `alone`, the world closes as a group would.
        """
    def _is_replaced(self) -> bool: ...
    def _is_closed(self) -> bool: ...
    def _membership(self) -> tuple[int, list[int]]:
        """Its context, and its members' ranks in the world. A star lists the server and itself."""
    def _lost(self) -> dict[int, str]:
        """Why each lost member was lost. A server leaves out the clients that it has forgotten."""
    def _pending(self) -> tuple[list[Pending], int]:
        """The first 1,000 operations of the whole engine, and how many there are."""
    def _unmatched(self, most: int = 1000) -> tuple[list[Unmatched], int]: ...
    def _traffic(self) -> tuple[dict[int, dict[str, int]], int]:
        """The counters by rank in the world, with -1 for the forgotten, and the budget in use."""
    def _waited(self) -> tuple[dict[int, int], int, int]:
        """Nanoseconds: blocked on each rank in the world, blocked at all, and since joining."""
    def _groups(self) -> dict[int, list[int]]:
        """The members of each group that this rank knows, by context."""
    def _trace(self, on: bool) -> tuple[bytes, list[str], int]:
        """Take the packed events, their calls and the number dropped. Go on recording or stop."""
    def _admission(self) -> Request[int]:
        """For a server's next new client. For a client itself, once its server knows of it."""
    def _clients(self) -> list[int]: ...
    def _occupancy(self) -> tuple[int, int]:
        """How many clients have links, and the bytes that wait from those that have gone."""
    def _discard_leftovers(self) -> int: ...
    def _disconnect(self, rank: int, reason: str) -> None: ...
    def _finish_regroups_barrier(self) -> bool:
        """Go on with one that a call has left. True if there was one, and it has been passed."""
    def _end_regrouping(self) -> None:
        """Its result has been taken, so the next `regroup` is a new call."""
    def _has_run_collectives(self) -> bool: ...
    def _begin_regroup(self) -> int:
        """Tell the others that this rank waits, and return the number of the call."""
    def _regroup_news(self, known: int) -> tuple[int, list[int], list[int], list[int], bool] | None:
        """Wait for a message or for news past `known`, and return None if it closes.

        The news is its number, the ranks that are lost, have not called, and have passed the
        barrier, and whether this one is expelled.
        """
    def _absentees(self) -> list[int]: ...
    def _replace_membership(self) -> None:
        """End the regroup with this group as the job, and finish all others."""

ADMISSION_CONTEXT: int
PUBLICATION_CONTEXT: int

@final
class Publication:
    """Keeps the newest version of a value. Dropping it ends it as a failure."""

    def __new__(cls, comm: Endpoint, name: str, /) -> Self: ...
    @property
    def version(self) -> int:
        """What the latest `publish` returned, or 0."""
    def publish(self, value: object, timeout: Timeout, stream: object) -> int | None:
        """Copy a value and return its version, or `None` if the publication has ended."""
    def end(self, failure: str | None) -> None:
        """End it: well with `None`, or else with the words for a failure."""

class News(NamedTuple):
    """What a `Subscription` knows.

    The versions that are known to be the `newest`, have `landed` and were `taken`. Whether the
    subscription `is_open` and `is_answered`, and whether a version `is_arriving`, with its
    `arrived_bytes`. Whether the publisher `has_ended` well or `is_lost`, and the words for its
    `failure`. `changes` is for `Subscription.change`.
    """

    changes: int
    newest: int  # It may lag, but exceeds `landed` whenever the publisher's version does.
    landed: int
    taken: int
    arrived_bytes: int
    is_arriving: bool
    is_open: bool
    is_answered: bool
    has_ended: bool  # without a failure
    is_lost: bool  # The publisher's rank has gone, and nothing is arriving from it.
    failure: str

@final
class Subscription:
    """Fetches a publication's versions. None of its calls waits for the publisher."""

    def __new__(cls, comm: Endpoint, src: SupportsIndex, name: str, /) -> Self: ...
    @property
    def version(self) -> int:
        """That of the value that was taken last, or 0."""
    def news(self) -> News:
        """What is known now."""
    def ask(self) -> None:
        """Fetch the newest version, unless one is on its way. MemoryError is about the last try."""
    def change(self, changes: int) -> Request[Any]:
        """A request that finishes once the news has another count of `changes`."""
    def take(self, device: object, stream: object) -> tuple[Any, ...]:
        """A tuple of the value that has landed, or `()` if there is none."""
    def take_into(self, out: object, stream: object) -> Status | None:
        """Fill `out` with the value that has landed. `None` if there is none."""
    def close(self) -> None:
        """Stop subscribing."""

def context_from(hash: int, for_star: bool, /) -> int:
    """A context for a group, which is neither the world's nor that of any collectives."""

@final
class Engine:
    def __init__(self, rank: int, size: int, budget: int, recycle_limit: int, /) -> None: ...
    @property
    def doorbell(self) -> int: ...
    @property
    def forked(self) -> bool: ...
    def become_server(
        self, max_message_bytes: int, max_backlog_bytes: int, cores: int, /
    ) -> None: ...
    def become_client(self, max_message_bytes: int, /) -> None: ...
    def attach_shm(
        self, peer: int, socket: int, memory: int, doorbell: int, pid: int, own_doorbell: int, /
    ) -> None:
        """Take over the descriptors. A `pid` of 0 turns cross-memory attach off.

        `own_doorbell` is what the peer rings, or -1 for the engine's.
        """
    def attach_area(self, peer: int, memory: int, /) -> None:
        """Map a rank's area, this rank's first. The descriptor stays the caller's."""
    def attach_tcp(
        self, peer: int, socket: int, host_timeout: float, unsent: bytes, tls: TlsSession | None, /
    ) -> None:
        """Take over the descriptor and the session. `unsent` goes out first, as it is."""
    def expect(self, peer: int, /) -> None:
        """Make room for a newcomer, which is then attached or dropped."""
    def drop(self, peer: int, because: str, expels: bool, /) -> None: ...
    def lost_peers(self) -> list[int]: ...
    def begin_after(self, regroups: int, /) -> None: ...
    def want_regroup(self, is_wanted: bool, /) -> None:
        """While it is wanted, a regroup is more than a barrier."""
    def end_regroup(self, has_passed: bool, /) -> None:
        """With the same members, either as though the barrier had been passed, or refused."""
    def set_crowded(self, crowded: bool, /) -> None: ...
    def start(self, crowded: bool, /) -> None: ...
    def stop(self) -> None:
        """For one that has no communicator to close."""

def load_openssl(file: bytes, /) -> str:
    """Returns its version, or raises `RuntimeError`. The first file that loads stays."""

@final
class TlsSession:
    """TLS 1.3 from a shared key, without I/O. Reading a failed one raises `ConnectionError`."""

    def __new__(
        cls, calls: bool, identity: bytes, key: bytes, records_per_key: int, /
    ) -> TlsSession: ...
    def shake_hands(self, data: bytes, /) -> bool:
        """True once both ends have proved the key. `data` must not pass a record's end."""
    def open(self, data: bytes, most: int, /) -> bytes:
        """Plain text, or nothing if it needs more. `data` is empty, or no longer than `wanted`."""
    def wanted(self) -> int:
        """After a call that needed more: how much to give it without passing a record's end."""
    def seal(self, data: bytes, /) -> None: ...
    def take_output(self) -> bytes:
        """The ciphertext that the other calls have made."""

@final
class ForeignWait:
    """A wait for requests that the core does not run. It lasts until `end`, or until freed."""

    def end(self) -> None: ...
    def has_ended(self) -> bool: ...
    def saw_sigint(self) -> bool: ...
    def withdraw(self, thread: int, /) -> bool:
        """Its requests, and what that thread is blocked on. True if its requests have finished."""

def foreign_wait(
    requests: Iterable[Request[Any]], token: int, relays_sigint: bool, /
) -> ForeignWait: ...
def await_sigint() -> None:
    """Return after each SIGINT that a `ForeignWait` relays, and sometimes without one."""

@final
class Notifier:
    """Holds numbers for a thread or an event loop that sleeps on a descriptor."""

    def fileno(self) -> int:
        """A descriptor that is readable while it holds any number."""
    def post(self, token: int, /) -> None:
        """Add a number. Any thread may."""
    def take(self) -> list[int]:
        """Remove and return all the numbers."""

class Stage(enum.Enum):
    NEW = 0
    RUNNING = 1
    ARRIVED = 2
    BROKEN = 3
    OVER = 4

EVERYTHING: int

@final
class Staged:
    """An operation with arrays on a GPU, as the thread that copies them sees it."""

    @property
    def stage(self) -> Stage: ...
    @property
    def arrived(self) -> int:
        """How many bytes of the payload have reached the mirrors."""
    @property
    def group(self) -> int:
        """The same for the collectives of one group, once they have started. Otherwise 0."""
    def watch(self, notifier: Notifier, token: int, /) -> None:
        """Post `token` whenever those two change."""
    def publish(self, nbytes: int, /) -> None:
        """The mirrors hold this much of the payload. A collective waits for `EVERYTHING`."""
    def finish(self) -> None:
        """Let it finish, if it was waiting for its upload."""
    def fail(self, reason: str, /) -> None: ...

class Fit(enum.Enum):
    """Which messages may fill a single array, for `set_fit`."""

    EXACT = 0
    """The same dtype and shape, or a flat array on either side. This is the default."""
    SAME_COUNT = 1
    """The same dtype and number of elements, or `uint8` on either side and as many bytes."""
    AT_MOST = 2
    """Any array with no more bytes than the buffer."""

class Action(enum.Enum):
    SEND = 0
    LEND = 1
    SEND_VALUE = 2
    SEND_HEAD = 3
    RECV = 4
    BORROW = 5
    RECV_VALUE = 6
    RECV_HEAD = 7
    WAIT = 8
    WAIT_NEAR = 9
    COPY = 10
    REDUCE = 11
    DIVIDE = 12

# The role of each of a plan's buffers, as one character, and the number of its scratch memory.
READ: str
WRITTEN: str
NEW: str
SCRATCH: int
# As a phase's repeats: until buffer 0, whose head the first phase has moved, is at its end.
WHOLE_PAYLOAD: int

@final
class Plan:
    def __new__(
        cls,
        call: str,
        roles: str,
        phases: Sequence[tuple[int, Sequence[tuple[Any, ...]]]],
        scratch_bytes: int = 0,
        dtype: str = "",
        op: str = "",
        in_place: tuple[Sequence[int], Sequence[int]] | None = None,
        near: Container[int] = (),
        phase_dtypes: Sequence[str] = (),
        contents: str = "",
    ) -> Plan:
        """`in_place` is a span of an input and one of an output that may be the same memory.

        `near` are the ranks on this host. `phase_dtypes` take the place of `dtype` in the first
        phases. `contents` are sorted lines, of which a mismatch quotes those that differ.
        """

def describe(x: object, writable: bool = False) -> tuple[str, tuple[int, ...], int]:
    """One array's dtype, shape and item size."""

_Outline: TypeAlias = tuple[str, Any, list[_Outline]]

def outline(description: bytes, /) -> _Outline:
    """Of a tree that is to be combined: its kind, a detail, and the outlines of its items.

    An "array" has what `describe` gives, an "object" its name, and a "dict" each key with the bytes
    that stand for it. A "list", which may be a tuple, a "number" and "none" have no detail.
    """

NUMPY_NUMBER: int
TORCH_NUMBER: int

def shared_array(library: int, dtype: str, itemsize: int, shape: object, /) -> Any:
    """None unless `shape` is an int or a tuple of ints, and an array can have it."""

def recycled_array(nbytes: int, /) -> Any: ...
def create_link_memory(ring_bytes: int, cells: int, /) -> int: ...
def create_area(nbytes: int, /) -> int: ...
def create_memory_file(label: str, /) -> int:
    """As `os.memfd_create`, which a Python built for an old glibc lacks, as conda-forge's does."""

def can_reach(pid: int, address: int, expected: bytes, /) -> bool:
    """Whether cross-memory attach finds `expected` at that address."""

def copy_routine() -> str: ...
def recycled_bytes() -> int: ...
