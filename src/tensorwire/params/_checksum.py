"""A checkpoint's checksum: the SHA-256 of the whole file, with zeros in place of its own digits."""

import os
from collections.abc import Iterator
from typing import BinaryIO

from tensorwire.lowlevel import digest_of_pieces

KEY = "tensorwire.params.checksum"
BLANK = "0" * 64

# Quotes within a JSON string are escaped, so no name or value can hold these bytes.
_MARK = f'"{KEY}":"'.encode()
_LARGEST_HEADER = 100_000_000  # What safetensors reads.


def fill_in(file: BinaryIO) -> None:
    """Replace `BLANK` in a file that safetensors has just written."""
    found = _find(file)
    if found is None:
        raise ValueError("its header is too large for safetensors to read")
    digits = _digits(file, found)
    file.seek(found)
    file.write(digits)
    file.flush()


def verify(file: BinaryIO) -> bool:
    """Raise if the checksum is wrong. False if there is none to be found."""
    found = _find(file)
    if found is None:
        return False
    file.seek(found)
    if file.read(len(BLANK)) != _digits(file, found):
        raise ValueError("its checksum does not match")
    return True


def _find(file: BinaryIO) -> int | None:
    file.seek(0)
    length = int.from_bytes(file.read(8), "little")
    if length > min(_LARGEST_HEADER, os.fstat(file.fileno()).st_size):
        return None
    place = file.read(length).find(_MARK)
    return None if place < 0 else 8 + place + len(_MARK)


def _digits(file: BinaryIO, place: int) -> bytes:
    return digest_of_pieces(_blanked(file, place)).hex().encode()


def _blanked(file: BinaryIO, place: int) -> Iterator[bytes]:
    file.seek(0)
    yield file.read(place)
    yield BLANK.encode()
    file.seek(place + len(BLANK))
    while piece := file.read(1 << 20):
        yield piece
