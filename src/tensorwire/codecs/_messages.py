"""Applying a codec to the leaves of a value.

A message is the value with None in the place of each encoded leaf, the codec's name, and the
encoded leaves by their numbers. Registered objects travel as what they flatten to, so that no
`unflatten` sees a None. Their types then follow as one more item, as do those of a payload.
"""

import contextlib
import contextvars
from collections.abc import Iterable
from typing import Any, TypeAlias

import numpy as np

import tensorwire as tw
from tensorwire.codecs._base import GREATEST, Codec, narrowed
from tensorwire.codecs._cast import Cast
from tensorwire.codecs._quantize import Quantize
from tensorwire.codecs._top_k import TopK
from tensorwire.lowlevel import (
    Array,
    Library,
    Path,
    Take,
    copy_tree,
    from_numpy,
    is_array,
    join_types,
    leaves,
    new_lock,
    numpy_dtype,
    path_text,
    replace_leaves,
    split_types,
    to_numpy,
)

Remainders: TypeAlias = dict[Any, Any]
"""What error feedback holds back: an array or None, by a leaf's path or a row's number."""
Description: TypeAlias = tuple[str, dict[str, Any] | None]

_BUILT_IN: dict[str, Codec] = {codec.name: codec for codec in (Cast(), Quantize(), TopK(1))}
# The arguments with which another rank makes a like codec. A subclass does not count as built in.
_SETTINGS = {Cast: ["dtype"], Quantize: ["bits", "bucket", "stochastic"], TopK: ["fraction", "k"]}
_WORKING_DTYPES = {"float16": "f4", "bfloat16": "f4", "float32": "f4", "float64": "f8"}
_counting = new_lock()


def checked(codec: Codec | None = None, known: Iterable[Codec] = ()) -> list[Codec]:
    """A call's `codec`, if any, and its `known_codecs`. `TypeError` if one is no codec."""
    codecs = [*known] if codec is None else [codec, *known]
    for one in codecs:
        if not isinstance(one, Codec):
            raise TypeError(f"a codec is an instance of tensorwire.codecs.Codec, not {one!r}")
    return codecs


def encode(value: object, codec: Codec) -> Any:
    """A value to send, for `decode`, without error feedback. It shares the untouched leaves."""
    return encode_after(None, value, codec)[0]


def encode_after(
    held_back: Remainders | None, value: object, codec: Codec
) -> tuple[Any, Remainders]:
    """The message, and what to hold back once it is sent. None turns error feedback off."""
    # In a context of its own, since an interrupt can keep `np.errstate` from restoring itself.
    return contextvars.copy_context().run(_encode, held_back, value, *checked(known=[codec]))


def _encode(held_back: Remainders | None, value: object, codec: Codec) -> tuple[Any, Remainders]:
    encoded, remainders = {}, {}
    tree, types = split_types(value)
    for number, (path, given) in enumerate(leaves(tree)):
        leaf = gathered(given)
        array = _compressible(path, leaf)
        if array is None or (array.itemsize == 2 and isinstance(codec, Cast)):
            continue
        working = np.ascontiguousarray(array, _WORKING_DTYPES[array.dtype.name])
        if held_back is not None and codec.error_feedback:
            earlier = held_back.get(path)
            payload, remainders[path] = _feed_back(codec, working, earlier, array.dtype)
        else:
            payload = _encode_leaf(codec, working)
        payload, its_types = (payload, {}) if type(codec) in _SETTINGS else split_types(payload)
        _count(codec, array.nbytes, payload)
        entry = Library.of(leaf).number, array.dtype.name, array.shape, payload
        encoded[number] = (*entry, its_types) if its_types else entry
    message = replace_leaves(tree, dict.fromkeys(encoded)), codec.name, encoded
    return (*message, types) if types else message, remainders


def gathered(leaf: Any) -> Any:
    """The array that a `tw.take` of floats stands for. Anything else stays as it is."""
    if type(leaf) is Take and str(getattr(leaf, "dtype", "")).split(".")[-1] in _WORKING_DTYPES:
        return leaf.gather()
    return leaf


def decode(message: Any, *codecs: Codec, repeatable: bool = False, builds: bool = True) -> Any:
    """The value that was encoded, as nearly as its codec allows.

    The built-in codecs are always known. Pass any codec of your own that the sender may have used.
    With `repeatable` the message stays as it was, even if such a codec works in its payload.
    Unless it `builds` them, registered objects stay `tw.Unregistered`.
    """
    match message:
        case (rest, str(name), dict(encoded)):
            types: dict[int, list[str]] = {}
        case (rest, str(name), dict(encoded), dict(types)):
            pass
        case _:
            raise ValueError("this value was not made by an Encoder")
    codec = _named(name, checked(known=codecs))
    tree = replace_leaves(rest, contextvars.copy_context().run(_decode, encoded, codec, repeatable))
    try:
        return join_types(tree, types, builds=builds)
    except tw.MismatchError as error:
        vars(error)["value"] = join_types(tree, types, builds=False)
        error.args = (
            f"{error}. Nothing is lost: the decoded parts are this error's .value, and are what "
            "the same call returns inside `with tw.as_unregistered():`.",
        )
        raise


def _decode(encoded: dict[int, Any], codec: Codec, repeatable: bool) -> dict[int, Any]:
    decoded, name = {}, codec.name
    for number, (kind, dtype, shape, sent, *types) in encoded.items():
        payload = copy_tree(sent) if repeatable and type(codec) not in _SETTINGS else sent
        if types:  # In an empty context, since the codec needs them even under `as_unregistered`.
            payload = contextvars.Context().run(join_types, payload, types[0])
        array = np.asarray(codec.decode(payload, shape))
        if array.shape != shape:
            raise ValueError(f"{name}.decode returned the shape {array.shape} instead of {shape}")
        with np.errstate(all="ignore"):
            decoded[number] = from_numpy(
                narrowed(array, numpy_dtype(dtype)), Library.numbered(kind)
            )
    return decoded


def describe(codec: Codec) -> Description:
    """A value to send, with which another rank can encode as this codec does."""
    names = _SETTINGS.get(type(codec))
    return codec.name, {name: getattr(codec, name) for name in names} if names else None


def from_description(description: Description, *codecs: Codec) -> Codec:
    """The codec that `describe` was given: a new built-in one, or one of `codecs`."""
    name, settings = description
    return _named(name, codecs) if settings is None else type(_BUILT_IN[name])(**settings)


def _named(name: str, codecs: Iterable[Codec]) -> Codec:
    for codec in (*codecs, *_BUILT_IN.values()):
        if codec.name == name:
            return codec
    raise ValueError(f"the codec {name!r} is not built in, so both sides must be given it")


def _compressible(path: Path, leaf: object) -> Array | None:
    if not is_array(leaf):
        return None
    try:
        array = to_numpy(leaf)
    except TypeError as error:
        refusal = TypeError(f"cannot send value{path_text(path)}: {error}")
        vars(refusal).update(path=path, reason=str(error))
        raise refusal from None
    is_float = array.dtype.isnative and array.dtype.name in _WORKING_DTYPES
    return array if is_float and array.ndim > 0 and array.size > 0 else None


def _feed_back(
    codec: Codec, given: Array, earlier: Array | None, dtype: np.dtype[Any]
) -> tuple[Any, Array]:
    """The payload for `given` plus what was held back `earlier`, and what it leaves out."""
    if earlier is not None and earlier.shape != given.shape:
        earlier = None
    if type(codec) is Quantize and codec.bits == 1 and codec.stochastic:
        # With two levels, a random error can be the whole range, which could then keep doubling.
        codec = Quantize(1, codec.bucket)
    with np.errstate(all="ignore"):
        total = given.copy() if earlier is None else _finite_sum(given, earlier)
        # A codec of the user's may return views of what is about to be overwritten.
        payload = _encode_leaf(codec, total if type(codec) in _SETTINGS else total.copy())
        spoiled = _subtract_sent(codec, total, payload, dtype)
    if earlier is not None and spoiled is not None and np.isfinite(given[spoiled]).any():
        return _feed_back(codec, given, None, dtype)  # The sum was too much for the codec.
    return payload, total


def _subtract_sent(codec: Codec, array: Array, payload: Any, dtype: np.dtype[Any]) -> Array | None:
    """Leave in `array` what the receiver of `payload` lacks of it.

    Returns a mask of the places, if any, where that was not finite and is now zero.
    """
    if type(codec) is TopK:  # Only a few places change. A subclass may have another payload.
        places, values = payload
        rounding = 0 if dtype == values.dtype else values - narrowed(values, dtype)
        array.reshape(-1)[places.astype(np.intp)] = np.where(np.isfinite(rounding), rounding, 0)
        return None
    array -= narrowed(np.asarray(codec.decode(payload, array.shape)), dtype)
    spoiled: Array = ~np.isfinite(array)
    if not spoiled.any():
        return None
    array[spoiled] = 0  # Otherwise one NaN would spoil every later message.
    return spoiled


def _finite_sum(given: Array, earlier: Array) -> Array:
    """Finite wherever `given` is."""
    total: Array
    if earlier.dtype == given.dtype:
        with contextlib.suppress(FloatingPointError), np.errstate(over="raise"):
            total = given + earlier
            return total
    limit = GREATEST[given.dtype.name]
    total = np.add(given, earlier, dtype=given.dtype)
    total.clip(-limit, limit, out=total)
    np.copyto(total, given, where=~np.isfinite(given))
    return total


def _encode_leaf(codec: Codec, array: Array) -> Any:
    view = array.view()
    view.flags.writeable = False
    return codec.encode(view)


def _count(codec: Codec, nbytes: int, payload: object) -> None:
    sizes = (
        len(part) if isinstance(part, bytes | bytearray) else getattr(part, "nbytes", 0)
        for _, part in leaves(payload)
    )
    with _counting:  # Through vars(), since a subclass may be a frozen dataclass.
        vars(codec).update(bytes_in=codec.bytes_in + nbytes, bytes_out=codec.bytes_out + sum(sizes))
