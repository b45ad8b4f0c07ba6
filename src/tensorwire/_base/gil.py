"""The binding and the patterns rely on the GIL, so the native module does not disclaim it.

A free-threaded Python therefore turns the GIL on as it imports that module, unless told not to.
"""

import sys


def require() -> None:
    if sys.version_info >= (3, 13) and not sys._is_gil_enabled():
        raise ImportError(
            "tensorwire needs the GIL, which PYTHON_GIL=0 or -X gil=0 keeps off: remove that "
            "setting, and Python turns the GIL on by itself",
            name="tensorwire",
        )
