"""NCCL, for transfers from GPU to GPU that never wait on the host. It needs CuPy 13 or 14.

Every call of a `Communicator` takes arrays on a GPU too, and needs nothing from here.
"""

from tensorwire.cuda._nccl import NcclCommunicator
from tensorwire.cuda._session import load_nccl

__all__ = ["NcclCommunicator", "load_nccl"]
