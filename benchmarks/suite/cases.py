"""What is compared with what, at which sizes, and the target for each."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from benchmarks.suite import needs
from benchmarks.suite.contenders import (
    ALONE,
    BACKEND,
    COMPAT_PYGLOO,
    GLOO,
    MPIS,
    NO_ATTACH,
    OPEN_MPI_TCP,
    OVER_TCP,
    PYGLOO,
    TENSORWIRE,
    UNCONFINED,
    Contender,
)
from tensorwire.codecs import Cast, Quantize, TopK

KIB, MIB = 1 << 10, 1 << 20


@dataclass(frozen=True)
class Entry:
    """A contender at a workload, which is named as `module.function` in `workloads`."""

    label: str
    contender: Contender
    workload: str
    options: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Case:
    summary: str
    sizes: tuple[int, ...]
    ours: Entry
    rivals: tuple[Entry, ...] = ()
    # Shown beside the rivals, but not part of the ratio.
    context: tuple[Entry, ...] = ()
    # The most that our figure may be: over the best rival's, or by itself.
    ratio: float | None = None
    limit: float | None = None
    judged_from: int = 0
    # Options for the entries that do not set them. Each form has its own rows.
    forms: tuple[dict[str, Any], ...] = ({},)
    unit: str = "seconds"
    aside: str = ""  # shown after each median: its "rate", or the "worst" sample
    counts: bool = False  # whether the sizes are numbers of messages, not bytes
    ranks: int = 2
    rounds: int = 7
    once: bool = False  # a single trial, with no warm-up
    fresh: bool = False  # each trial in new processes, where none has left memory to reuse
    needs: Callable[[], str | None] = field(default=lambda: None)


def _entry(contender: Contender, workload: str, label: str = "", **options: Any) -> Entry:
    return Entry(label or contender.name, contender, workload, options)


def _race(
    workload: str, ours: Contender = TENSORWIRE, peers: Iterable[Contender] = MPIS, **options: Any
) -> dict[str, Any]:
    """Every contender does the same."""
    rivals = tuple(_entry(peer, workload, **options) for peer in peers)
    return {"ours": _entry(ours, workload, **options), "rivals": rivals}


def _variant(ours: Entry, label: str, **changed: Any) -> dict[str, Any]:
    """We are compared with ourselves, doing it another way."""
    return {"ours": ours, "rivals": (replace(ours, label=label, options=ours.options | changed),)}


def _against_gloo(workload: str, **options: Any) -> dict[str, Any]:
    return _race(workload, BACKEND, [GLOO], **options)


def _each(option: str, *values: Any) -> tuple[dict[str, Any], ...]:
    return tuple({option: value} for value in values)


_PING_PONG = "transfers.ping_pong"
_SMALL = (8, KIB)
_BULK = (64 * KIB, 300_000, MIB, 5_000_000, 16 * MIB, 256 * MIB)
_SOME_BULK = (64 * KIB, MIB, 16 * MIB)
_PATHS = {"": TENSORWIRE, "-no-attach": NO_ATTACH, "-tcp": OVER_TCP}

BY_DEFAULT: dict[str, Case] = {
    "small": Case("Half a round trip, NumPy", _SMALL, **_race(_PING_PONG), ratio=0.5),
    "small-torch": Case(
        "Half a round trip, torch", _SMALL, **_race(_PING_PONG, kind="torch"), ratio=0.15
    ),
    "rate": Case("One of 64 messages in flight", (8,), **_race("transfers.rate"), ratio=0.5),
    "bulk": Case("Half a round trip", _BULK, **_race(_PING_PONG), ratio=1),
    "bulk-used": Case(
        "Half a round trip, with the data changed at each hop",
        _BULK[:-1],
        **_race("transfers.ping_pong_with_use"),
        ratio=1,
    ),
    "bulk-no-attach": Case(
        "Half a round trip; we alone go without cross-memory attach",
        (*_SOME_BULK, 256 * MIB),
        **_race(_PING_PONG, NO_ATTACH),
        ratio=2,
    ),
    "bulk-shared": Case(
        "Half a round trip of ordinary sends between arrays from tw.empty",
        _SOME_BULK,
        **_variant(_entry(TENSORWIRE, _PING_PONG, shared=True), "np.empty", shared=False),
    ),
    "hand-off": Case(
        "Half a round trip with copy=False; the peers copy",
        (MIB, 256 * MIB),
        _entry(TENSORWIRE, "features.hand_off"),
        _race(_PING_PONG)["rivals"],
        ratio=0.005,
        judged_from=256 * MIB,
    ),
    "allocating-recv": Case(
        "One message of a stream taken by recv",
        (64 * KIB, 300_000, MIB, 16 * MIB, 64 * MIB),
        **_variant(
            _entry(TENSORWIRE, "features.stream", allocating=True), "recv_into", allocating=False
        ),
        ratio=1.25,
    ),
    "tree": Case(
        "Half a round trip of a dict of 64 arrays of this size; the peers use pickle 5",
        (KIB, 256 * KIB),
        **_race("transfers.tree"),
        ratio=0.33,
    ),
    **{
        f"strided-{layout}": Case(
            f"A send of {view} and its receipt",
            (4 * KIB, *_SOME_BULK),
            **_variant(
                _entry(TENSORWIRE, "features.strided", layout=layout, by_hand=False),
                "made contiguous first",
                by_hand=True,
            ),
            ratio=1,
        )
        for layout, view in {
            "columns": "x[:, :half]",
            "alternate": "x[:, ::2]",
            "transposed": "x.T",
        }.items()
    },
    "tcp": Case(
        "Half a round trip over loopback TCP",
        (8, *_SOME_BULK),
        **_race(_PING_PONG, OVER_TCP, [OPEN_MPI_TCP]),
        ratio=1,
    ),
    **{
        f"behind-large{suffix}": Case(
            "A small round trip while a message of this size is arriving on another tag",
            (256 * MIB,),
            **_variant(
                _entry(contender, "features.behind_large", measured="small"),
                "the large message",
                measured="large",
            ),
            ratio=0.5,
        )
        for suffix, contender in _PATHS.items()
    },
    **{
        f"overlap{suffix}": Case(
            "An isend's arrival while its sender runs Python; 2 s means that it made no progress",
            (64 * MIB,),
            **_variant(
                _entry(contender, "features.overlap", computing=True),
                "sender waiting",
                computing=False,
            ),
            limit=1.0,
        )
        for suffix, contender in _PATHS.items()
    },
    **{
        f"growth-{of}": Case(
            f"One message among this many {what} with distinct tags",
            (1_000, 10_000, 100_000),
            **_variant(_entry(TENSORWIRE, "features.backlog", of=of), "among 100", count=100),
            ratio=2,
            counts=True,
        )
        for of, what in {"receives": "posted receives", "messages": "unmatched messages"}.items()
    },
    "all-reduce": Case(
        "A sum in place", (KIB, 64 * KIB, MIB, 25 * MIB), **_race("transfers.all_reduce"), ratio=1
    ),
    "backend-small": Case(
        "Half a round trip of dist.send and dist.recv",
        _SMALL,
        **_against_gloo(_PING_PONG, kind="torch"),
        ratio=0.07,
    ),
    "backend-bulk": Case(
        "Half a round trip of dist.send and dist.recv",
        (64 * KIB, MIB, 64 * MIB),
        **_against_gloo(_PING_PONG, kind="torch"),
        ratio=0.25,
    ),
    "backend-all-reduce": Case(
        "dist.all_reduce",
        (KIB, MIB, 25 * MIB),
        **_against_gloo("transfers.all_reduce", kind="torch"),
        ratio=0.25,
    ),
    "pipeline": Case(
        "A two-stage step of 16 micro-batches of this size, with dist.send and dist.recv",
        (4 * KIB,),
        **_against_gloo("training.pipeline", scheduled=False),
    ),
    "pipeline-1f1b": Case(
        "The same step under torch's Schedule1F1B",
        (4 * KIB,),
        **_against_gloo("training.pipeline", scheduled=True),
    ),
    "ddp": Case(
        "A DDP step of six layers with this many bytes of parameters",
        (400_000, 25 * MIB),
        **_against_gloo("training.ddp"),
    ),
    "sweep": Case(
        "Half a round trip at every size, for the plot",
        (8, 64, 512, *(4**power * KIB for power in range(1, 10))),
        **_race(_PING_PONG),
        context=(
            _entry(GLOO, _PING_PONG, kind="torch"),
            _entry(TENSORWIRE, "transfers.memcpy", "memcpy"),
        ),
    ),
    **{
        f"memory{suffix}": Case(
            f"Peak memory that a transfer of {what} adds to a rank",
            (256 * MIB,),
            _entry(contender, "resources.added_memory", shape=shape),
            limit=16 * MIB,
            unit="bytes",
            once=True,
            fresh=True,
        )
        for suffix, contender, shape, what in [
            *((suffix, contender, "array", "an array") for suffix, contender in _PATHS.items()),
            ("-tree", TENSORWIRE, "tree", "a dict of 16 arrays"),
            ("-strided", TENSORWIRE, "strided", "a strided array"),
        ]
    },
    "memory-kept": Case(
        "Memory still held 5 s after eight received arrays were dropped",
        (32 * MIB,),
        _entry(TENSORWIRE, "resources.kept_memory"),
        limit=16 * MIB,
        unit="bytes",
        once=True,
        fresh=True,
    ),
    "crowded": Case(
        "One hop in a ring of 8 ranks", (KIB,), **_race("transfers.ring"), ratio=1, ranks=8
    ),
    "idle": Case(
        "The share of a core that one of 8 ranks uses while blocked for 1 s",
        (8,),
        **_race("resources.idle_processor"),
        limit=0.01,
        unit="share",
        ranks=8,
        once=True,
    ),
    **{
        name: Case(
            f"From when the last of 64 ranks {event} until all have joined",
            (0,),
            _entry(TENSORWIRE, "resources.joining", since=since),
            limit=5.0,
            ranks=64,
            once=True,
        )
        for name, since, event in [
            ("join-64", "call", "calls tw.init"),
            ("start-64", "start", "is forked, before Python's imports,"),
        ]
    },
    "memory-64": Case(
        "Our resident memory in one of 64 idle ranks, after 8 all-gathers of this size",
        (16 * KIB,),
        _entry(TENSORWIRE, "resources.idle_memory"),
        limit=16 * MIB,
        unit="bytes",
        ranks=64,
        once=True,
    ),
}

_CODECS = _each(
    "codec",
    *(Cast(dtype) for dtype in ("float16", "bfloat16")),
    *(Quantize(bits) for bits in range(8, 0, -1)),
    Quantize(8, 128),
    Quantize(8, stochastic=True),
    Quantize(3, 128, stochastic=True),
    TopK(0.01, error_feedback=False),
    TopK(0.01),
    TopK(0.1),
)
_RAY_WAYS = {
    "numpy": "object store with NumPy",
    "torch": "object store with torch",
    "gloo": "Gloo backend or transport",
    "tensorwire": "our backend or transport",
}

ON_REQUEST: dict[str, Case] = {
    **{
        f"scale-{work}{suffix}": Case(
            f"CPU time of {what}, at 4n against n",
            (n,),
            **_variant(
                _entry(_PATHS[suffix], "scale.cpu_seconds", work=work, times=4), "at n", times=1
            ),
            counts=True,
            once=True,
            fresh=True,
        )
        for work, n, what in [
            ("timeouts", 1_000_000, "1,000 timeouts behind n waiting messages"),
            ("groups", 1_000_000, "1,000 groups closed behind n waiting messages"),
            ("withdrawals", 4000, "withdrawing n matched offers"),
            ("awaits", 40_000, "cancelling n awaits that have their messages"),
            ("collectives", 10_000, "a barrier waiting in each of n groups"),
            ("channels", 10_000, "closing n open channels"),
            ("gifts", 40_000, "giving n arrays away"),
        ]
        for suffix in (["-tcp"] if work == "withdrawals" else ["", "-tcp"])
    },
    "killed-rank": Case(
        "From the SIGKILL of a rank that holds this much until its peer has PeerLostError",
        (0,),
        _entry(ALONE, "failure.killed_rank", transport="auto"),
        context=(_entry(ALONE, "failure.killed_rank", "over TCP", transport="tcp"),),
        forms=_each("survivor", "blocked", "busy"),
        aside="worst",
        ranks=1,
        rounds=30,
    ),
    "striping": Case(
        "One message spread over 2 or 4 TCP connections",
        (64 * MIB,),
        **_variant(_entry(UNCONFINED, "features.striped"), "one connection", connections=1),
        forms=_each("connections", 2, 4),
        rounds=25,
    ),
    **{
        f"codec-{measured}": Case(
            summary,
            (16 * MIB,),
            _entry(ALONE, "compression.on_one_core", measured=measured),
            forms=_CODECS,
            ranks=1,
            once=True,
            **shown,
        )
        for measured, summary, shown in [
            ("encode", "Each codec's time to encode float32 on one core", {"aside": "rate"}),
            ("decode", "Each codec's time to decode it", {"aside": "rate"}),
            ("size", "The share of the bytes that each codec leaves", {"unit": "share"}),
        ]
    },
    **{
        f"slow-link-{rate}": Case(
            "Messages of 1 MiB through a channel with each codec, between test hosts; needs root",
            (48 * MIB,),
            **_variant(
                _entry(ALONE, "compression.on_a_slow_link", rate=rate), "no codec", codec=None
            ),
            forms=_each("codec", Cast(), Quantize(8), Quantize(4), TopK(0.01)),
            aside="rate",
            ranks=1,
            once=True,
            needs=needs.hosts,
        )
        for rate in ("10mbit", "100mbit", "1gbit")
    },
    "parameter-server": Case(
        "A get or a store, against a plain dist.send command loop on gloo",
        (64, 4 * KIB, MIB, 16 * MIB, 64 * MIB),
        _entry(TENSORWIRE, "parameters.server"),
        (_entry(GLOO, "parameters.command_loop"),),
        forms=_each("call", "get", "store"),
        rounds=5,
    ),
    "pygloo": Case(
        "One program on tensorwire.compat.pygloo and on pygloo; needs `make bench-pygloo`",
        (8, KIB, 64 * KIB, MIB, 64 * MIB),
        **_race("transfers.pygloo", COMPAT_PYGLOO, [PYGLOO]),
        forms=_each("call", "send and recv", "allreduce"),
        rounds=15,
        needs=needs.pygloo,
    ),
    **{
        name: Case(
            f"A tensor between two Ray actors on {where}; needs `make bench-ray`",
            (8, 4 * KIB, 256 * KIB, 4 * MIB, 64 * MIB),
            _entry(ALONE, "on_ray.transfer", second_host=host, way="communicator"),
            context=tuple(
                _entry(ALONE, "on_ray.transfer", label, second_host=host, way=way)
                for way, label in _RAY_WAYS.items()
            ),
            forms=_each("between", "running actors", "tasks"),
            ranks=1,
            rounds=3,
            needs=needs.ray,
        )
        for name, host, where in [
            ("ray", "host0", "one node"),
            ("ray-across-nodes", "host1", "two nodes"),
        ]
    },
    "gpu-staged": Case(
        "Half a round trip of a GPU tensor, against .cpu() and gloo; needs a GPU",
        (4 * KIB, MIB, 64 * MIB),
        **_variant(_entry(UNCONFINED, "gpu.staged"), "gloo", call="gloo"),
        forms=_each("call", "recv_into", "recv"),
        ratio=1 / 3,
        judged_from=64 * MIB,
        needs=needs.gpu,
    ),
    "gpu-nccl": Case(
        "Our NCCL calls against CuPy's own; needs a GPU and CuPy",
        (4 * KIB, MIB, 64 * MIB, 256 * MIB),
        **_variant(_entry(UNCONFINED, "gpu.nccl"), "CuPy", raw=True),
        forms=_each("call", "send and recv", "all_gather"),
        ratio=1.05,
        needs=needs.nccl,
    ),
}

CASES = BY_DEFAULT | ON_REQUEST
