"""Where this build of torch keeps what a call must know of a tensor and its storage.

No version is assumed. Each field is searched for in samples, by the value that torch reports for
it. If one is not found, every tensor is checked through Python, and resizing is not prevented.
"""

import ctypes
import operator
from collections.abc import Callable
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
    storage_object: int
    version_counter: int
    version: int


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
    (storage_object,) = _optional(_search_storage_object, torch, 1)
    version_counter, version = _optional(_search_version, torch, 2)
    return Offsets(
        tensor_impl=_offset_of(tensor._cdata, id(tensor), words=4),
        tensor_storage=_offset_of(storage._cdata, tensor._cdata, words=6),
        tensor_keys=_offset_of(keys, tensor._cdata, words=32),
        storage_impl=_offset_of(storage._cdata, id(storage), words=4),
        data=_offset_of(storage.data_ptr(), storage._cdata, words=6),
        nbytes=size,
        resizable=flags + cleared,
        lazy_keys=keys ^ plain_keys,
        storage_object=storage_object,
        version_counter=version_counter,
        version=version,
    )


def _optional(search: Callable[[Any], tuple[int, ...]], torch: Any, count: int) -> tuple[int, ...]:
    """For the fields that only save a call into torch. They are 0 if they are not found."""
    try:
        return search(torch)
    except (AttributeError, RuntimeError, ValueError):
        return (0,) * count


def _search_storage_object(torch: Any) -> tuple[int]:
    """Older versions mark the pointer once only the tensor keeps that object, and so fail here."""
    tensor = torch.empty(1, device="cpu")
    storage = tensor.untyped_storage()
    address, impl = id(storage), storage._cdata
    offset = _offset_of(address, impl, words=12)
    del storage
    if _word_at(impl + offset) != address or _word_at(address) == 0:  # Its reference count.
        raise ValueError("the storage does not keep its object")
    return (offset,)


def _search_version(torch: Any) -> tuple[int, int]:
    """A tensor shares its counter with `detach()` but not `data`. An inference tensor has none."""
    with torch.inference_mode(False):
        tensor = torch.empty(1, device="cpu")
        samples = [tensor, tensor.detach(), tensor.data]
    with torch.inference_mode():
        samples.append(torch.empty(1, device="cpu"))

    def is_counter(offset: int) -> bool:
        own, shared, separate, lacking = (_word_at(one._cdata + offset) for one in samples)
        return own == shared != separate and own != 0 != separate and lacking == 0

    (pointer,) = filter(is_counter, range(0, 16 * _WORD, _WORD))
    fields = (ctypes.c_uint32 * 6).from_address(_word_at(tensor._cdata + pointer))
    torch._C._increment_version([tensor] * 77)
    return pointer, 4 * operator.indexOf(fields, tensor._version)


def _word_at(address: int) -> int:
    return ctypes.c_size_t.from_address(address).value


def _offset_of(value: int, address: int, words: int) -> int:
    for offset in range(0, words * _WORD, _WORD):
        if _word_at(address + offset) == value:
            return offset
    raise ValueError("the field is not there")
