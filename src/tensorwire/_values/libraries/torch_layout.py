"""Where this build of torch keeps what a call must know of a tensor and its storage.

No version is assumed. Each field is searched for in samples, by the value that torch reports for
it. If one is not found, every tensor is checked through Python, and resizing is not prevented.
"""

import ctypes
from typing import Any, NamedTuple

_WORD = ctypes.sizeof(ctypes.c_size_t)


class Offsets(NamedTuple):
    """The native `TorchLayout` says what each is."""

    tensor_impl: int
    tensor_storage: int
    tensor_keys: int
    storage_impl: int
    data: int
    nbytes: int
    resizable: int
    lazy_keys: int


def find(torch: Any) -> Offsets | None:
    try:
        # The first call may come under a mode that makes fake tensors, or inside a transform.
        with (
            torch._C.DisableTorchFunction(),
            torch._C._DisableTorchDispatch(),
            torch._C._DisableFuncTorch(),
        ):
            one, other = (_search(torch, count) for count in (1234, 4321))
    except (AttributeError, RuntimeError, ValueError):
        return None
    return one if one == other else None


def _search(torch: Any, count: int) -> Offsets:
    tensor = torch.empty(count, dtype=torch.complex64, device="cpu")
    storage = tensor.untyped_storage()
    size = _offset_of(storage.nbytes(), storage._cdata, words=10)
    flags = size + _WORD
    before = ctypes.string_at(storage._cdata + flags, _WORD)
    tensor.numpy()  # This is how torch itself makes a storage unresizable.
    after = ctypes.string_at(storage._cdata + flags, _WORD)
    (cleared,) = (n for n in range(_WORD) if (before[n], after[n]) == (1, 0))
    plain_keys = torch._C._dispatch_keys(tensor).raw_repr()
    torch._C._set_conj(tensor, True)
    torch._C._set_neg(tensor, True)
    keys = torch._C._dispatch_keys(tensor).raw_repr()
    return Offsets(
        tensor_impl=_offset_of(tensor._cdata, id(tensor), words=4),
        tensor_storage=_offset_of(storage._cdata, tensor._cdata, words=6),
        tensor_keys=_offset_of(keys, tensor._cdata, words=32),
        storage_impl=_offset_of(storage._cdata, id(storage), words=4),
        data=_offset_of(storage.data_ptr(), storage._cdata, words=6),
        nbytes=size,
        resizable=flags + cleared,
        lazy_keys=keys ^ plain_keys,
    )


def _offset_of(value: int, address: int, words: int) -> int:
    for offset in range(0, words * _WORD, _WORD):
        if ctypes.c_size_t.from_address(address + offset).value == value:
            return offset
    raise ValueError("the field is not there")
