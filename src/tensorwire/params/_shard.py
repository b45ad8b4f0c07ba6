"""Carrying out operations on one server's share of the keys. Nothing here sends or receives."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from tensorwire.lowlevel import copy_tree
from tensorwire.params import _protocol as protocol
from tensorwire.params._table import Action, Table

if TYPE_CHECKING:
    from tensorwire.params._training import Training


class Shard:
    def __init__(self, owns: Callable[[str], bool]) -> None:
        self.owns = owns
        self.table = Table()
        self.training: Training | None = None
        self.torn = False
        """Whether an update is under way, or was broken off."""
        self.planners: dict[int, Callable[[Any, Any], Action]] = {
            protocol.GET: self._get,
            protocol.STORE: self.table.plan_store,
            protocol.SWAP: self._swap,
            protocol.ADD: self._add,
            protocol.DELETE: lambda key, _: self.table.plan_delete(key),
            protocol.KEYS: lambda *_: lambda: [*self.table.values],
            protocol.PULL_ROWS: lambda key, rows: lambda: self.table.pull_rows(key, rows),
            protocol.PUSH_ROWS: lambda new, option: self.table.plan_push_rows(new, *option),
            protocol.PUSH: self._push,
            protocol.CONFIGURE: lambda *given: self.trained().plan_configure(*given),
            protocol.SAVE: lambda *_: self.snapshot,
            protocol.LOAD: self.plan_load,
            protocol.BARRIER: lambda *_: lambda: None,
            protocol.JOIN: lambda *_: lambda: None,
        }
        """By operation: check a payload and an option, and return what carries it out."""

    def trained(self) -> "Training":
        if self.training is None:
            raise ValueError('the server has no optimizer; to add to values, use mode="accumulate"')
        return self.training

    def snapshot(self) -> dict[str, Any]:
        optimizer = self.training and self.training.snapshot()
        return {"values": dict(self.table.values), "optimizer": optimizer}

    def plan_load(self, values: Mapping[str, Any], option: tuple[bool, Any]) -> Action:
        with_optimizer, saved = option
        table = self.table
        restore = None
        if with_optimizer and (saved is None) != (self.training is None):
            has, lacks = ("server", "file") if saved is None else ("file", "server")
            raise ValueError(
                f"the {has} has an optimizer and the {lacks} has none; "
                "to load only the values, pass optimizer=False"
            )
        if with_optimizer and self.training is not None:
            restore = self.training.plan_restore(saved)
        if missing := sorted(table.parameters.keys() - values.keys()):
            raise KeyError(f"the file lacks the optimizer's parameter {missing[0]!r}")
        store = table.plan_store(values, "overwrite", restore)
        unwanted = table.values.keys() - values.keys()

        def load() -> None:
            store()
            for key in unwanted:
                del table.values[key]

        return load

    def _get(self, keys: list[str] | None, _: None) -> Action:
        table = self.table
        found = dict(table.values) if keys is None else {key: table.read(key) for key in keys}
        return lambda: found

    def _swap(self, values: Mapping[str, Any], _: None) -> Action:
        (key,) = values
        old = self.table.values.get(key)
        if key in self.table.parameters:
            old = copy_tree(old)
        return _then(self.table.plan_store(values, "overwrite"), lambda: {key: old})

    def _add(self, values: Mapping[str, Any], _: None) -> Action:
        (key,) = values
        add = self.table.plan_store(values, "accumulate")
        return _then(add, lambda: {key: self.table.values[key]})

    def _push(self, gradients: Mapping[str, Any], _: None) -> Action:
        training = self.trained()
        training.check_gradients(gradients)
        return training.plan_step([gradients])


def _then(first: Action, second: Action) -> Action:
    def both() -> Any:
        first()
        return second()

    return both
