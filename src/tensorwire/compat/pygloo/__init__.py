"""pygloo 0.2.1's interface. Change `import pygloo` to `from tensorwire.compat import pygloo`."""

from tensorwire.compat.pygloo import rendezvous, transport
from tensorwire.compat.pygloo._calls import (
    allgather,
    allgatherv,
    allreduce,
    barrier,
    broadcast,
    gather,
    recv,
    reduce,
    reduce_scatter,
    scatter,
    send,
)
from tensorwire.compat.pygloo._context import Context
from tensorwire.compat.pygloo._enums import ReduceOp, allreduceAlgorithm, glooDataType_t

# As in pygloo, the algorithm SUM hides the op of that name.
_, PRODUCT, MIN, MAX, BAND, BOR, BXOR, UNUSED = ReduceOp
SUM, RING, BCUBE = allreduceAlgorithm
glooInt8, glooUint8, glooInt32, glooUint32, glooInt64, glooUint64 = [*glooDataType_t][:6]
glooFloat16, glooFloat32, glooFloat64 = [*glooDataType_t][6:]


def transport_tcp_available() -> bool:
    """Always true."""
    return True


def transport_uv_available() -> bool:
    """Always true, since `transport.uv` is `transport.tcp` under another name."""
    return True


__all__ = [
    "BAND", "BCUBE", "BOR", "BXOR", "MAX", "MIN", "PRODUCT", "RING", "SUM", "UNUSED",
    "Context", "ReduceOp", "allgather", "allgatherv", "allreduce", "allreduceAlgorithm", "barrier",
    "broadcast", "gather", "glooDataType_t", "glooFloat16", "glooFloat32", "glooFloat64",
    "glooInt8", "glooInt32", "glooInt64", "glooUint8", "glooUint32", "glooUint64", "recv",
    "reduce", "reduce_scatter", "rendezvous", "scatter", "send", "transport",
    "transport_tcp_available", "transport_uv_available",
]  # fmt: skip
