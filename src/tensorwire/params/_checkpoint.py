"""The file that `save` writes. docs/guides/parameter-server.md specifies it.

Files outlive the code that wrote them: a change that older readers would misread needs a new
version, and every older version must still be read.
"""

import errno
import json
import math
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

import tensorwire as tw
from tensorwire import lowlevel
from tensorwire.lowlevel import Array, Library, allocating, numpy_dtype, to_numpy
from tensorwire.params import _checksum, _drafts
from tensorwire.params._objects import unbuilt
from tensorwire.params._protocol import owner_of

_FIRST, _SECOND = "1", "2"  # A file is of the first version that has all its kinds of node.
_VERSION_KEY, _CONTENTS_KEY = "tensorwire.params.version", "tensorwire.params.contents"
# What every supported release of safetensors reads through NumPy. The rest is stored as bytes.
_NATIVE = {"bool", "bfloat16", "float16", "float32", "float64"}
_NATIVE |= {f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)}
_MALFORMED = ValueError, TypeError, LookupError, AttributeError, OverflowError


def write(path: str | os.PathLike[str], snapshot: Mapping[str, Any]) -> None:
    lowlevel.require("safetensors", "params", "save()")
    from safetensors import SafetensorError

    save_file = lowlevel.require("safetensors.numpy", "params", "save()").save_file
    writer = _Writer(snapshot["values"])
    contents = {
        "values": {key: writer.node(value, key, key) for key, value in snapshot["values"].items()},
        "optimizer": writer.node(snapshot["optimizer"], "optimizer"),
        # Damage to the checksum's key must not pass for a file that never had one.
        "checksum": "sha256",
    }
    metadata = {
        _VERSION_KEY: writer.version,
        _CONTENTS_KEY: json.dumps(contents, allow_nan=False),
        _checksum.KEY: _checksum.BLANK,
    }
    target = Path(os.path.realpath(path))
    if target.exists() and not (target.is_file() or target.is_dir()):
        raise OSError(f"cannot write {target}: it is not a regular file, and would be replaced")

    def fill(draft: Path) -> None:
        save_file(writer.tensors, draft, metadata)
        with draft.open("r+b") as file:
            _checksum.fill_in(file)
            os.fsync(file.fileno())

    try:
        allocating(_drafts.replace, target, fill)
    except (SafetensorError, ValueError) as error:
        raise OSError(f"cannot write {target}: {error}") from None
    except OSError as error:
        if error.errno is None:  # Such as the TimeoutError of a signal's handler.
            raise
        raise OSError(error.errno, error.strerror, str(target)) from None


def read(path: str | os.PathLike[str]) -> dict[str, Any]:
    lowlevel.require("safetensors", "params", "load()")
    from safetensors import SafetensorError, safe_open

    numpy_dtype("bfloat16")  # This teaches NumPy the name, which safetensors relies on.
    with allocating(Path(path).open, "rb") as raw:
        try:
            verified = _checksum.verify(raw)
            # By its descriptor, because another save may have replaced the file since.
            with safe_open(f"/proc/self/fd/{raw.fileno()}", "np") as file:
                metadata = file.metadata() or {}
                if _checksum.KEY in metadata and not verified:
                    raise ValueError("its checksum is not where it was written")
                version = metadata.get(_VERSION_KEY)
                if version in (_FIRST, _SECOND):
                    return _snapshot(json.loads(metadata[_CONTENTS_KEY]), verified, file)
        except (SafetensorError, *_MALFORMED) as error:
            raise ValueError(f"{path} is damaged, or is not a safetensors file: {error}") from None
        except OSError as error:
            if f"(os error {errno.ENOMEM})" in str(error):  # As safetensors 0.7 puts it.
                raise MemoryError(f"there is no memory to map {path}") from None
            raise
    if version is None:
        raise ValueError(f"{path} was not written by save(); use store_many() for its tensors")
    raise ValueError(f"{path} is in version {version} of the format, and needs a newer tensorwire")


def _snapshot(contents: Any, verified: bool, file: Any) -> dict[str, Any]:
    if not verified and contents.keys() - {"values", "optimizer"}:
        raise ValueError("its checksum is missing")
    return {
        "values": {key: _value(node, file) for key, node in contents["values"].items()},
        "optimizer": _value(contents["optimizer"], file),
    }


def joined(shares: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """One snapshot out of those of all servers."""
    values, optimizer = {}, None
    for share in shares:
        values.update(share["values"])
        if optimizer is None:
            optimizer = share["optimizer"]
        elif share["optimizer"] is not None:
            optimizer["parameters"].update(share["optimizer"]["parameters"])
    return {"values": values, "optimizer": optimizer}


def shares_of(snapshot: Mapping[str, Any], servers: list[int]) -> dict[int, dict[str, Any]]:
    """The snapshot of each server, by rank."""
    optimizer = snapshot["optimizer"]
    shares: dict[int, dict[str, Any]] = {
        rank: {"values": {}, "optimizer": optimizer and optimizer | {"parameters": {}}}
        for rank in servers
    }
    for key, value in snapshot["values"].items():
        shares[owner_of(key, servers)]["values"][key] = value
    for key, entry in optimizer["parameters"].items() if optimizer else ():
        shares[owner_of(key, servers)]["optimizer"]["parameters"][key] = entry
    return shares


class _Writer:
    """Turns values into JSON, and collects their arrays."""

    def __init__(self, keys: Iterable[str]) -> None:
        self.tensors: dict[str, Array] = {}
        self.version = _FIRST
        self._keys = set(keys)
        self._taken = {"__metadata__"}

    def node(self, value: Any, name: str, key: str | None = None) -> Any:
        """`key` is given for a whole value, which has the first claim to its key as a name."""
        if type(value) not in (dict, list, tuple, str, tw.Unregistered):
            value = unbuilt(value)  # An optimizer's keys and sets may hold objects.
        if lowlevel.is_array(value):
            return {"array": self._array(value, name, key)}
        if isinstance(value, dict):
            pairs = [[self.node(k, name), self.node(v, f"{name}/{k}")] for k, v in value.items()]
            return {"dict": pairs}
        if isinstance(value, list | tuple):
            items = [self.node(item, f"{name}/{index}") for index, item in enumerate(value)]
            return {"list" if isinstance(value, list) else "tuple": items}
        if value is None or isinstance(value, bool | str):
            return value
        if isinstance(value, int):
            return {"int": hex(value)}
        if isinstance(value, float | bytes | memoryview):
            return {"float" if isinstance(value, float) else "bytes": value.hex()}
        return self._node_of_second_version(value, name)

    def _node_of_second_version(self, value: Any, name: str) -> Any:
        self.version = _SECOND
        if isinstance(value, tw.Unregistered):
            return {"object": {"name": value.name, "value": self.node(value.value, name)}}
        if isinstance(value, set | frozenset):
            items = [self.node(item, f"{name}/{index}") for index, item in enumerate(value)]
            return {"set" if isinstance(value, set) else "frozenset": items}
        if isinstance(value, complex):
            return {"complex": [value.real.hex(), value.imag.hex()]}
        if isinstance(value, bytearray):
            return {"bytearray": value.hex()}
        raise TypeError(f"cannot save {name}: its type is {type(value).__name__}")

    def _array(self, value: Any, name: str, key: str | None) -> dict[str, Any]:
        array = np.require(to_numpy(value), requirements="C")
        dtype = lowlevel.dtype_name(array.dtype)
        name = name.encode(errors="backslashreplace").decode()
        while name in self._taken or (name != key and name in self._keys):
            name += "_"
        self._taken.add(name)
        self.tensors[name] = array if dtype in _NATIVE else array.reshape(-1).view(np.uint8)
        library = Library.of(value)
        kind = library.saved_as or library.name
        return {"tensor": name, "kind": kind, "dtype": dtype, "shape": array.shape}


def _value(node: Any, file: Any) -> Any:
    match node:
        case None | bool() | str():
            return node
        case {"int": text}:
            return int(text, 16)
        case {"float": text}:
            return float.fromhex(text)
        case {"bytes": text}:
            return bytes.fromhex(text)
        case {"bytearray": text}:
            return bytearray.fromhex(text)
        case {"complex": [real, imaginary]}:
            return complex(float.fromhex(real), float.fromhex(imaginary))
        case {"set": items}:
            return {_value(item, file) for item in items}
        case {"frozenset": items}:
            return frozenset(_value(item, file) for item in items)
        case {"object": {"name": name, "value": inner}}:
            return tw.Unregistered(name, _value(inner, file))
        case {"list": items}:
            return [_value(item, file) for item in items]
        case {"tuple": items}:
            return tuple(_value(item, file) for item in items)
        case {"dict": pairs}:
            return {_value(key, file): _value(item, file) for key, item in pairs}
        case {"array": {"tensor": name, "kind": kind, "dtype": dtype, "shape": shape}}:
            # Safetensors panics if it finds no memory, so look for that first.
            itemsize = numpy_dtype(dtype).itemsize if dtype in _NATIVE else 1
            np.empty(math.prod(file.get_slice(name).get_shape()) * itemsize + (1 << 20), np.uint8)
            # A copy, so that nothing depends on the file staying as it is.
            stored = np.array(file.get_tensor(name)).reshape(-1).view(numpy_dtype(dtype))
            return lowlevel.from_numpy(stored.reshape(shape), Library.named(kind))
    raise ValueError(f"unknown entry {str(node)[:80]}")
