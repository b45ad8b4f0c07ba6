"""Stand-ins for other libraries' interfaces.

`pygloo` and `paddle`, for Paddle's Gloo group, are modules. `TorchCommunicator` and
`NCCLCommunicator` are the classes of pipeline trainers; asking for one imports torch.
"""

import importlib
from typing import TYPE_CHECKING

from tensorwire.lowlevel import require

if TYPE_CHECKING:
    from tensorwire.compat._nccl_communicator import NCCLCommunicator as NCCLCommunicator
    from tensorwire.compat._torch_communicator import TorchCommunicator as TorchCommunicator

_MODULES = {"NCCLCommunicator": "_nccl_communicator", "TorchCommunicator": "_torch_communicator"}


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    require("torch", "torch", f"{__name__}.{name}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
