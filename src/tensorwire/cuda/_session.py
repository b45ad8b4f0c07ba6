"""The life of an NCCL communicator: making it, watching it, and ending it without a hang."""

import contextlib
import importlib
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from functools import partial
from typing import Any

import tensorwire as tw
from tensorwire import lowlevel
from tensorwire.lowlevel import Daemon, Deadline, Gpu, GpuLibrary, allocating, despite_shortage

# A method of CuPy's communicator, and its arguments, of which the last is the stream.
Call = tuple[str, tuple[int, ...]]

CUPY = GpuLibrary.named("cupy")

_WATCH_SECONDS = 0.05
_CALL_SECONDS = 5.0  # A call that only enqueues and takes longer is stuck behind full queues.
_PER_THREAD_STREAM = 2  # cudaStreamPerThread


def load_nccl() -> Any:
    """CuPy's binding, or an error that says what is missing."""
    try:
        importlib.import_module("cupy")
    except ImportError as error:
        raise ImportError(
            "NCCL needs CuPy: pip install cupy-cuda12x, or cupy-cuda13x for CUDA 13 "
            f"(importing it said: {str(error).strip()})",
            name="cupy",
        ) from None
    if CUPY.gpu_count() == 0:
        raise tw.Error(
            "NCCL needs a GPU, and CuPy finds none. Check the driver and CUDA_VISIBLE_DEVICES."
        )
    nccl = importlib.import_module("cupy.cuda.nccl")
    if not nccl.available:
        raise ImportError(
            "CuPy cannot load the NCCL library: pip install nvidia-nccl-cu12, "
            "or nvidia-nccl-cu13 for CUDA 13",
            name="cupy.cuda.nccl",
        )
    return nccl


class _NoThreadError(MemoryError):
    """Nothing has reached NCCL, so the call can be repeated."""


class Session:
    def __init__(self, nccl: Any, comm: tw.Communicator, device: int) -> None:
        self._nccl, self._device = nccl, device
        self._failure: Callable[[], tw.Error] | None = None
        self._first_lost: tuple[int, str] | None = None
        self._calling, self._ending = lowlevel.new_lock(), lowlevel.new_lock()
        self._letting_go = lowlevel.new_lock()
        self._unwatched = allocating(threading.Event)
        self._streams: dict[int, tuple[Gpu, Any]] = {}
        self._kept: deque[tuple[Callable[[], bool], object]] = deque()
        self._kept_for_graphs: list[object] = []
        self._connected: set[tuple[object, ...]] = set()
        self._connecting: Future[Any] | None = None  # The latest call on a thread of its own.
        self._watcher = Daemon("tensorwire-nccl", self._watch)
        self._members = comm.group(range(comm.size), "nccl")
        try:
            self._handle = allocating(self._connect)
        except BaseException:
            self._leave()
            raise
        try:
            self._watcher.start()
        except (MemoryError, RuntimeError) as error:
            self._end(self._error(error), self._handle.abort)
            raise
        self._unregister = lowlevel.close_before(comm, self.close)

    def _use_device(self) -> None:
        importlib.import_module("cupy.cuda").Device(self._device).use()

    def _aside(self, function: Callable[..., Any], *arguments: object) -> Future[Any]:
        """Call it on a thread that can be left behind."""

        def run() -> None:
            try:
                self._use_device()
                outcome.set_result(function(*arguments))
            except Exception as error:
                outcome.set_exception(error)

        thread = None
        try:
            thread = Daemon("tensorwire-nccl-start", run)
            outcome: Future[Any] = allocating(Future)
            self._connecting = outcome  # First, since Ctrl-C may come while the thread starts.
            thread.start()
        except (MemoryError, RuntimeError) as error:
            if thread is not None and not thread.withdraw():
                raise
            self._connecting = None
            raise _NoThreadError(f"there is no memory or thread to call NCCL: {error}") from error
        return outcome

    def _connect(self) -> Any:
        """On another thread, since NCCL would wait for ever for a member that has died."""
        members = self._members
        ours = self._nccl.get_unique_id() if members.rank == 0 else None
        # Unlike a broadcast, this also waits until every member has come this far.
        unique_id = members.all_gather(ours)[0]
        made = self._aside(self._nccl.NcclCommunicator, members.size, unique_id, members.rank)
        deadline = Deadline(members.timeout)
        while not wait([made], _WATCH_SECONDS).done:
            if loss := self._loss():
                raise loss()
            if deadline.has_passed():
                raise tw.TimeoutError(f"NCCL did not start within {members.timeout:g} s")
        if error := made.exception():
            raise tw.Error(
                f"NCCL could not start on rank {members.rank}: {error}. It refuses ranks that "
                "share a GPU, and ranks with different major versions of CuPy. NCCL_DEBUG=WARN "
                "makes it say more."
            ) from error
        return made.result()

    def _loss(self) -> Callable[[], tw.Error] | None:
        for rank, why in lowlevel.loss_reasons(self._members).items():
            try:  # It may have left only because of another, which it then named.
                self._first_lost = self._first_lost or self._members.recv(rank, timeout=0)
            except tw.Error:
                self._first_lost = self._first_lost or (rank, why)
        if self._first_lost is None:
            return None
        rank, why = self._first_lost
        text = f"NCCL was aborted on rank {self._members.rank}: rank {rank} was lost ({why})"
        return lambda: tw.PeerLostError(text, rank)

    def _leave(self) -> None:
        """The other members see that as a loss, and abort as well."""
        members = self._members
        for peer in range(members.size) if self._first_lost else ():
            with contextlib.suppress(tw.Error, MemoryError):
                members.send(self._first_lost, peer, timeout=0)
        lowlevel.close_after_failure(members)

    def _error(self, error: BaseException) -> Callable[[], tw.Error]:
        # CuPy raises a KeyError for a result that is newer than its table of names.
        cause = f"NCCL's result {error}" if isinstance(error, KeyError) else error
        cause = str(cause) or type(error).__name__
        text = f"NCCL was aborted on rank {self._members.rank}, after this error: {cause}"
        return lambda: tw.Error(text)

    def _watch(self) -> None:
        despite_shortage(self._use_device)
        failure = despite_shortage(self._await_failure)
        if failure and self._end(failure, self._handle.abort):
            # The program may only ever wait on its streams, which now go on as if all was well.
            text = f"{failure()}. What it had still to receive is undefined."
            warnings.warn(text, RuntimeWarning, stacklevel=1)

    def _await_failure(self) -> Callable[[], tw.Error] | None:
        while not allocating(self._unwatched.wait, _WATCH_SECONDS):
            try:
                self._handle.check_async_error()
                if lowlevel.relax_capture_for_good():
                    self._let_go()
                if failure := self._loss():
                    return failure
            except (RuntimeError, KeyError) as error:
                return self._loss() or self._error(error)
        return None

    def _end(self, failure: Callable[[], tw.Error], free: Callable[[], None]) -> bool:
        """True for the one caller that ended it."""
        if not self._ending.acquire(blocking=False):
            return False
        self._failure = failure
        despite_shortage(self._stop_watching)
        try:
            self._free_when_unused(free)
        finally:
            self._leave()
        return True

    def _free_when_unused(self, free: Callable[[], None]) -> None:
        """NCCL forbids an abort while a thread is inside it. No call enters after a failure."""
        deadline = Deadline(_CALL_SECONDS)
        while self._calling.locked():
            if (call := self._connecting) is not None and not call.done():
                call.add_done_callback(lambda _: self._free_when_unused(free))
                return
            if deadline.has_passed():
                break  # That thread is the user's, and nothing else will ever release it.
            time.sleep(1e-3)
        free()

    def _stop_watching(self) -> None:
        self._unwatched.set()
        if self._watcher.is_alive() and threading.current_thread() is not self._watcher:
            self._watcher.join()

    def check(self) -> None:
        if self._failure is not None:
            raise self._failure()

    def issue(self, calls: Sequence[Call]) -> None:
        """Enqueue the calls, as one group if there are several."""
        try:
            if self._connected.issuperset(map(_connection, calls)):
                self._enter(calls)
            else:
                allocating(self._issue_first, calls)
        except (self._nccl.NcclError, KeyError) as error:
            failure = self._loss() or self._error(error)
            self._end(failure, self._handle.abort)
            raise (self._failure or failure)() from error
        except _NoThreadError as error:
            raise MemoryError(*error.args) from None
        except BaseException as error:  # A signal's handler may raise anything.
            # Nobody can tell how many of the calls NCCL has, so later ones could pair up wrongly.
            self._end(self._error(error), self._handle.abort)
            raise
        self.check()

    def _issue_first(self, calls: Sequence[Call]) -> None:
        """These may block until the peers call too, and a thread inside NCCL hears of nothing."""
        self.check()
        if any(arguments[-1] == _PER_THREAD_STREAM for _, arguments in calls):
            return self._enter(calls)
        call = self._aside(self._enter, calls)
        seconds = self._members.timeout
        deadline = Deadline(seconds)
        while not wait([call], _WATCH_SECONDS).done:
            self.check()
            if deadline.has_passed():
                text = (
                    f"NCCL was aborted on rank {self._members.rank}: a first {calls[0][0]} timed "
                    f"out after {seconds:g} s, waiting for the other side to call too"
                )
                self._end(partial(tw.TimeoutError, text), self._handle.abort)
        call.result()
        self._connected.update(map(_connection, calls))

    def _enter(self, calls: Sequence[Call]) -> None:
        with self._calling:
            if self._failure is not None:
                pass
            elif len(calls) == 1:
                getattr(self._handle, calls[0][0])(*calls[0][1])
            else:
                self._issue_as_group(calls)

    def _issue_as_group(self, calls: Sequence[Call]) -> None:
        self._nccl.groupStart()
        try:
            for method, arguments in calls:
                getattr(self._handle, method)(*arguments)
        finally:
            self._nccl.groupEnd()

    def note_stream(self, handle: int, gpu: Gpu, stream: Any) -> None:
        self._streams[handle] = gpu, stream

    def keep_for_a_graph(self, arrays: object) -> None:
        """A captured call runs whenever its graph is launched, which only closing ends."""
        self._kept_for_graphs.append(arrays)

    def keep(self, is_done: Callable[[], bool], arrays: object) -> None:
        """Hold arrays until a stream that their allocator knows nothing of is through with them."""
        if self._kept:
            with lowlevel.relaxed_capture():
                self._let_go()
        self._kept.append((is_done, arrays))

    def _let_go(self) -> None:
        with self._letting_go:
            self._drop_finished()

    def _drop_finished(self) -> None:
        while self._kept and self._kept[0][0]():
            self._kept.popleft()

    def synchronize(self, seconds: float | None) -> None:
        self.check()
        if any(map(lowlevel.is_capturing, [*self._streams])):
            raise tw.Error("cannot wait for a stream while it is capturing a CUDA graph")
        with lowlevel.relaxed_capture():
            self._wait_for_streams(seconds)
        self.check()  # An abort also ends the work.

    def _wait_for_streams(self, seconds: float | None) -> None:
        marks = [gpu.mark(stream) for gpu, stream in [*self._streams.values()]]
        marks += [is_done for is_done, _ in self._kept.copy()]
        deadline = Deadline(seconds)
        while marks:
            if marks[-1]():
                marks.pop()
                continue
            self.check()
            if deadline.has_passed():
                raise tw.TimeoutError(
                    f"rank {self._members.rank} timed out after {seconds:g} s, waiting for the "
                    "streams that have NCCL calls on them. The calls are still running."
                )
            deadline.pause(1e-3)

    def barrier(self, seconds: float | None) -> None:
        self.synchronize(seconds)
        self._members.barrier(timeout=seconds)

    def close(self, after_exception: bool) -> None:
        free = self._handle.abort
        try:
            if not after_exception and self._failure is None and self._finish_together():
                free = self._handle.destroy
        finally:
            self._end(lambda: tw.ClosedError("the NCCL communicator is closed"), free)
            self._stop_watching()
            self._unregister()

    def _finish_together(self) -> bool:
        """A member that left before the others had finished would make them abort."""
        try:
            self.synchronize(self._members.timeout)
        except tw.TimeoutError as error:
            warnings.warn(f"closing aborts NCCL: {error}", RuntimeWarning, stacklevel=4)
            return False
        except tw.Error:
            return False
        self._stop_watching()
        try:
            self._members.all_gather(None)  # Not a barrier, which could meet one of the user's.
        except tw.Error:
            return False
        return True


def _connection(call: Call) -> tuple[object, ...]:
    """NCCL connects a peer, or an algorithm, on first use. It picks the algorithm by size."""
    method, arguments = call
    if method in ("send", "recv"):
        return method, arguments[3]
    return method, arguments[2].bit_length(), arguments[3:-1]
