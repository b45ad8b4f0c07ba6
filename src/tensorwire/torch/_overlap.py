"""The steps of a coalesced call run one after another, so none may use what another wrote."""

from collections.abc import Sequence

from torch import Tensor

from tensorwire.lowlevel import Extent
from tensorwire.torch._arguments import plain


def check_independent(outputs: Sequence[Sequence[Tensor]], inputs: Sequence[Tensor]) -> None:
    """Step i writes `outputs[i]`, and reads `inputs[i]` if there is one."""
    if len(outputs) < 2:
        return
    uses = [(step, True, x) for step, outs in enumerate(outputs) for x in outs]
    uses += [(step, False, plain(x)) for step, x in enumerate(inputs)]
    uses = sorted((use for use in uses if use[2].numel()), key=lambda use: use[0])

    def matters(early: int, late: int) -> bool:
        # A later step may write what an earlier one has only read: that has been sent by then.
        return uses[early][1] and uses[early][0] != uses[late][0]

    if pair := Extent.find_overlap([_extent(x) for _, _, x in uses], matters):
        first, second = (uses[place][0] for place in pair)
        raise ValueError(
            f"tensors {first} and {second} of a coalesced call overlap in memory, and the call "
            "writes to them. Pass each tensor once, or pass a clone."
        )


def _extent(x: Tensor) -> Extent:
    itemsize = x.element_size()
    return Extent.of(x.data_ptr(), x.shape, [step * itemsize for step in x.stride()], itemsize)
