"""Whether a call can write straight into its outputs, or has to go through copies of them."""

from collections.abc import Sequence

from torch import Tensor

from tensorwire.lowlevel import Extent


def are_entangled(outputs: Sequence[Sequence[Tensor]], inputs: Sequence[Tensor] = ()) -> bool:
    """Whether memory is used after it is written.

    The steps run one after another. Step i writes `outputs[i]`, and reads `inputs[i]` if there is
    one. It may write what it or an earlier step has only read, since that is sent or saved by then.
    """
    uses = [(step, False, x) for step, x in enumerate(inputs)]
    uses += [(step, True, x) for step, outs in enumerate(outputs) for x in outs]
    uses = sorted((use for use in uses if use[2].numel()), key=lambda use: use[:2])
    extents = [_extent(x) for _, _, x in uses]
    return Extent.find_overlap(extents, lambda early, _: uses[early][1]) is not None


def is_expanded(x: Tensor) -> bool:
    axes = zip(x.shape, x.stride(), strict=True)
    return x.numel() > 0 and any(length > 1 and step == 0 for length, step in axes)


def _extent(x: Tensor) -> Extent:
    itemsize = x.element_size()
    return Extent.of(x.data_ptr(), x.shape, [step * itemsize for step in x.stride()], itemsize)
