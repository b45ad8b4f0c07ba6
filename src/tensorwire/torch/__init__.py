"""Importing this registers the `torch.distributed` backend "tensorwire".

    import tensorwire.torch
    dist.init_process_group("tensorwire")

It is not one of torch's autoloaded extensions, because registering any backend changes how torch
sets up other groups. Only programs that ask for it should see that.
"""

from tensorwire.lowlevel import require

require("torch", "torch", __name__)

from tensorwire.torch import _backend  # noqa: E402

_backend.register()
