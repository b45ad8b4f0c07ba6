"""The steps of a coalesced call run one after another, so none may use what another wrote."""

from collections.abc import Sequence

from torch import Tensor

from tensorwire.lowlevel import Extent, near_pairs
from tensorwire.torch._arguments import plain


def check_independent(outputs: Sequence[Sequence[Tensor]], inputs: Sequence[Tensor]) -> None:
    """Step i writes `outputs[i]`, and reads `inputs[i]` if there is one."""
    if len(outputs) < 2:
        return
    uses = [(step, True, x) for step, outs in enumerate(outputs) for x in outs]
    uses += [(step, False, plain(x)) for step, x in enumerate(inputs)]
    uses = sorted((use for use in uses if use[2].numel()), key=lambda use: use[0])
    extents = [Extent.of_tensor(x) for _, _, x in uses]
    for early, late in near_pairs(extents):
        (first, writes, _), (second, _, _) = uses[early], uses[late]
        # A later step may write what an earlier one has only read: that has been sent by then.
        if writes and first != second and extents[early].overlaps(extents[late]):
            raise ValueError(
                f"tensors {first} and {second} of a coalesced call overlap in memory, and the call "
                "writes to them. Pass each tensor once, or pass a clone."
            )
