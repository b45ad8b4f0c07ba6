"""`tw.spawn`: run a function as the ranks of a job, and return their results."""

import contextlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from tensorwire._base.arguments import checked_integer, checked_timeout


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
    # Here, so that `import tensorwire` does not pay for it.
    from tensorwire._tools.launch.spawn_parent import gather

    if not callable(fn):
        raise TypeError(f"fn must be callable, not {type(fn).__name__}")
    n, timeout = checked_integer("n", n, 1), checked_timeout(timeout)
    if not all(isinstance(text, str) for item in (env or {}).items() for text in item):
        raise TypeError("the names and values in env must be str")
    args = tuple(args)
    joins = _takes_communicator(fn, args)
    return gather((fn, args), n, joins=joins, timeout=timeout, env=env or {}, keep_going=keep_going)


def _takes_communicator(fn: Callable[..., Any], args: tuple[Any, ...]) -> bool:
    from tensorwire._tools.launch import lazy_annotations

    try:
        signature = lazy_annotations.signature(fn)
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
