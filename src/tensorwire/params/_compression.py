"""Encoding a client's requests, and keeping their error feedback."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tensorwire.codecs import Codec, _messages
from tensorwire.lowlevel import Array, is_array


class Compression:
    """Each method returns a message, and what to call once the server has accepted it.

    Calling that twice does no harm, so an interrupt in the middle can be made good.
    """

    def __init__(self) -> None:
        self._of_streams: dict[int, _messages.Remainders] = {}
        self._of_rows: dict[str, dict[int, Array]] = {}

    def of_values(
        self, values: Any, codec: Codec, stream: int | None
    ) -> tuple[Any, Callable[[], None]]:
        """`stream` tells gradients from sums. It is None for values that replace others."""
        held_back = None if stream is None else self._of_streams.setdefault(stream, {})
        message, remainders = _messages.encode(values, codec, held_back)
        return message, lambda: None if held_back is None else held_back.update(remainders)

    def of_added_rows(
        self, key: str, rows: Array, values: Any, codec: Codec
    ) -> tuple[Any, Callable[[], None]]:
        """What is held back belongs to a row, wherever in a later push that row comes."""
        if not (codec.error_feedback and is_array(values)):
            return self.of_values(values, codec, None)
        held_back = self._of_rows.setdefault(key, {})
        numbers, shape = rows.reshape(-1).tolist(), tuple(values.shape)
        if shape[: rows.ndim] != rows.shape:  # The server will say what is wrong.
            return self.of_values(values, codec, None)
        row_shape = shape[rows.ndim :]
        carried = np.zeros((len(numbers), *row_shape))
        for row, place in {row: place for place, row in enumerate(numbers)}.items():
            if row in held_back and held_back[row].shape == row_shape:
                carried[place] = held_back[row]
        message, remainders = _messages.encode(values, codec, {(): carried.reshape(shape)})
        totals: dict[int, Array] = {}
        if remainders:
            for row, rest in zip(numbers, remainders[()].reshape(carried.shape), strict=True):
                totals[row] = _saturating_sum(rest, totals[row]) if row in totals else rest.copy()
        return message, lambda: held_back.update(totals)


def _saturating_sum(one: Array, other: Array) -> Array:
    with np.errstate(over="ignore"):
        return np.asarray(np.nan_to_num(one + other))
