"""Checks of the arguments that many calls take."""

import math
import numbers
import operator
from typing import Any


def checked_integer(name: str, value: Any, lowest: float = 0, highest: float = math.inf) -> int:
    """`value` as an `int`. NumPy's integers pass, and `True` and `False` do not."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}")
    number = operator.index(value)
    if not lowest <= number <= highest:
        bounds = f"at least {lowest}" if highest == math.inf else f"from {lowest} to {highest}"
        raise ValueError(f"{name} must be {bounds}, not {number}")
    return number


def checked_rank(rank: object, size: int) -> int:
    """`rank` as an `int` below `size`, or the `TypeError` or `ValueError` that `send` raises."""
    number = checked_integer("a rank", rank, -math.inf)
    if not 0 <= number < size:
        raise ValueError(
            f"{number} is not a rank of this communicator, whose ranks are 0 to {size - 1}"
        )
    return number


def checked_timeout(timeout: object) -> float | None:
    """Seconds, or None for no limit."""
    if timeout is None:
        return None
    if isinstance(timeout, bool) or not isinstance(timeout, numbers.Real):
        raise TypeError(f"timeout must be a number of seconds or None, not {timeout!r}")
    if not float(timeout) >= 0:
        raise ValueError(f"timeout must be zero or more seconds, not {timeout!r}")
    return None if float(timeout) == math.inf else float(timeout)
