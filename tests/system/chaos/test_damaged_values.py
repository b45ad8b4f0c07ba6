"""The last decoder, which makes Python objects: tests/native fuzzes those below it."""

import random
import socket
import struct
import sys

import numpy as np
import pytest
from support.children import DEADLINE
from support.ranks import ranks

import tensorwire as tw
from tensorwire import _core

VALUES = [
    {"step": 7, ("a", 1.5, b"k"): [None, True, 2**70, "text", b"bytes"]},
    [np.arange(6, dtype="f4").reshape(2, 3), np.zeros((0, 3), "i8"), np.float16(1)],
    (np.array(["ab", "c"]), np.array([1], "M8[s]"), np.zeros(2, ">u4"), np.zeros(1, "i2,f4")),
]
HEAD_BYTES = 8 + 24  # a TCP record's header, then the envelope


def tapped_rank():
    """Rank 0 of two, and the socket on which rank 1 would be."""
    ours, theirs = socket.socketpair()
    engine = _core.Engine(0, 2, 0, 0)
    engine.attach_tcp(1, ours.detach(), DEADLINE, b"", None)
    return _core.Endpoint(engine, 0, [0, 1], DEADLINE, True, None), theirs


def on_the_wire(value):
    rank, wire = tapped_rank()
    with wire:
        rank.send(value, 1)
        return wire.recv(1 << 16)


def damage(record, dice):
    damaged = bytearray(record)
    [description_bytes] = struct.unpack_from("<I", record, 12)
    for _ in range(dice.randint(1, 2)):
        at = HEAD_BYTES + dice.randrange(description_bytes)
        damaged[at] = dice.choice((dice.randrange(16), dice.randrange(256), *b"O|V<"))
    return damaged


@pytest.mark.parametrize("value", VALUES)
@ranks(1, paths=("tcp",), joins=False)
def test_a_damaged_value_is_an_error_that_blocks_nothing(side, value):
    sys.modules.update(dict.fromkeys(("torch", "jax", "cupy", "paddle")))  # Too slow to import.
    dice = random.Random(0)
    record, after = on_the_wire(value), on_the_wire("after")
    outcomes = set()
    for _ in range(1500):
        rank, wire = tapped_rank()
        with wire:
            wire.sendall(damage(record, dice) + after)
            try:
                rank.recv(1)
                outcomes.add("decoded")
            except (TypeError, ValueError):
                pass
            except tw.PeerLostError as error:
                assert "it broke the protocol" in str(error)
                outcomes.add("cut off")
                continue
            assert rank.recv(1) == "after"
    assert outcomes >= {"decoded", "cut off"}
