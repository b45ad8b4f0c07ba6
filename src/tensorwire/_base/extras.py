"""Saying which extra to install when an adapter's package is missing."""

from tensorwire._base import importing


def require(package: str, extra: str, needed_by: str) -> None:
    try:
        importing.load(package)
    except ModuleNotFoundError as error:
        if error.name != package:  # It is there, but broken.
            raise
        raise ModuleNotFoundError(
            f"{needed_by} needs {package}: pip install 'tensorwire[{extra}]'", name=package
        ) from None
