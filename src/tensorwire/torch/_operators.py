"""The `torch.ops.c10d` operators, which all of gloo's calls go through and most of ours go around.

Autograd, dispatch modes and tensor subclasses act on these operators, so a call that concerns any
of them takes this way. So does C++ code with a group that was built by hand. Our kernels slow
other backends' calls, so those of a device are registered only when they are first needed.
"""

import functools
import threading
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import torch
import torch.distributed as dist
from torch import Tensor

from tensorwire.lowlevel import new_lock
from tensorwire.torch import _boxed_ops
from tensorwire.torch._arguments import Options, plain, seconds, tensors_in
from tensorwire.torch._calls import CALLS, Call
from tensorwire.torch._errors import refused
from tensorwire.torch._runner import Runner

_library: Any = torch.library.Library("c10d", "IMPL")  # type: ignore[no-untyped-call]
_registering = new_lock()
_registered: set[str] = set()
_thread = threading.local()

served: weakref.WeakKeyDictionary[dist.ProcessGroup, tuple[Runner, Sequence[str]]]
served = weakref.WeakKeyDictionary()
"""The runner of each group that has one, and the devices that it serves."""


def is_dtensor(x: Tensor) -> bool:
    """It has no kernels for these operators, and our own error says more than torch's."""
    return hasattr(x, "to_local")


def may_have_own_kernel(x: Tensor) -> bool:
    """For a tensor that has no data for us."""
    is_subclass = type(x).__torch_dispatch__ is not Tensor.__torch_dispatch__
    is_wrapper = is_subclass or torch._C._functorch.is_functorch_wrapped_tensor(x)
    return (x.is_meta or is_wrapper) and not is_dtensor(x)


def dispatch(
    group: dist.ProcessGroup, call: Call, leading: list[Any], options: Options
) -> dist.Work:
    for device in {"cpu", *(x.device.type for x in tensors_in(leading))}:
        register(device)
    named = {
        "process_group": dist.ProcessGroup.boxed(group),
        "reduce_op": _boxed_ops.BOXED[options.op],
        "root_rank": options.root,
        "root_tensor": options.root_tensor,
        "async_op": not options.blocking,
        "timeout": -1 if options.timeout is None else max(round(options.timeout * 1000), 1),
        "tensor": None if leading else torch.empty(1, dtype=torch.uint8, device="cpu"),
        "device_ids": [],
        "sparse_indices": None,
    }
    schema = _schema_of(call)
    arguments = {name: named[name] for name in schema.names if name in named}
    outer, made = getattr(_thread, "made", None), dict[int, tuple[Any, Any]]()
    try:
        _thread.made = made
        result = schema.operator(**arguments | dict(zip(schema.leading, leading, strict=True)))
    finally:
        _thread.made = outer
        for _, work in made.values():
            work.bump_versions()  # As gloo's, only once autograd has looked at the outputs.
    boxed = result[1] if isinstance(result, tuple) else result
    if not isinstance(boxed, torch.ScriptObject):  # A mode or a subclass has answered by itself.
        return cast(dist.Work, boxed)
    return made[hash(boxed)][1] if hash(boxed) in made else dist.Work.unbox(boxed)


class _Schema(NamedTuple):
    operator: Any
    names: list[str]
    leading: list[str]
    """The names of the arguments that the method has before its options."""


@functools.cache
def _schema_of(call: Call) -> _Schema:
    operator = getattr(torch.ops.c10d, call.operator).default
    names = [argument.name for argument in operator._schema.arguments]
    others = [name for name in names if name != "process_group"]
    return _Schema(operator, names, others[: len(call.parameters)])


def register(device: str) -> None:
    if device in _registered or device not in ("cpu", "cuda"):
        return
    with _registering, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        if device not in _registered:
            _register_kernels(device)
        _registered.add(device)


def _register_kernels(device: str) -> None:
    for call in {*CALLS.values()}:
        for key in device.upper(), f"Sparse{device.upper()}":
            name = f"c10d::{call.operator}"
            if torch._C._dispatch_has_kernel_for_dispatch_key(name, key):
                kernel = _kernel(call, device, torch.library.get_kernel(name, key))
                _library.impl(call.operator, kernel, key, with_keyset=True)


def _kernel(call: Call, device: str, original: Any) -> Callable[..., Any]:
    operator, names, leading = _schema_of(call)
    returns_outputs = len(operator._schema.returns) > 1

    def kernel(keys: torch.DispatchKeySet, *args: Any) -> Any:
        named = dict(zip(names, args, strict=False))  # Trailing defaults are left out.
        runner, devices = served.get(dist.ProcessGroup.unbox(named["process_group"]), (None, ()))
        if runner is None or device not in devices:
            return original.call_boxed(keys, *args)
        made = getattr(_thread, "made", None)
        try:
            arguments = [plain(_unwrapped(named[name])) for name in leading]
            work = call.run(runner, *arguments, _options_in(named, made is not None))
        except (ValueError, TypeError) as error:
            raise refused(error) from None
        boxed = work.boxed()
        if made is not None:  # `dispatch` wants the work itself. The hash is the box's address.
            made[hash(boxed)] = boxed, work
        return (args[0], boxed) if returns_outputs else boxed

    return kernel


def _unwrapped(argument: Any) -> Any:
    """`torch.func` overlooks the tensors in a list of lists."""
    if isinstance(argument, list):
        return [*map(_unwrapped, argument)]
    while isinstance(argument, Tensor) and torch._C._functorch.is_gradtrackingtensor(argument):
        argument = torch._C._functorch.get_unwrapped(argument)
    return argument


def _options_in(named: dict[str, Any], defers_bumps: bool) -> Options:
    return Options(
        _boxed_ops.name_of(named["reduce_op"]) if "reduce_op" in named else "sum",
        named.get("root_rank", 0),
        named.get("root_tensor", 0),
        seconds(named.get("timeout", -1) / 1000),
        not named.get("async_op", True),
        defers_bumps,
    )
