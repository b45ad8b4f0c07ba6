"""Error feedback: adding what one message leaves out to the next."""

from typing import Any

import numpy as np

from tensorwire.codecs import _messages
from tensorwire.codecs._base import Codec
from tensorwire.codecs._messages import Remainders, checked, encode, encode_after, gathered
from tensorwire.lowlevel import Array, is_array


class ErrorFeedback:
    """The remainders of one stream of messages. They move on only when one has been sent.

        message, remainders = feedback.encode(value, codec)
        begin_step(comm.isend, message, peer)
        feedback.held_back |= remainders

    The last line has no place for a signal handler, needs no memory, and may be repeated. Threads
    must take turns for all three, or two of them would send the same remainders.
    """

    def __init__(self) -> None:
        self.held_back: Remainders = {}

    def encode(self, value: object, codec: Codec) -> tuple[Any, Remainders]:
        """A message for `decode`, and what it leaves out of each leaf."""
        message, remainders = encode_after(self.held_back, value, codec)
        return message, self._with_room(remainders)

    def encode_rows(self, rows: Array, values: Any, codec: Codec) -> tuple[Any, Remainders]:
        """For additions to `table[rows]`. A remainder follows its row to its place in `rows`.

        Values that do not fit the rows get no feedback, and are left to the receiver to refuse.
        """
        values = gathered(values)
        if not is_array(values) or (shape := tuple(values.shape))[: rows.ndim] != rows.shape:
            return encode(values, codec), {}
        numbers, row_shape = rows.reshape(-1).tolist(), shape[rows.ndim :]
        carried = np.zeros((len(numbers), *row_shape))
        for row, place in {row: place for place, row in enumerate(numbers)}.items():
            if (earlier := self.held_back.get(row)) is not None and earlier.shape == row_shape:
                carried[place] = earlier
        message, remainders = encode_after({(): carried.reshape(shape)}, values, codec)
        totals: Remainders = {}
        if remainders:
            for row, rest in zip(numbers, remainders[()].reshape(carried.shape), strict=True):
                totals[row] = _saturating_sum(rest, totals[row]) if row in totals else rest.copy()
        return message, self._with_room(totals)

    def _with_room(self, remainders: Remainders) -> Remainders:
        for key in remainders:
            self.held_back.setdefault(key, None)
        return remainders


class Encoder:
    """Compresses one stream of values for plain `send`, and keeps its error feedback."""

    __module__ = "tensorwire.codecs"

    def __init__(self, codec: Codec) -> None:
        (self._codec,) = checked(known=[codec])
        self._feedback = ErrorFeedback()

    def encode(self, value: object) -> Any:
        """A value to send, for `decode`. It shares the leaves that pass untouched."""
        message, remainders = self._feedback.encode(value, self._codec)
        self._feedback.held_back |= remainders
        return message

    # A training checkpoint may hold an encoder. Its state, and the name below, are version 0.1's.
    def __getstate__(self) -> dict[str, Any]:
        return {"_codec": self._codec, "_remainders": self._feedback.held_back}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._codec, self._feedback = state["_codec"], ErrorFeedback()
        self._feedback.held_back |= state["_remainders"]


vars(_messages)["Encoder"] = Encoder


def _saturating_sum(one: Array, other: Array) -> Array:
    with np.errstate(over="ignore"):
        return np.asarray(np.nan_to_num(one + other))
