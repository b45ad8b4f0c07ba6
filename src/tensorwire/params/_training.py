"""A `torch.optim` optimizer that works on a server's values. Only this module imports torch."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

import tensorwire as tw
from tensorwire.lowlevel import (
    Array,
    Library,
    Path,
    from_numpy,
    is_array,
    leaves,
    map_leaves,
    to_numpy,
)
from tensorwire.params._layout import check_same_layout
from tensorwire.params._objects import built, unbuilt, unbuilt_name
from tensorwire.params._table import Action, Table

_NOT_OPTIONS = ("params", "param_names")


class Training:
    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        values: Mapping[str, Any],
        table: Table,
        owns: Callable[[str], bool],
        averages: bool,
    ) -> None:
        """Put the optimizer's parameters that this server owns in the table."""
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise TypeError(f"optimizer must be a torch.optim.Optimizer, not {optimizer!r}")
        if isinstance(optimizer, torch.optim.LBFGS | torch.optim.SparseAdam):
            raise TypeError(f"{type(optimizer).__name__} cannot step on dense gradients alone")
        self._optimizer, self._table, self._averages = optimizer, table, averages
        self._groups: dict[str, int] = {}
        self.steps = 0
        self._stepped: set[str] = set()
        self._room: list[Array] = []
        """Untouched memory, which is let go of just before a step."""
        keys: dict[object, list[str]] = {}
        for key, value in values.items():
            if isinstance(value, torch.Tensor):
                keys.setdefault(_place(value), []).append(key)
        for number, group in enumerate(optimizer.param_groups):
            for parameter in group["params"]:
                key = _only_key(keys.get(_place(parameter), []), parameter)
                parameter.grad = None
                if owns(key):
                    table.parameters[key], table.values[key] = parameter, parameter.detach()
                    self._groups[key] = number

    def check_gradients(self, gradients: Mapping[str, Any]) -> None:
        for key, gradient in gradients.items():
            value = self._table.read(key)
            if key not in self._table.parameters:
                raise ValueError(f"{key!r} is not a parameter of the server's optimizer")
            check_same_layout(key, value, gradient)
            if not np.isfinite(to_numpy(gradient)).all():
                raise ValueError(f"the gradient of {key!r} holds NaN or infinity")

    def plan_step(self, pushes: Sequence[Mapping[str, Any]]) -> Action:
        """A step cannot be undone, so the memory that it will need is set aside first."""
        keys = {key for gradients in pushes for key in gradients}
        for key in keys:
            self._table.reclaim(key)
        sizes, more = self._needs(keys), []
        lacking = sum(sizes) - sum(piece.size for piece in self._room)
        while lacking > 0:
            more.append(np.empty(min(sizes.pop(), lacking), np.uint8))
            lacking -= more[-1].size
        self._room += more
        return lambda: self._step(pushes)

    def _needs(self, keys: set[str]) -> list[int]:
        """The allocations of a step, by a generous estimate for torch's own optimizers."""
        optimizer = self._optimizer
        copies = 1 if isinstance(optimizer, torch.optim.SGD) else 3
        sizes, largest = [], 0
        for key in keys:
            parameter = self._table.parameters[key]
            nbytes = parameter.nbytes
            largest = max(largest, nbytes)
            if key not in self._stepped and not optimizer.state.get(parameter):
                sizes += [nbytes] * copies  # Its state.
            if optimizer.param_groups[self._groups[key]].get("foreach"):
                sizes += [nbytes] * copies  # Temporaries, for all parameters at once.
            if not parameter.is_contiguous():
                sizes.append(nbytes)
            if self._averages and parameter.element_size() < 4:
                sizes += [2 * nbytes, nbytes]
        return sizes + [largest] * copies

    def _step(self, pushes: Sequence[Mapping[str, Any]]) -> int:
        """Step on the mean of checked gradients. One that a client left out counts as zero."""
        self._room = []
        totals: dict[str, torch.Tensor] = {}
        for gradients in pushes:
            for key, gradient in gradients.items():
                tensor = _as_tensor(gradient)
                if len(pushes) > 1:  # The sum of half-precision gradients could overflow.
                    tensor = tensor.to(torch.promote_types(tensor.dtype, torch.float32))
                totals[key] = totals[key].add_(tensor) if key in totals else tensor
        for key, total in totals.items():
            parameter = self._table.parameters[key]
            mean = total.div_(len(pushes)) if len(pushes) > 1 else total
            parameter.grad = _laid_out_like(parameter, mean.to(parameter.dtype))
        self._optimizer.step()
        for key in totals:
            parameter = self._table.parameters[key]
            parameter.grad = None
            self._table.values[key] = parameter.detach()  # Some optimizers replace its memory.
        self._stepped.update(totals)
        self.steps += 1
        return self.steps

    def plan_configure(self, options: Mapping[str, Any], number: int | None) -> Action:
        groups = self._optimizer.param_groups
        if number is not None and number >= len(groups):
            raise IndexError(f"the optimizer has {len(groups)} parameter groups, so no {number}")
        chosen = groups if number is None else [groups[number]]
        for group in chosen:
            for name, value in options.items():
                _check_option(group, name, value)
            if options:
                self._try_out(group, options)

        def configure() -> list[dict[str, Any]]:
            for group in chosen:
                group.update(options)
            return [_options_of(group) for group in groups]

        return configure

    def snapshot(self) -> dict[str, Any]:
        """A copy of the state, by key, so that other servers can share it out differently."""
        parameters = {
            key: {"group": self._groups[key], "state": self._optimizer.state.get(parameter, {})}
            for key, parameter in self._table.parameters.items()
        }
        state = {
            "class": type(self._optimizer).__name__,
            "steps": self.steps,
            "groups": [_options_of(group) for group in self._optimizer.param_groups],
            "parameters": parameters,
        }
        copy: dict[str, Any] = map_leaves(_own_tensor, unbuilt(state))
        return copy

    def plan_restore(self, saved: Mapping[str, Any]) -> Action:
        kind, groups = type(self._optimizer).__name__, self._optimizer.param_groups
        if (saved["class"], len(saved["groups"])) != (kind, len(groups)):
            raise ValueError(
                f"the file's optimizer is {saved['class']} with {len(saved['groups'])} parameter "
                f"groups, but the server's is {kind} with {len(groups)}"
            )
        theirs = {key: entry["group"] for key, entry in saved["parameters"].items()}
        for key in sorted(theirs.keys() | self._groups.keys()):
            if theirs.get(key) != self._groups.get(key):
                raise ValueError(
                    f"{key!r} is in parameter group {theirs.get(key)} in the file, "
                    f"but {self._groups.get(key)} on the server"
                )
        states = {
            self._table.parameters[key]: _own_state(self._table.parameters[key], entry["state"])
            for key, entry in saved["parameters"].items()
            if entry["state"]
        }
        # The form that `load_state_dict` takes, in which any distinct numbers name the parameters.
        numbered = {id(parameter): state for parameter, state in states.items()}
        restored = [
            group
            | _usable(map_leaves(_own_tensor, options))
            | {"params": [*map(id, group["params"])]}
            for group, options in zip(groups, saved["groups"], strict=True)
        ]

        def restore() -> None:
            self._optimizer.load_state_dict({"state": numbered, "param_groups": restored})
            for parameter, state in states.items():  # Torch has cast them to the parameter's dtype.
                self._optimizer.state[parameter].update(state)
            self.steps = saved["steps"]
            self._stepped.clear()

        return restore

    def _try_out(self, group: Mapping[str, Any], changes: Mapping[str, Any]) -> None:
        """Rehearse a change on a tiny optimizer, since a real step that raises ends the server."""
        kind = type(self._optimizer)
        if kind.__module__.split(".")[:2] != ["torch", "optim"]:
            return
        before = _options_of(group)
        after = before | dict(changes)
        dtypes = {parameter.dtype for parameter in group["params"]}
        tiny = [torch.zeros(1, 1, dtype=dtype) for dtype in dtypes]
        accepted = kind.__init__.__code__.co_varnames
        arguments = {name: value for name, value in after.items() if name in accepted}
        trial = kind([{"params": tiny}], **arguments)
        for parameter in tiny:
            parameter.grad = torch.ones_like(parameter)
        try:
            # State that earlier steps made may lack what the new options need.
            for options in [before, after] if self.steps else [after]:
                trial.param_groups[0].update(options)
                trial.step()
        except MemoryError:
            raise
        except Exception as error:
            raise ValueError(
                f"{kind.__name__} could not step after a change to {dict(changes)}: {error!r}"
            ) from None


def _place(tensor: torch.Tensor) -> object:
    """The same for a parameter and for its entry in a `state_dict()`."""
    return (tensor.data_ptr() or id(tensor)), tensor.dtype, tensor.shape, tensor.stride()


def _only_key(keys: list[str], parameter: torch.Tensor) -> str:
    if not keys:
        raise ValueError(
            f"a parameter of the optimizer, of shape {list(parameter.shape)}, is not among the "
            "values; pass dict(model.named_parameters())"
        )
    if len(keys) > 1:
        raise ValueError(
            f"the keys {keys} are one tied parameter; pass dict(model.named_parameters()), "
            "which names it once"
        )
    if not parameter.is_cpu:
        raise ValueError(f"{keys[0]!r} is on {parameter.device}, but a server works on the CPU")
    return keys[0]


def _as_tensor(array: Any) -> torch.Tensor:
    if isinstance(array, torch.Tensor):
        return array.cpu()
    tensor: torch.Tensor = from_numpy(to_numpy(array), Library.named("torch"))
    return tensor


def _own_tensor(path: Path, leaf: Any) -> Any:
    is_tensor = is_array(leaf) and not isinstance(leaf, np.generic)
    return _as_tensor(leaf).detach().clone() if is_tensor else leaf


def _own_state(parameter: torch.Tensor, state: Any) -> Any:
    own = map_leaves(lambda path, leaf: _laid_out_like(parameter, _own_tensor(path, leaf)), state)
    return _usable(own)


def _usable(saved: Any) -> Any:
    """Unlike the values, what the optimizer works with must be objects of their own classes."""
    try:
        saved = built(saved)
    except tw.MismatchError as error:
        raise ValueError(f"in the file's optimizer, {error}") from None
    if name := unbuilt_name(saved):
        raise ValueError(f"the file's optimizer has a {name!r}, which the server must register")
    return saved


def _laid_out_like(parameter: torch.Tensor, leaf: Any) -> Any:
    """Fused optimizers pair elements by their places in memory, as in a channels-last weight."""
    is_alike = isinstance(leaf, torch.Tensor) and leaf.shape == parameter.shape
    if is_alike and leaf.stride() != parameter.stride():
        return torch.empty_like(parameter, dtype=leaf.dtype).copy_(leaf)
    return leaf


def _options_of(group: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in group.items() if name not in _NOT_OPTIONS}


def _check_option(group: Mapping[str, Any], name: str, value: Any) -> None:
    """Only numbers may change, since anything else can need state that the optimizer lacks."""
    if name not in _options_of(group):
        raise ValueError(f"the optimizer has no option {name!r}; it has {[*_options_of(group)]}")
    old, new = dict(leaves(group[name])), dict(leaves(value))
    is_numeric = all(type(leaf) in (int, float) or is_array(leaf) for leaf in old.values())
    if not is_numeric or unbuilt_name(unbuilt(group[name])):
        raise ValueError(f"only numbers can be changed, and {name} is {group[name]!r}")
    numbers = all(type(leaf) in (int, float) and 0 <= leaf < math.inf for leaf in new.values())
    if old.keys() != new.keys() or not numbers or unbuilt_name(value):
        raise ValueError(f"{name} must be like {group[name]!r}, finite and not negative: {value!r}")
