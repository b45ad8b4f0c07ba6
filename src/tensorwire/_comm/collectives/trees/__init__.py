"""`all_reduce` of a tree: what the native module asks of Python, as `_core._TreeHooks`."""

from tensorwire._comm.collectives.arithmetic import check_op
from tensorwire._comm.collectives.trees.outline import is_one_array
from tensorwire._comm.collectives.trees.planning import recipe_for
from tensorwire._comm.collectives.trees.ties import find_ties

__all__ = ["check_op", "find_ties", "is_one_array", "recipe_for"]
