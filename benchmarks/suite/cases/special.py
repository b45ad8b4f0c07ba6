"""Cases that take long, or need something that most machines lack."""

from benchmarks.suite import needs
from benchmarks.suite.cases.case import (
    KIB,
    MIB,
    PATHS,
    PING_PONG,
    SOME_BULK,
    Case,
    each,
    entry,
    race,
    variant,
)
from benchmarks.suite.contenders import (
    ALONE,
    COMPAT_PYGLOO,
    GLOO,
    OVER_TCP,
    OVER_TLS,
    PYGLOO,
    PYTHON_SSL,
    TENSORWIRE,
    UNCONFINED,
)
from tensorwire.codecs import Cast, Quantize, TopK

_CODECS = each(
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

CASES: dict[str, Case] = {
    **{
        f"scale-{work}{suffix}": Case(
            f"CPU time of {what}, at 4n against n",
            (n,),
            **variant(
                entry(PATHS[suffix], "scale.cpu_seconds", work=work, times=4), "at n", times=1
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
            ("waits", 100_000, "wait_any on n receives while n / 25 others finish"),
            ("collectives", 10_000, "a barrier waiting in each of n groups"),
            ("channels", 10_000, "closing n open channels"),
            ("gifts", 40_000, "giving n arrays away"),
        ]
        for suffix in (["-tcp"] if work == "withdrawals" else ["", "-tcp"])
    },
    "killed-rank": Case(
        "From the SIGKILL of a rank that holds this much until its peer has PeerLostError",
        (0,),
        entry(ALONE, "failure.killed_rank", transport="auto"),
        context=(entry(ALONE, "failure.killed_rank", "over TCP", transport="tcp"),),
        forms=each("survivor", "blocked", "busy"),
        aside="worst",
        ranks=(1,),
        rounds=30,
    ),
    **{
        name: Case(
            f"{what} over TLS on loopback, against Python's ssl module",
            sizes,
            **race(workload, OVER_TLS, [PYTHON_SSL]),
            context=(entry(OVER_TCP, workload, "plain TCP"),),
            ratio=1,
            needs=needs.openssl,
        )
        for name, what, workload, sizes in [
            ("tls", "Half a round trip", PING_PONG, (8, *SOME_BULK)),
            ("tls-stream", "As `stream`, but", "streams.copied", SOME_BULK),
        ]
    },
    "striping": Case(
        "One message spread over 2 or 4 TCP connections",
        (64 * MIB,),
        **variant(entry(UNCONFINED, "features.striped"), "one connection", connections=1),
        forms=each("connections", 2, 4),
        rounds=25,
    ),
    **{
        f"codec-{measured}": Case(
            summary,
            (16 * MIB,),
            entry(ALONE, "compression.on_one_core", measured=measured),
            forms=_CODECS,
            ranks=(1,),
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
            **variant(
                entry(ALONE, "compression.on_a_slow_link", rate=rate), "no codec", codec=None
            ),
            forms=each("codec", Cast(), Quantize(8), Quantize(4), TopK(0.01)),
            aside="rate",
            ranks=(1,),
            once=True,
            needs=needs.hosts,
        )
        for rate in ("10mbit", "100mbit", "1gbit")
    },
    "parameter-server": Case(
        "A get or a store, against a plain dist.send command loop on gloo",
        (64, 4 * KIB, MIB, 16 * MIB, 64 * MIB),
        entry(TENSORWIRE, "parameters.server"),
        (entry(GLOO, "parameters.command_loop"),),
        forms=each("call", "get", "store"),
        rounds=5,
    ),
    "pygloo": Case(
        "One program on tensorwire.compat.pygloo and on pygloo; needs `make bench-pygloo`",
        (8, KIB, 64 * KIB, MIB, 64 * MIB),
        **race("transfers.pygloo", COMPAT_PYGLOO, [PYGLOO]),
        forms=each("call", "send and recv", "allreduce"),
        rounds=15,
        needs=needs.pygloo,
    ),
    **{
        name: Case(
            f"A tensor between two Ray actors on {where}; needs `make bench-ray`",
            (8, 4 * KIB, 256 * KIB, 4 * MIB, 64 * MIB),
            entry(ALONE, "on_ray.transfer", second_host=host, way="communicator"),
            context=tuple(
                entry(ALONE, "on_ray.transfer", label, second_host=host, way=way)
                for way, label in _RAY_WAYS.items()
            ),
            forms=each("between", "running actors", "tasks"),
            ranks=(1,),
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
        **variant(entry(UNCONFINED, "gpu.staged"), "gloo", call="gloo"),
        forms=each("call", "recv_into", "recv"),
        ratio=1 / 3,
        judged_from=64 * MIB,
        needs=needs.gpu,
    ),
    "gpu-nccl": Case(
        "Our NCCL calls against CuPy's own; needs a GPU and CuPy",
        (4 * KIB, MIB, 64 * MIB, 256 * MIB),
        **variant(entry(UNCONFINED, "gpu.nccl"), "CuPy", raw=True),
        forms=each("call", "send and recv", "all_gather"),
        ratio=1.05,
        needs=needs.nccl,
    ),
}
