"""Torch's ways of passing tensors and options, brought to one form."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from tensorwire.lowlevel import Op, Split, plain_tensor

OPS: dict[Any, Op] = {
    ReduceOp.SUM: "sum",
    ReduceOp.AVG: "mean",
    ReduceOp.PRODUCT: "prod",
    ReduceOp.MIN: "min",
    ReduceOp.MAX: "max",
    ReduceOp.BAND: "and",
    ReduceOp.BOR: "or",
    ReduceOp.BXOR: "xor",
}
# Checked by exact type, because `isinstance` runs a slow hook of ReduceOp's metaclass.
_OP_TYPES = frozenset([ReduceOp, ReduceOp.RedOpType])

# Torch's names for what comes before the options differ between methods and their overloads.
_KEYWORDS = [
    "tensor tensors output outputs outputTensor output_tensor output_tensors output_lists",
    "input inputs inputTensor input_tensor input_tensors input_list dstRank srcRank",
    "output_split_sizes tag",
    "input_split_sizes",
]
_PLACES = {name: place for place, names in enumerate(_KEYWORDS) for name in names.split()}
_OPTION_KEYWORDS = frozenset(["opts", "root", "op", "timeout"])


class Parameter(NamedTuple):
    """A kind of argument that comes before the options."""

    is_usual: Callable[[Any], bool]
    """Whether it is in its one form already, with tensors that autograd has no part in."""
    read: Callable[[Any], Any]


def _is_usual_tensor(x: Any) -> bool:
    return type(x) is Tensor and not x.requires_grad


def _is_usual_list(xs: Any) -> bool:
    if type(xs) is not list:
        return False
    for x in xs:  # noqa: SIM110  (a generator would take twice as long)
        if type(x) is not Tensor or x.requires_grad:
            return False
    return True


def _tensor(x: Any) -> Tensor:
    if not isinstance(x, Tensor):
        raise TypeError(f"expected a tensor, not {type(x).__name__}")
    return x


def _number(given: Any) -> Any:
    return int(given) if hasattr(given, "__index__") else given


def _list(xs: Any) -> list[Tensor]:
    return [xs] if isinstance(xs, Tensor) else [*map(_tensor, xs)]


def _lists(given: Any) -> list[list[Tensor]]:
    items = [*given]
    return [_list(items)] if items and isinstance(items[0], Tensor) else [*map(_list, items)]


TENSOR = Parameter(_is_usual_tensor, _tensor)
LIST = Parameter(_is_usual_list, _list)
LISTS = Parameter(lambda given: type(given) is list and all(map(_is_usual_list, given)), _lists)
SIZES = Parameter(
    lambda given: type(given) is list, lambda sizes: [] if sizes is None else [*sizes]
)
NUMBER = Parameter(lambda number: type(number) is int, _number)


def bind(
    parameters: Sequence[Parameter], given: Sequence[Any], named: dict[str, Any]
) -> tuple[list[Any], "Options"]:
    """The leading arguments in their one form, and the options."""
    count = len(parameters)
    leading, options = dict(enumerate(given[:count])), [*given[count:]]
    for name, argument in named.items():
        if name in _OPTION_KEYWORDS:
            options.append(argument)
        elif (place := _PLACES.get(name, count)) < count and place not in leading:
            leading[place] = argument
        else:
            raise TypeError(f"unexpected keyword argument {name!r}")
    if len(leading) < count:
        raise TypeError(f"expected {count} arguments before the options, not {len(leading)}")
    return [one.read(leading[place]) for place, one in enumerate(parameters)], read_options(options)


def tensors_in(arguments: Iterable[Any]) -> Iterator[Tensor]:
    for argument in arguments:
        if isinstance(argument, Tensor):
            yield argument
        elif isinstance(argument, list):
            yield from tensors_in(argument)


def plain(argument: Any) -> Any:
    """With the tensors that hold the data. Torch hands a Python backend its wrappers unopened."""
    if isinstance(argument, list):
        return [*map(plain, argument)]
    return plain_tensor(argument) if isinstance(argument, Tensor) else argument


def seconds(timeout: timedelta | float | None) -> float | None:
    """Torch passes zero or less when no timeout was given."""
    if isinstance(timeout, timedelta):
        timeout = timeout.total_seconds()
    return timeout if timeout is not None and timeout > 0 else None


class Options(NamedTuple):
    op: Op
    root: int
    root_tensor: int
    timeout: float | None
    blocking: bool
    defers_bumps: bool = False


def op_name(op: Any) -> Op:
    kind = getattr(op, "op", op)
    if (name := OPS.get(kind)) is None:
        raise ValueError(f"Cannot use ReduceOp.{kind.name} with tensorwire")
    return name


def read_options(given: Iterable[Any]) -> Options:
    """Read an options object, or the root, op and timeout that torch's shorter forms take."""
    op, root, root_tensor, timeout, blocking = None, 0, 0, None, False
    for argument in given:
        if type(argument) in _OP_TYPES:
            op = argument
        elif (limit := getattr(argument, "timeout", None)) is not None:
            op, timeout = getattr(argument, "reduceOp", op), limit
            if (rank := getattr(argument, "rootRank", None)) is not None:
                root, root_tensor = rank, getattr(argument, "rootTensor", 0)
            blocking = not getattr(argument, "asyncOp", True)
        elif isinstance(argument, timedelta | float):
            timeout = argument
        elif hasattr(argument, "__int__"):
            root = int(argument)
        elif argument is not None:
            raise TypeError(f"expected options, a root, an op or a timeout, not {argument!r}")
    name = "sum" if op is None else op_name(op)
    return Options(name, root, root_tensor, seconds(timeout), blocking)


def split(tensor: Tensor, rows: Sequence[int], size: int) -> Tensor | Split:
    """A part for each rank, with axis 0 cut into `rows`, or else evenly."""
    length = tensor.shape[0] if tensor.ndim else 1
    if not rows:
        if length % size:
            raise ValueError(f"axis 0 has {length} rows, which {size} ranks cannot share evenly")
        return tensor
    counts = [*map(int, rows)]
    if len(counts) != size or sum(counts) != length:
        raise ValueError(f"split sizes {counts} do not share {length} rows among {size} ranks")
    row = torch.Size(tensor.shape[1:]).numel()
    return Split(tensor, [count * row for count in counts])
