"""All that the native module takes from Python. Its stub declares the types, as `_Hooks`."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from tensorwire._base.sentinels import ANY, DEFAULT
from tensorwire._comm.collectives import calls as prepare
from tensorwire._comm.completion import wait_across
from tensorwire._comm.explain import error_of, explain_unbuilt, forked, no_collectives, taken
from tensorwire._values.arrays import build, dtype_of, export
from tensorwire._values.dtypes import numpy_dtype
from tensorwire._values.extents import Extent
from tensorwire._values.libraries.torch import torch_api
from tensorwire._values.registry import (
    UnbuiltError,
    Unregistered,
    by_class,
    by_name,
    flatten,
    leaves_unbuilt,
    unflatten,
)

if TYPE_CHECKING:
    from tensorwire._core import _AwaitingHooks, _GiftHooks, _StagingHooks, _TreeHooks

__all__ = [
    "ANY",
    "DEFAULT",
    "Mapping",
    "UnbuiltError",
    "Unregistered",
    "build",
    "by_class",
    "by_name",
    "dtype_of",
    "error_of",
    "explain_unbuilt",
    "export",
    "extent_of",
    "flatten",
    "forked",
    "leaves_unbuilt",
    "load_awaiting",
    "load_gifts",
    "load_staging",
    "load_trees",
    "no_collectives",
    "numpy_dtype",
    "prepare",
    "taken",
    "torch_api",
    "unflatten",
    "wait_across",
]

extent_of = Extent.of


def load_awaiting() -> "_AwaitingHooks":
    from tensorwire._comm import awaiting

    return awaiting


def load_gifts() -> "_GiftHooks":
    from tensorwire._values import gifts

    return gifts


def load_staging() -> "_StagingHooks":
    from tensorwire._values import staging

    return staging


def load_trees() -> "_TreeHooks":
    from tensorwire._comm.collectives import trees

    return trees
