"""The values that one server holds. Their registered objects are all `tw.Unregistered`.

An update comes in two steps. Planning it checks everything and allocates what it needs, and
changes nothing that a client could see. If the function that planning returns then fails for want
of memory, it has changed nothing either.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np

import tensorwire as tw
from tensorwire.lowlevel import (
    Array,
    Library,
    Path,
    copy_tree,
    from_numpy,
    is_array,
    leaves,
    map_leaves,
    path_text,
    to_numpy,
)
from tensorwire.params._layout import (
    NUMBERS,
    array_text,
    check_same_layout,
    leaf_text,
    type_around,
)

Action: TypeAlias = Callable[[], Any]


class Table:
    def __init__(self) -> None:
        self.values: dict[str, Any] = {}
        self.parameters: dict[str, Any] = {}
        """The optimizer's tensors. They share memory with the values of the same keys."""
        self._readers: list[tuple[tw.Request[None], set[str]]] = []

    def read(self, key: str) -> Any:
        try:
            return self.values[key]
        except KeyError:
            raise KeyError(f"there is no key {key!r} on the parameter server") from None

    def follow_parameters(self) -> None:
        """Their owner may have given them other memory, as `model.double()` does."""
        self.values.update({key: one.detach() for key, one in self.parameters.items()})

    def lend(self, keys: Iterable[str], reply: tw.Request[None]) -> None:
        """Note that a reply which is still on its way reads these values."""
        self._readers = [reader for reader in self._readers if not reader[0].done()]
        self._readers.append((reply, set(keys)))

    def reclaim(self, key: str) -> Any:
        """The value, safe to change in place. A slow reader keeps the old memory to itself."""
        value = self.read(key)
        readers = [keys for reply, keys in self._readers if key in keys and not reply.done()]
        if readers:
            if key in self.parameters:
                value = self.parameters[key].data = value.clone()
            else:
                value = copy_tree(value)
            self.values[key] = value
            for keys in readers:
                keys.remove(key)
        return value

    def plan_store(
        self, values: Mapping[str, Any], mode: str, first: Action | None = None
    ) -> Action:
        """The action returns how many were stored. If its `first` step raises, it stores none."""
        fresh: list[str] = []
        replacing: dict[str, Any] = {}
        writes: list[tuple[Array, Array]] = []
        count = 0
        for key, value in values.items():
            if key not in self.values:
                if mode == "accumulate":
                    _check_numbers(key, value)
                fresh.append(key)
                replacing[key] = value
            elif mode == "first":
                continue
            elif mode == "accumulate":
                replacing[key] = self._plan_sum(key, value, writes)
            elif key in self.parameters:
                check_same_layout(key, self.values[key], value)
                writes.append((to_numpy(self.reclaim(key)), to_numpy(value)))
            else:
                replacing[key] = value
            count += 1

        def store() -> int:
            try:
                for key in fresh:  # The dict may have to grow.
                    self.values[key] = None
                if first is not None:
                    first()
            except Exception:
                for key in fresh:
                    self.values.pop(key, None)
                raise
            for target, source in writes:
                if mode == "accumulate":
                    target += source
                else:
                    target[...] = source
            self.values.update(replacing)
            return count

        return store

    def plan_delete(self, key: str) -> Action:
        self.read(key)
        if key in self.parameters:
            raise ValueError(f"{key!r} belongs to the server's optimizer, and cannot be deleted")
        return lambda: self.values.__delitem__(key)

    def pull_rows(self, key: str, rows: Array) -> Any:
        table = self._rows_of(key, rows)
        return from_numpy(table.take(rows, axis=0), Library.of(self.values[key]))

    def plan_push_rows(self, values: Any, key: str, rows: Array, mode: str) -> Action:
        table = self._rows_of(key, rows)
        wanted = array_text(table.dtype, rows.shape + table.shape[1:])
        if leaf_text(values) != wanted:
            raise ValueError(f"these rows of {key!r} are {wanted}, but got {leaf_text(values)}")
        new = to_numpy(values).reshape(rows.size, *table.shape[1:])
        distinct, firsts, places = np.unique(rows.reshape(-1)[::-1], True, True)
        if mode == "overwrite":
            result = new[::-1][firsts]
        else:
            _check_numbers(key, values)
            result = table[distinct]
            if distinct.size == rows.size:
                result += new[::-1][firsts]
            else:
                np.add.at(result, places[::-1], new)
        value = self.reclaim(key)
        table = to_numpy(value) if _is_mutable(value) else to_numpy(value).copy()

        def write() -> None:
            table[distinct] = result
            if not _is_mutable(value):
                self.values[key] = from_numpy(table, Library.of(value))

        return write

    def _rows_of(self, key: str, rows: Array) -> Array:
        value = self.read(key)
        if not is_array(value) or not (table := to_numpy(value)).ndim:
            raise TypeError(f"{key!r} has no rows: it is {leaf_text(value)}")
        outside = rows[(rows < 0) | (rows >= len(table))]
        if outside.size:
            raise IndexError(f"row {outside[0]} is out of range: {key!r} has {len(table)} rows")
        return table

    def _plan_sum(self, key: str, delta: Any, writes: list[tuple[Array, Array]]) -> Any:
        _check_numbers(key, delta)
        held = dict(leaves(self.values[key]))
        delta = map_leaves(lambda path, leaf: _scalar_like(held.get(path), leaf), delta)
        check_same_layout(key, self.values[key], delta)
        deltas = dict(leaves(delta))

        def add(path: Path, leaf: Any) -> Any:
            if not is_array(leaf):
                return leaf + deltas[path]
            if _is_mutable(leaf):
                writes.append((to_numpy(leaf), to_numpy(deltas[path])))
                return leaf
            total = np.asarray(to_numpy(leaf) + to_numpy(deltas[path]))
            return from_numpy(total, Library.of(leaf))

        return map_leaves(add, self.reclaim(key))


def _check_numbers(key: str, value: Any) -> None:
    for path, leaf in leaves(value):
        if is_array(leaf):
            dtype = to_numpy(leaf).dtype
            addable = dtype.kind in "biufc" or dtype.isbuiltin == 2  # The latter are ml_dtypes'.
        else:
            addable = type(leaf) in NUMBERS
        if not addable:
            where = f"{key!r}{path_text(path)}{type_around(path, value)}"
            raise TypeError(f"{where} is {leaf_text(leaf)}, and cannot be added")


def _scalar_like(held: Any, given: Any) -> Any:
    """Python's numbers and 0-d arrays may be added to each other, unless that cuts a part off."""
    if type(held) in NUMBERS and is_array(given) and given.ndim == 0:
        return to_numpy(given).item()
    if type(given) in NUMBERS and is_array(held) and held.ndim == 0:
        dtype = to_numpy(held).dtype
        narrower = {int: "b", float: "biu", complex: "biufV"}[type(given)]
        if dtype.kind not in narrower:
            return np.asarray(given, dtype)
    return given


def _is_mutable(array: Any) -> bool:
    """Whether `to_numpy` gives its own memory, and that may be written."""
    return Library.of(array).shares_memory
