"""Importing a package when it is first needed, which may come during a shortage."""

import importlib
import re
import shlex
from functools import cache
from types import ModuleType

from tensorwire._base import locks

# The dynamic loader gives its reason only in words.
_NO_ROOM = re.compile(r"failed to map segment|cannot map zero-fill|[Cc]annot allocate memory$")


def load(package: str) -> ModuleType:
    try:
        return locks.allocating(importlib.import_module, package)
    except (ImportError, OSError) as error:
        if _NO_ROOM.search(str(error)):
            raise MemoryError(f"there is no memory to import {package}: {error}") from error
        raise


def require(module: str, extra: str, needed_by: str) -> ModuleType:
    """Import it. If its package is missing, the error says how to install that extra."""
    package = module.partition(".")[0]
    try:
        return load(module)
    except ModuleNotFoundError as error:
        if error.name != package:  # It is there, but broken.
            raise
        raise ModuleNotFoundError(
            f"{needed_by} needs {package}: {_how_to_install(extra)}", name=package
        ) from None


def _how_to_install(extra: str) -> str:
    """By the extra's own requirements, since the name tensorwire is not ours on any index."""
    from importlib import metadata  # It is slow to import.

    try:
        declared = metadata.requires("tensorwire") or []
    except metadata.PackageNotFoundError:
        declared = []
    marker = re.compile(rf"""; *extra == ["']{re.escape(extra)}["']$""")
    wanted = [marker.sub("", one).strip() for one in declared if marker.search(one)]
    if not wanted:
        return f"pip install {shlex.quote(f'.[{extra}]')} in a clone of tensorwire"
    return f"pip install {shlex.join(wanted)}"


@cache
def installed(package: str) -> ModuleType | None:
    try:
        module = load(package)
    except ImportError:
        return None
    return module if module.__file__ else None  # Otherwise it is just a folder of that name.
