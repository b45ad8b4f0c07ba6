"""Errors that a program written for gloo catches, by their type or by their words."""

import tensorwire as tw


class ArgumentValueError(ValueError, RuntimeError):
    pass


class ArgumentTypeError(TypeError, RuntimeError):
    pass


def refused(error: ValueError | TypeError, gloos_words: str | None = None) -> Exception:
    """The same error, which `except RuntimeError` also catches."""
    kind = ArgumentValueError if isinstance(error, ValueError) else ArgumentTypeError
    twin = kind(f"{error} ({gloos_words})" if gloos_words else str(error))
    vars(twin).update(vars(error))
    return twin.with_traceback(error.__traceback__)


def timed_out(error: tw.TimeoutError, seconds: float) -> tw.TimeoutError:
    return tw.TimeoutError(f"Timed out waiting {round(seconds * 1000)}ms: {error}")
