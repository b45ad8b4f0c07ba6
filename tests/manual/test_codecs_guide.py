"""The snippets of docs/guides/codecs.md."""

import re
from functools import partial

import numpy as np
import pytest
from support.manual import run_fragment
from support.ranks import ranks

import tensorwire as tw
from tensorwire import codecs, lowlevel

SHM = ["shm"]


run = partial(run_fragment, codecs=codecs, lowlevel=lowlevel, np=np)


def test_a_first_codec(snippets, tensorwire):
    output = tensorwire.output_of_job(*snippets, 2)
    assert "25%" in output
    assert float(re.search(r"[\d.]+e-\d+", output)[0]) == pytest.approx(1e-5, rel=0.1)


@ranks(2, paths=SHM)
def test_a_codec_with_plain_messages(comm, snippets):
    gradients = {"w": np.arange(200.0)} if comm.rank == 0 else None
    got = run(snippets, comm=comm, gradients=gradients)["gradients"]
    assert comm.rank == 0 or got["w"].tolist() == [0] * 198 + [198, 199]


@ranks(2, paths=SHM)
def test_a_codec_of_signs(comm, snippets):
    with tw.Channel(comm, 1 - comm.rank, codec=run(snippets)["Signs"]()) as channel:
        if comm.rank == 0:
            return channel.send(np.array([[1, -3], [-2, 2]], "f4"))
        got = channel.recv()
        assert (got.dtype, got.tolist()) == ("f4", [[2, -2], [-2, 2]])


@ranks(2, paths=SHM)
def test_feedback_moves_on_only_after_a_send(comm, snippets):
    if comm.rank == 1:
        assert codecs.decode(comm.recv(0)).tolist() == [0, 3]
        return
    codec = codecs.TopK(k=1)
    names = run(snippets, comm=comm, codec=codec, value=np.array([1.0, 3.0]))
    names["request"].wait()

    def held_back():
        message, _ = names["feedback"].encode(np.zeros(2), codec)
        return codecs.decode(message).tolist()

    assert held_back() == [1, 0]

    closed = comm.group([0, 1])
    closed.close()
    names["comm"] = closed
    with pytest.raises(tw.ClosedError):
        exec(*snippets, names)
    assert held_back() == [0, 0]
