"""Trying each fast path between two real ranks, and finding the reason where one does not work."""

import ctypes
import errno
import importlib.metadata
import os
import platform
import re
import resource
import sysconfig
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

import tensorwire
from tensorwire import _core
from tensorwire._base import settings
from tensorwire._base.errors import Error
from tensorwire._bootstrap import linking
from tensorwire._bootstrap.net import tls
from tensorwire._comm.communicator import Communicator
from tensorwire._tools.launch.spawning import spawn
from tensorwire._values.allocation import empty

_TIMEOUT_SECONDS = 120
_PROBE_BYTES = 4 << 20
_OPTIONAL = ("torch", "jax", "cupy", "paddle", "ray", "redis", "safetensors")


@dataclass(frozen=True)
class Finding:
    """With "no", jobs run without it. With "broken", they do not run."""

    subject: str
    verdict: Literal["yes", "no", "broken", "note"]
    detail: str


_SINGLE_COPY = Finding(
    "single copy", "yes", "cross-memory attach copies large messages between processes"
)


def examine() -> Iterator[Finding]:
    yield _version()
    validity = _check_settings()
    yield validity
    if validity.verdict != "broken":
        local = _in_two_ranks("shared memory", _try_shared_memory, {})
        yield from local
        if _SINGLE_COPY in local and _yama_scope() == "1":
            yield from _in_two_ranks("Yama", _try_unadmitted, {settings.PTRACER.variable: "off"})
        yield from _in_two_ranks("TCP", _try_tcp, {settings.TRANSPORT.variable: "tcp"})
        yield from _check_encryption()
    yield _huge_pages()
    yield _vector_copy()
    yield Finding("cores", "note", f"{len(os.sched_getaffinity(0))} usable of {os.cpu_count()}")
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]  # A join raises the soft one.
    yield Finding("descriptors", "note", f"up to {limit}; a rank uses 2 for each local peer")
    yield Finding("packages", "note", ", ".join(_packages()))


def _version() -> Finding:
    python = f"Python {platform.python_version()}"
    if sysconfig.get_config_var("Py_GIL_DISABLED"):
        python += " (free-threaded, with the GIL turned on)"
    detail = f"tensorwire {tensorwire.__version__} on {python}, {platform.machine()}"
    return Finding("version", "note", detail)


def _check_settings() -> Finding:
    try:
        settings.check_all()
    except ValueError as error:
        return Finding("settings", "broken", str(error))
    if unknown := [
        f"{name} (did you mean {meant}?)" if meant else name
        for name, meant in settings.undeclared().items()
    ]:
        return Finding("settings", "note", f"unknown, and ignored: {', '.join(unknown)}")
    given = sorted(name for name in os.environ if name.startswith(settings.PREFIX))
    return Finding("settings", "yes", f"set: {', '.join(given)}" if given else "all are defaults")


def _in_two_ranks(
    subject: str, trial: Callable[[Communicator], list[Finding]], env: dict[str, str]
) -> list[Finding]:
    # Each rank would warn again of what the first finding says.
    env = env | dict.fromkeys(settings.undeclared(), "")
    try:
        return list(spawn(trial, 2, timeout=_TIMEOUT_SECONDS, env=env)[0])
    except Exception as error:
        return [Finding(subject, "broken", f"{type(error).__name__}: {error}")]


def _send_to_rank_0(comm: Communicator, handing_off: bool = False) -> None:
    expected = np.arange(_PROBE_BYTES // 4, dtype=np.int32)
    if comm.rank == 1:
        array = empty(expected.shape, np.int32) if handing_off else np.empty_like(expected)
        array[:] = expected
        comm.send(array, 0, copy=not handing_off)
    elif not np.array_equal(comm.recv(1), expected):
        raise RuntimeError("a message arrived with wrong bytes")
    comm.barrier()


def _try_tcp(comm: Communicator) -> list[Finding]:
    _send_to_rank_0(comm)
    return [Finding("TCP", "yes", "over loopback; `tensorwire bench` tests a link between hosts")]


def _check_encryption() -> list[Finding]:
    is_on = settings.ENCRYPT.read()
    try:
        version = tls.check_openssl()
    except Error as error:
        return [Finding("encryption", "broken" if is_on else "no", str(error))]
    env = {settings.TRANSPORT.variable: "tcp", settings.ENCRYPT.variable: "on"}
    (trial,) = _in_two_ranks("encryption", _try_tcp, env)
    if trial.verdict == "broken":
        return [Finding("encryption", "broken" if is_on else "no", trial.detail)]
    state = f"TENSORWIRE_ENCRYPT is {'on' if is_on else 'off'}"
    return [Finding("encryption", "yes", f"TLS 1.3 through {version}; {state}")]


def _try_shared_memory(comm: Communicator) -> list[Finding]:
    _send_to_rank_0(comm)
    if comm.transport(1 - comm.rank) != "shm":
        forced = settings.TRANSPORT.read() == "tcp"
        why = "TENSORWIRE_TRANSPORT is tcp" if forced else "no Unix socket joined the two ranks"
        return [Finding("shared memory", "no", f"{why}, so ranks on one host use TCP")]
    rings = Finding("shared memory", "yes", "between ranks on this host; /dev/shm is not used")
    return [rings, _try_cross_memory(comm), _try_handing_off(comm)]


def _try_handing_off(comm: Communicator) -> Finding:
    _send_to_rank_0(comm, handing_off=True)
    if comm.stats()["handed_off"]:
        return Finding("zero copy", "yes", "send(copy=False) hands over arrays from tw.empty")
    return Finding("zero copy", "no", "the receiver could not map the pages, and copied them")


def _reaches_memory(comm: Communicator) -> bool:
    return bool(comm._world.links and comm._world.links.reached)


def _try_cross_memory(comm: Communicator) -> Finding:
    subject, fallback = "single copy", "so large messages are copied twice, through shared memory"
    if not settings.CROSS_MEMORY.read():
        return Finding(subject, "no", f"TENSORWIRE_CROSS_MEMORY is off, {fallback}")
    probe = linking.new_probe()
    ours = (os.getpid(), probe.ctypes.data, probe.tobytes())
    pid, address, expected = comm.all_gather(ours)[1 - comm.rank]
    if _reaches_memory(comm):
        refusal = None
    elif linking.finds_probe(pid, address, expected):
        refusal = "the kernel gives the wrong process id for a socket's peer, as older gVisor does"
    else:
        refusal = _why_refused(pid, address)
    if refusals := [text for text in comm.all_gather(refusal) if text]:
        return Finding(subject, "no", f"{refusals[0]}, {fallback}")
    return _SINGLE_COPY


def _try_unadmitted(comm: Communicator) -> list[Finding]:
    """As under another launcher. Ranks with CAP_SYS_PTRACE, such as root's, need no admitting."""
    if all(comm.all_gather(_reaches_memory(comm))):
        return []
    detail = "under torchrun, mpirun or srun it blocks single copy unless TENSORWIRE_PTRACER=parent"
    return [Finding("Yama", "note", detail)]


def _read_memory(pid: int, address: int) -> int:
    """The error number of reading one byte with `process_vm_readv`, or 0."""
    byte, vector = ctypes.c_char(), ctypes.c_size_t * 2
    one, none = ctypes.c_ulong(1), ctypes.c_ulong(0)
    read = ctypes.CDLL(None, use_errno=True).process_vm_readv
    result = read(pid, vector(ctypes.addressof(byte), 1), one, vector(address, 1), one, none)
    return ctypes.get_errno() if result < 0 else 0


def _why_refused(pid: int, address: int) -> str:
    # No rule about tracing keeps a process from its own memory.
    own = ctypes.c_char()
    if code := _read_memory(os.getpid(), ctypes.addressof(own)):
        if re.search(r"^Seccomp:\s*2", _text_of("/proc/self/status"), re.M):
            return "a seccomp filter forbids process_vm_readv (in Docker: --cap-add SYS_PTRACE)"
        return f"the kernel does not offer process_vm_readv ({os.strerror(code)})"
    code = _read_memory(pid, address)
    scope = _yama_scope()
    if code == errno.EPERM and scope == "1" and settings.PTRACER.read() == "off":
        return "Yama forbids it (kernel.yama.ptrace_scope is 1, and TENSORWIRE_PTRACER is off)"
    if code == errno.EPERM and scope not in ("", "0", "1"):
        remedy = "0 allows it, and so does 1 with TENSORWIRE_PTRACER"
        return f"Yama forbids it (kernel.yama.ptrace_scope is {scope}; {remedy})"
    refusal = f"one rank may not read another's memory ({os.strerror(code)})"
    if code == errno.EPERM and scope == "1":  # Another rule, or else prctl is filtered.
        return f"{refusal}, although TENSORWIRE_PTRACER asks Yama to allow it"
    return refusal


def _yama_scope() -> str:
    return _text_of("/proc/sys/kernel/yama/ptrace_scope")


def _huge_pages() -> Finding:
    mode = re.search(r"\[(\w+)\]", _text_of("/sys/kernel/mm/transparent_hugepage/enabled"))
    if mode and mode[1] != "never":
        return Finding("huge pages", "yes", f"transparent huge pages are set to {mode[1]}")
    state = "set to never" if mode else "not available"
    detail = f"transparent huge pages are {state}, so a large recv takes more page faults"
    return Finding("huge pages", "no", detail)


def _vector_copy() -> Finding:
    if (routine := _core.copy_routine()) != "memcpy":
        return Finding("vector copy", "yes", f"large copies use {routine}")
    return Finding("vector copy", "no", "the processor has no AVX2, so large copies use memcpy")


def _packages() -> Iterator[str]:
    providers = importlib.metadata.packages_distributions()
    yield f"numpy {np.__version__}"
    for package in _OPTIONAL:
        if package in providers:
            yield f"{package} {importlib.metadata.version(providers[package][0])}"


def _text_of(path: str) -> str:
    try:
        return Path(path).read_text(errors="replace").strip()
    except OSError:
        return ""
