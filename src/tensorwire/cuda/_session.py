"""The life of an NCCL communicator: making it, watching it, and ending it without a hang."""

import contextlib
import importlib
import math
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from typing import Any

from tensorwire import _errors, _lifetime
from tensorwire._arrays import gpus
from tensorwire._arrays.library import Library
from tensorwire._communicator import Communicator

Call = tuple[str, tuple[int, ...]]  # A method of CuPy's communicator, and its arguments.

_WATCH_SECONDS = 0.05
_CALL_SECONDS = 1.0  # A call that takes longer is blocked, and only an abort ends it.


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
    if gpus.count(Library.CUPY) == 0:
        raise _errors.Error(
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


class Session:
    def __init__(self, nccl: Any, comm: Communicator, device: int) -> None:
        self._nccl, self._device = nccl, device
        self._members = comm.group(range(comm.size), "nccl")
        self._failure: Callable[[], _errors.Error] | None = None
        self._first_lost: tuple[int, str] | None = None
        self._calling, self._ending = threading.Lock(), threading.Lock()
        self._letting_go = threading.Lock()
        self._unwatched = threading.Event()
        self._streams: dict[int, tuple[gpus.Gpu, Any]] = {}
        self._kept: deque[tuple[gpus.IsDone, object]] = deque()
        try:
            self._handle = self._connect()
        except BaseException:
            self._leave()
            raise
        self._watcher = threading.Thread(target=self._watch, name="tensorwire-nccl", daemon=True)
        self._watcher.start()
        _lifetime.close_before(comm._world, self.close)

    def _use_device(self) -> None:
        importlib.import_module("cupy.cuda").Device(self._device).use()

    def _connect(self) -> Any:
        """On another thread, since NCCL would wait for ever for a member that has died."""
        members = self._members
        ours = self._nccl.get_unique_id() if members.rank == 0 else None
        # Unlike a broadcast, this also waits until every member has come this far.
        unique_id = members.all_gather(ours)[0]
        made: Future[Any] = Future()

        def make() -> None:
            try:
                self._use_device()
                made.set_result(self._nccl.NcclCommunicator(members.size, unique_id, members.rank))
            except Exception as error:
                made.set_exception(error)

        threading.Thread(target=make, name="tensorwire-nccl-start", daemon=True).start()
        deadline = _deadline(members.timeout)
        while not wait([made], _WATCH_SECONDS).done:
            if loss := self._loss():
                raise loss()
            if time.monotonic() > deadline:
                raise _errors.TimeoutError(f"NCCL did not start within {members.timeout:g} s")
        if error := made.exception():
            raise _errors.Error(
                f"NCCL could not start on rank {members.rank}: {error}. It refuses ranks that "
                "share a GPU, and ranks with different major versions of CuPy. NCCL_DEBUG=WARN "
                "makes it say more."
            ) from error
        return made.result()

    def _loss(self) -> Callable[[], _errors.Error] | None:
        for rank, why in self._members._lost().items():
            try:  # It may have left only because of another, which it then named.
                self._first_lost = self._first_lost or self._members.recv(rank, timeout=0)
            except _errors.Error:
                self._first_lost = self._first_lost or (rank, why)
        if self._first_lost is None:
            return None
        rank, why = self._first_lost
        text = f"NCCL was aborted on rank {self._members.rank}: rank {rank} was lost ({why})"
        return lambda: _errors.PeerLostError(text, rank)

    def _leave(self) -> None:
        """The other members see that as a loss, and abort as well."""
        members = self._members
        for peer in range(members.size) if self._first_lost else ():
            with contextlib.suppress(_errors.Error):
                members.send(self._first_lost, peer, timeout=0)
        members._shut(after_exception=True)

    def _error(self, error: Exception) -> Callable[[], _errors.Error]:
        # CuPy raises a KeyError for a result that is newer than its table of names.
        cause = f"NCCL's result {error}" if isinstance(error, KeyError) else error
        text = f"NCCL was aborted on rank {self._members.rank}, after this error: {cause}"
        return lambda: _errors.Error(text)

    def _watch(self) -> None:
        self._use_device()
        while not self._unwatched.wait(_WATCH_SECONDS):
            try:
                self._handle.check_async_error()
                self._let_go()
                failure = self._loss()
            except (RuntimeError, KeyError) as error:
                failure = self._loss() or self._error(error)
            if failure and self._end(failure, self._handle.abort):
                # The program may only ever wait on its streams, which now go on as if all was well.
                text = f"{failure()}. What it had still to receive is undefined."
                warnings.warn(text, RuntimeWarning, stacklevel=1)

    def _end(self, failure: Callable[[], _errors.Error], free: Callable[[], None]) -> bool:
        """True for the one caller that ended it."""
        if not self._ending.acquire(blocking=False):
            return False
        self._failure = failure
        self._stop_watching()
        if self._calling.acquire(timeout=_CALL_SECONDS):
            self._calling.release()
        free()
        self._leave()
        return True

    def _stop_watching(self) -> None:
        self._unwatched.set()
        if threading.current_thread() is not self._watcher:
            self._watcher.join()

    def check(self) -> None:
        if self._failure is not None:
            raise self._failure()

    def issue(self, calls: Sequence[Call]) -> None:
        """Enqueue the calls, as one group if there are several."""
        try:
            with self._calling:
                if self._failure is not None:
                    pass
                elif len(calls) == 1:
                    getattr(self._handle, calls[0][0])(*calls[0][1])
                else:
                    self._issue_as_group(calls)
        except (self._nccl.NcclError, KeyError) as error:
            failure = self._loss() or self._error(error)
            self._end(failure, self._handle.abort)
            raise (self._failure or failure)() from error
        self.check()

    def _issue_as_group(self, calls: Sequence[Call]) -> None:
        self._nccl.groupStart()
        try:
            for method, arguments in calls:
                getattr(self._handle, method)(*arguments)
        finally:
            self._nccl.groupEnd()

    def note_stream(self, handle: int, gpu: gpus.Gpu, stream: Any) -> None:
        self._streams[handle] = gpu, stream

    def keep(self, is_done: gpus.IsDone, arrays: object) -> None:
        """Hold arrays until a stream that their allocator knows nothing of is through with them."""
        self._let_go()
        self._kept.append((is_done, arrays))

    def _let_go(self) -> None:
        with self._letting_go:
            while self._kept and self._kept[0][0]():
                self._kept.popleft()

    def synchronize(self, seconds: float | None) -> None:
        self.check()
        marks = [gpu.mark(stream) for gpu, stream in [*self._streams.values()]]
        marks += [is_done for is_done, _ in self._kept.copy()]
        began, deadline = time.monotonic(), _deadline(seconds)
        while marks:
            if marks[-1]():
                marks.pop()
                continue
            self.check()
            if (now := time.monotonic()) > deadline:
                raise _errors.TimeoutError(
                    f"rank {self._members.rank} timed out after {seconds:g} s, waiting for the "
                    "streams that have NCCL calls on them. The calls are still running."
                )
            time.sleep(min((now - began) / 8, 1e-3))
        self.check()  # An abort also ends the work.

    def barrier(self, seconds: float | None) -> None:
        self.synchronize(seconds)
        self._members.barrier(timeout=seconds)

    def close(self, after_exception: bool) -> None:
        free = self._handle.abort
        try:
            if not after_exception and self._failure is None and self._finish_together():
                free = self._handle.destroy
        finally:
            self._end(lambda: _errors.ClosedError("the NCCL communicator is closed"), free)
            self._stop_watching()
            _lifetime.forget_dependent(self.close)

    def _finish_together(self) -> bool:
        """A member that left before the others had finished would make them abort."""
        try:
            self.synchronize(self._members.timeout)
        except _errors.TimeoutError as error:
            warnings.warn(f"closing aborts NCCL: {error}", RuntimeWarning, stacklevel=4)
            return False
        except _errors.Error:
            return False
        self._stop_watching()
        try:
            self._members.all_gather(None)  # Not a barrier, which could meet one of the user's.
        except _errors.Error:
            return False
        return True


def _deadline(seconds: float | None) -> float:
    return math.inf if seconds is None else time.monotonic() + seconds
