"""One file for each array library. Every file here is imported, so a new one is listed nowhere."""

import importlib
import pkgutil

for _file in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_file.name}")
