"""`tw.spawn`: run a function as the ranks of a job, and return their results."""

import contextlib
import math
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any


def spawn(
    fn: Callable[..., Any],
    n: int,
    args: Iterable[Any] = (),
    *,
    timeout: float | None = None,
    env: Mapping[str, str] | None = None,
    keep_going: bool = False,
) -> list[Any]:
    """Run `fn` in `n` new processes and return its results in rank order.

    If `fn` needs one more positional argument than `args` supplies, it is called as
    `fn(comm, *args)` with a communicator that is closed when the process exits, or after 3 s if
    threads hold that up. Otherwise it is called as `fn(*args)` and may call `tw.init()` itself.
    Closures, lambdas and notebook functions work.

    When a rank fails, the others are ended and its exception is raised here, with its rank and
    traceback attached. A rank that dies without one gives a `tw.Error`. With `keep_going`, the
    others run on, and the exception takes the place of that rank's result. After `timeout` seconds
    all ranks are ended and `tw.TimeoutError` is raised. `env` adds to the ranks' environment.
    """
    from tensorwire._tools.launch.spawn_parent import (
        gather,  # `import tensorwire` does not pay for this.
    )

    if not callable(fn):
        raise TypeError(f"fn must be callable, not {type(fn).__name__}")
    if isinstance(n, bool) or not hasattr(n, "__index__"):
        raise TypeError(f"n must be an int, not {type(n).__name__}")
    if n < 1:
        raise ValueError(f"n must be at least 1, not {n}")
    if timeout is not None and not timeout >= 0:
        raise ValueError(f"timeout must be None, or 0 or more seconds, not {timeout}")
    if not all(isinstance(text, str) for item in (env or {}).items() for text in item):
        raise TypeError("the names and values in env must be str")
    args = tuple(args)
    return gather(
        (fn, args),
        operator.index(n),
        joins=_takes_communicator(fn, args),
        timeout=None if timeout == math.inf else timeout,
        env=env or {},
        keep_going=keep_going,
    )


def _takes_communicator(fn: Callable[..., Any], args: tuple[Any, ...]) -> bool:
    import inspect

    try:
        signature = inspect.signature(fn)
    except ValueError:
        return False
    with contextlib.suppress(TypeError):
        signature.bind(*args)
        return False
    try:
        signature.bind(None, *args)
    except TypeError as error:
        raise TypeError(f"fn cannot be called as fn(*args) or fn(comm, *args): {error}") from None
    return True
