"""`--replace-gloo` puts this folder on PYTHONPATH, so every Python runs this first.

It acts only once the program has imported torch: a script may set variables before it does so.
"""

import importlib.machinery
import importlib.util
import os
import sys
from collections.abc import Sequence
from types import ModuleType


class _AfterTorch:
    """An import hook that finds nothing itself, and adds a step to the loading of torch."""

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name != "torch":
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        later = [finder for finder in later if hasattr(finder, "find_spec")]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec is not None and spec.loader is not None:
            load = spec.loader.exec_module

            def load_and_replace(module: ModuleType) -> None:
                load(module)
                if module.__name__ == "torch":
                    _replace_gloo()

            spec.loader.exec_module = load_and_replace  # type: ignore[method-assign]
        return spec


def _replace_gloo() -> None:
    # The program may start a Python of another environment.
    if importlib.util.find_spec("tensorwire") is None:
        print(f"{sys.executable} has no tensorwire, so it keeps gloo", file=sys.stderr)
    else:
        importlib.import_module("tensorwire.torch._replace_gloo").install()


def _run_the_hidden_sitecustomize() -> None:
    # Nested commands may have put this folder on the path again, from any installation.
    ours = os.path.join("", "tensorwire", "torch", "_startup")
    elsewhere = [entry for entry in sys.path if not os.path.abspath(entry).endswith(ours)]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", elsewhere)
    if spec is not None and spec.loader is not None:
        sys.modules["sitecustomize"] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    if "torch" in sys.modules:  # A .pth file has imported it.
        _replace_gloo()
    else:
        sys.meta_path.insert(0, _AfterTorch())
    _run_the_hidden_sitecustomize()
