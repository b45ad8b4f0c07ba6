"""Finding the tensors of a value whose gradients must come back."""

from typing import Any

import torch

from tensorwire.lowlevel import Take, leaves, path_text, replace_leaves


def tracked_in(tree: Any) -> tuple[Any, dict[int, torch.Tensor]]:
    """The tree to send, and those tensors by their numbers among its leaves."""
    tracked: dict[int, torch.Tensor] = {}
    gathered: dict[int, torch.Tensor] = {}
    for number, (path, leaf) in enumerate(leaves(tree) if torch.is_grad_enabled() else ()):
        if not _requires_grad(leaf):
            continue
        if isinstance(leaf, Take):
            tracked[number] = gathered[number] = leaf.gather()
        elif isinstance(leaf, torch.Tensor):
            tracked[number] = leaf
        else:
            raise TypeError(
                f"cannot send value{path_text(path)}: a set has no order by which a gradient could "
                "find its tensor; use a list, or detach the tensor"
            )
    return replace_leaves(tree, gathered) if gathered else tree, tracked


def _requires_grad(leaf: Any) -> bool:
    if isinstance(leaf, set | frozenset):
        return any(_requires_grad(inner) for _, inner in leaves([*leaf]))
    tensor = leaf.array if isinstance(leaf, Take) else leaf
    return isinstance(tensor, torch.Tensor) and tensor.requires_grad
