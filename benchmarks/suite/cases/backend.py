"""The torch.distributed backend on one host, against gloo."""

from benchmarks.suite.cases.case import KIB, MIB, PING_PONG, SMALL, Case, against_gloo

CASES: dict[str, Case] = {
    "backend-small": Case(
        "Half a round trip of dist.send and dist.recv",
        SMALL,
        **against_gloo(PING_PONG, kind="torch"),
        ratio=0.07,
    ),
    "backend-bulk": Case(
        "Half a round trip of dist.send and dist.recv",
        (64 * KIB, MIB, 64 * MIB),
        **against_gloo(PING_PONG, kind="torch"),
        ratio=0.3,
    ),
    "backend-all-reduce": Case(
        "dist.all_reduce",
        (KIB, MIB, 25 * MIB),
        **against_gloo("collectives.all_reduce", kind="torch"),
        ratio=0.28,
        small_ratio=0.15,
        any_ranks=True,
    ),
    **{
        f"backend-{call.replace('_', '-')}": Case(
            f"dist.{function} of newly written data",
            (KIB, 25 * MIB),
            **against_gloo("collectives.of_new_data", call=call, kind="torch"),
            ratio=0.45,
            small_ratio=0.15,
            any_ranks=True,
        )
        for call, function in {"broadcast": "broadcast", "all_gather": "all_gather_single"}.items()
    },
    "pipeline": Case(
        "A two-stage step of 16 micro-batches of this size, with dist.send and dist.recv",
        (4 * KIB,),
        **against_gloo("training.pipeline", scheduled=False),
    ),
    "pipeline-1f1b": Case(
        "The same step under torch's Schedule1F1B",
        (4 * KIB,),
        **against_gloo("training.pipeline", scheduled=True),
    ),
    "ddp": Case(
        "A DDP step of six layers with this many bytes of parameters",
        (400_000, 25 * MIB),
        **against_gloo("training.ddp"),
    ),
}
