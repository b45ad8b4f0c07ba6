"""The methods for the calls that move tensors: from torch's arguments to the way that runs them."""

from collections.abc import Callable
from operator import call as apply
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _len_torch_dispatch_stack

from tensorwire.torch import _operators
from tensorwire.torch._arguments import Options, bind, plain, read_options, tensors_in
from tensorwire.torch._calls import Call
from tensorwire.torch._errors import ArgumentValueError, refused
from tensorwire.torch._runner import Runner


def group_method(call: Call) -> Callable[..., dist.Work]:
    count, run = len(call.parameters), call.run
    tests = [parameter.is_usual for parameter in call.parameters]

    def method(self: Any, *args: Any, **kwargs: Any) -> dist.Work:
        if kwargs and not args and "opts" in kwargs and len(kwargs) == 1:  # As `dist.barrier` does.
            args = (kwargs.pop("opts"),)
        is_usual = not kwargs and len(args) >= count and all(map(apply, tests, args))
        if not is_usual or _len_torch_dispatch_stack():
            return run_in_full(self, call, args, kwargs)
        try:
            options = read_options(args[count:])
        except (ValueError, TypeError) as error:
            raise refused(error) from None
        try:
            return run(self._runner, *args[:count], options)
        except (ValueError, TypeError) as error:
            return _after_refusal(self, call, [*args[:count]], options, error)

    return method


def run_in_full(group: Any, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dist.Work:
    leading, options = _bind(call, args, kwargs)
    tensors = [*tensors_in(leading)]
    has_grad = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
    record = call.record_gradients if has_grad else None
    if (record or _len_torch_dispatch_stack()) and not any(map(_operators.is_dtensor, tensors)):
        work = _operators.dispatch(group, call, leading, options)
        if record:
            record(group._comm, *leading, options)
        return work
    try:
        return call.run(group._runner, *plain(leading), options)
    except (ValueError, TypeError) as error:
        return _after_refusal(group, call, leading, options, error)


def _after_refusal(
    group: Any, call: Call, leading: list[Any], options: Options, error: ValueError | TypeError
) -> dist.Work:
    """The call has had no effect."""
    if isinstance(error, TypeError) and any(
        map(_operators.may_have_own_kernel, tensors_in(leading))
    ):
        return _operators.dispatch(group, call, leading, options)
    finding = next(call.faults(group._runner.comm, *leading, options), None)
    raise refused(error, None if finding == str(error) else finding) from None


def backend_method(call: Call) -> Callable[..., dist.Work]:
    """As one of `ProcessGroupGloo`, it knows nothing of autograd, and takes only what gloo does."""

    def method(self: Any, *args: Any, **kwargs: Any) -> dist.Work:
        runner: Runner = self._group._runner
        leading, options = _bind(call, args, kwargs)
        if finding := next(call.faults(runner.comm, *leading, options), None):
            raise ArgumentValueError(finding)
        try:
            return call.run(runner, *plain(leading), options)
        except (ValueError, TypeError) as error:
            raise refused(error) from None

    return method


def _bind(call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[list[Any], Options]:
    try:
        return bind(call.parameters, args, kwargs)
    except (ValueError, TypeError) as error:
        raise refused(error) from None
