"""From Python 3.14 an annotation may name what does not exist, until something reads it.

`inspect.signature` and cloudpickle do read them, though `tw.spawn` needs none.
"""

import inspect
import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any

if sys.version_info >= (3, 14):
    from annotationlib import Format, ForwardRef, get_annotations

    def signature(function: Callable[..., Any]) -> inspect.Signature:
        return inspect.signature(function, annotation_format=Format.FORWARDREF)

    def reduce(item: object, usual: Callable[[object], Any]) -> Any:
        """As the pickler's `usual` reducer, but such annotations go as text."""
        if isinstance(item, ForwardRef):  # It would take all its module's globals along.
            return ForwardRef, (item.__forward_arg__,)
        try:
            return usual(item)
        except (NameError, AttributeError):
            if not isinstance(item, FunctionType):
                raise
            return usual(_annotated_with_text(item))

    def _annotated_with_text(function: FunctionType) -> FunctionType:
        copy = FunctionType(function.__code__, function.__globals__, closure=function.__closure__)
        for name in "name", "qualname", "module", "doc", "dict", "defaults", "kwdefaults":
            setattr(copy, f"__{name}__", getattr(function, f"__{name}__"))
        copy.__annotations__ = get_annotations(function, format=Format.STRING)
        return copy

else:

    def signature(function: Callable[..., Any]) -> inspect.Signature:
        return inspect.signature(function)

    def reduce(item: object, usual: Callable[[object], Any]) -> Any:
        return usual(item)
