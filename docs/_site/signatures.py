"""A Griffe extension that shows signatures as a user calls them."""

import re
from typing import Any

import griffe

# What a stub's `= ...` stands for. Other private defaults are shown as `...`.
DEFAULTS = {"timeout": "DEFAULT", "src": "ANY"}


class PublicSignatures(griffe.Extension):
    def on_class_members(self, *, cls: griffe.Class, **_: Any) -> None:
        # In a stub, overloads have no implementation to stand for them.
        for name, overloads in cls.overloads.items():
            if overloads and name not in cls.members:
                cls.set_member(name, overloads[-1])

    def on_package(self, *, pkg: griffe.Module, **_: Any) -> None:
        lowlevel = pkg["lowlevel"]
        for name, attribute in lowlevel.attributes.items():
            if not attribute.is_alias and isinstance(attribute.value, griffe.ExprAttribute):
                lowlevel.set_member(name, _as_function(attribute))

    def on_function(self, *, func: griffe.Function, **_: Any) -> None:
        _tidy(func)


def _as_function(attribute: griffe.Attribute) -> griffe.Function:
    """Such as `set_fit = _Communicator._set_fit`, whose first argument is the method's `self`."""
    owner, name = str(attribute.value).split(".")
    method = attribute.parent[owner][name]
    first = ("request", "Request[Any]") if owner == "_Request" else ("comm", "Communicator")
    kind = griffe.ParameterKind.positional_only
    own = griffe.Parameter(first[0], annotation=first[1], kind=kind)
    function = griffe.Function(
        attribute.name,
        parameters=griffe.Parameters(own, *[*method.parameters][1:]),
        returns=method.returns,
        docstring=attribute.docstring,
    )
    _tidy(function)
    return function


def _tidy(function: griffe.Function) -> None:
    function.returns = _public(function.returns)
    for parameter in function.parameters:
        parameter.annotation = _public(parameter.annotation)
        if re.fullmatch(r"\.\.\.|_[A-Z_]+", str(parameter.default)):
            parameter.default = DEFAULTS.get(parameter.name, "...")


def _public(annotation: object) -> str | None:
    if annotation is None:
        return None
    text = str(annotation).replace("_Pattern", "int | Wildcard").replace("SupportsIndex", "int")
    return re.sub(r"\b_(?=[A-Z])|_co\b|\b_core\.", "", text)
