"""Registered objects and the other kinds of value, through a codec."""

import collections
import enum
import types

import numpy as np
import pytest
from support.boxes import Box
from support.ranks import ranks

import tensorwire as tw
from tensorwire import codecs, lowlevel

shm = {"paths": ["shm"]}


@ranks(2, **shm)
def test_unflatten_runs_once_at_the_receiver_on_the_decoded_arrays(comm):
    Box.enrol()
    Pair = tw.register(collections.namedtuple("Pair", "a b" if comm.rank else "b a"))
    Kind = tw.register(
        enum.Enum("Kind", {"A": (1, 2), "B": (3, 4)}), lambda k: k.value, lambda v: Kind(v)
    )
    x, rest = np.linspace(1, 2, 99), [{Kind.A, 2}, 1j, bytearray(b"a")]
    if comm.rank == 0:
        value = {
            Kind.A: [Kind.B, Box(Box(x))],
            "pair": Pair(a=-x, b=types.MappingProxyType({0: x})),
        }
        comm.send(codecs.encode(value | {"rest": rest}, codec := codecs.Cast()), 1)
        assert not Box.built and codec.bytes_out == 3 * 2 * x.size
        return
    message, rounded = comm.recv(0), x.astype("f2")
    assert not Box.built
    got = codecs.decode(message)
    assert got[Kind.A][0] is Kind.B and got["rest"] == rest and len(Box.built) == 2
    for array in got[Kind.A][1].contents.contents, -got["pair"].a, got["pair"].b[0]:
        assert array.dtype == x.dtype and np.array_equal(array, rounded)


@ranks(2, **shm)
def test_a_channel_feeds_errors_back_and_keeps_what_is_refused(comm):
    Box.enrol(KeyError("no"))
    with tw.Channel(comm, 1 - comm.rank, codec=codecs.TopK(k=1)) as channel:
        if comm.rank == 0:
            for _ in range(2):
                channel.send(Box([np.array([3.0, 2])]))
            assert not Box.built
            return
        with pytest.raises(tw.MismatchError, match=r"'Box'.*KeyError") as raised:
            channel.recv()
        with tw.as_unregistered():
            assert (
                channel.recv().value[0].tolist() == raised.value.value.value[0].tolist() == [3, 0]
            )
        Box.refusal = None
        assert [box.contents[0].tolist() for box in channel] == [[0, 4]]


@ranks(1, **shm)
def test_a_codecs_own_objects_are_always_built(comm):
    class Boxing(codecs.Codec):
        def encode(self, array):
            return Box(-array)

        def decode(self, payload, shape):
            return -payload.contents

    Box.enrol()
    with tw.as_unregistered():
        message = comm.sendrecv(codecs.encode(Box(np.ones(2)), Boxing()), 0, 0)
        assert codecs.decode(message, Boxing(), repeatable=True).value.tolist() == [1, 1]


def test_a_take_is_encoded_as_its_array():
    table, codec = np.arange(12.0).reshape(4, 3), codecs.Cast()
    whole = tw.take(table.astype(int), [1])
    floats, integers = codecs.decode(codecs.encode([tw.take(table, [2, 0], 1), whole], codec))
    assert np.array_equal(floats, table[:, [2, 0]]) and integers is whole and codec.bytes_out == 16
    rows = np.array([7, 9])
    _, rest = codecs.ErrorFeedback().encode_rows(rows, tw.take(table, [0, 1]), codecs.TopK(k=1))
    assert rest[9].tolist() == [3, 4, 0]


def test_a_tree_that_contains_itself_is_refused():
    ring = []
    ring.append(tw.Unregistered("Ring", ring))
    with pytest.raises(ValueError, match="contains itself"):
        lowlevel.split_types(ring)
