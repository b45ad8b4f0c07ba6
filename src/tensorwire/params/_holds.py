"""The requests that a server holds, indexed by the keys that they touch."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from tensorwire.codecs import Codec
from tensorwire.params import _protocol as protocol
from tensorwire.params._layout import layout_of
from tensorwire.params._table import Action

_CHANGES = protocol.WRITES | {protocol.DELETE, protocol.PUSH_ROWS, protocol.PUSH}


@dataclass(slots=True, eq=False)
class Part:
    """What a request asks of this server."""

    client: int
    call_id: int
    operation: int
    payload: Any
    option: Any
    encoding: int
    codec: Codec | None
    plan: Action | None = None
    """Its plan when it was prepared, which is kept only for the memory that it has set aside."""
    abandoned: bool = False

    def keys(self) -> Collection[str] | None:
        """None stands for all that there are or could be."""
        match self.operation:
            case protocol.KEYS | protocol.SAVE | protocol.LOAD:
                return None
            case protocol.DELETE | protocol.PULL_ROWS:
                return [self.payload]
            case protocol.PUSH_ROWS:
                return [self.option[0]]
            case protocol.CONFIGURE | protocol.BARRIER | protocol.JOIN:
                return ()
        keys: Collection[str] | None = self.payload
        return keys


class HeldParts:
    def __init__(self) -> None:
        self.parts: dict[int, dict[int, Part]] = {}
        """By client and call."""
        self._readers: dict[str | None, int] = {}
        self._writers: dict[str | None, int] = {}
        self._shapers: dict[str, dict[Part, None]] = {}

    def get(self, client: int, call_id: int) -> Part | None:
        return self.parts.get(client, {}).get(call_id)

    def add(self, part: Part) -> None:
        self.parts.setdefault(part.client, {})[part.call_id] = part
        self._count(part, 1)
        for key in part.payload if part.operation in protocol.WRITES else ():
            self._shapers.setdefault(key, {})[part] = None

    def pop(self, client: int, call_id: int) -> Part | None:
        part = self.get(client, call_id)
        if part is not None:
            _remove(self.parts, client, call_id)
            self._count(part, -1)
            for key in part.payload if part.operation in protocol.WRITES else ():
                _remove(self._shapers, key, part)
        return part

    def conflict_with(self, part: Part) -> bool:
        """Whether it could matter if this comes before or after one of them."""
        keys = part.keys()
        counts = [self._writers, self._readers] if part.operation in _CHANGES else [self._writers]
        if keys is None:
            return any(counts)
        return any(None in count or not count.keys().isdisjoint(keys) for count in counts)

    def check_shapes(self, values: Mapping[str, Any]) -> None:
        """What was prepared has been promised to succeed, so its keys must keep their shapes."""
        for key, value in values.items():
            if key in self._shapers:
                part = next(iter(self._shapers[key]))  # They all agree.
                if layout_of(value) != layout_of(part.payload[key]):
                    raise ValueError(
                        f"rank {part.client} is just writing another shape or dtype to {key!r}"
                    )

    def _count(self, part: Part, change: int) -> None:
        count, keys = self._writers if part.operation in _CHANGES else self._readers, part.keys()
        for key in [None] if keys is None else keys:
            if total := count.get(key, 0) + change:
                count[key] = total
            else:
                count.pop(key)


def _remove(index: dict[Any, dict[Any, Any]], outer: object, inner: object) -> None:
    del index[outer][inner]
    if not index[outer]:
        del index[outer]
