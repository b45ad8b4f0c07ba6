"""The snippets of docs/guides/messages.md."""

import asyncio
import signal
import threading
from functools import partial

import numpy as np
import pytest
from support.manual import run_fragment
from support.pages import pages_of
from support.ranks import ranks

import tensorwire as tw

SHM = ["shm"]


run = partial(run_fragment, np=np, tw=tw)


def test_a_first_message(snippets, tensorwire):
    output = tensorwire.output_of_job(*snippets, 2)
    assert "7 (8, 512)" in output


@ranks(2, paths=SHM, torch=True)
def test_filling_a_state_dict(comm, snippets):
    import torch

    model = torch.nn.Linear(3, 2)
    torch.nn.init.constant_(model.weight, comm.rank + 5)
    names = run(snippets, comm=comm, model=model)
    assert (model.weight == 5).all()
    assert comm.rank == 0 or names["step"] == 7


@ranks(2, paths=SHM)
def test_a_message_that_does_not_fit_stays(comm, snippets):
    if comm.rank == 0:
        return comm.send(np.arange(3), 1)
    buffer = np.zeros(2, int)
    assert run(snippets, comm=comm, buffer=buffer)["value"].tolist() == [0, 1, 2]
    assert not buffer.any()


@ranks(3, paths=SHM)
def test_requests_around_a_ring(comm, snippets):
    assert run(snippets, comm=comm)["from_the_left"].tolist() == [[2, 0, 1][comm.rank]] * 4


@ranks(2, paths=SHM)
def test_awaiting_requests(comm, snippets):
    if comm.rank == 0:
        assert comm.sendrecv("hello", 1, 1) == "hello"
    else:
        asyncio.run(run(snippets, comm=comm)["echo"](comm))


@ranks(2, paths=SHM)
def test_giving_an_array_away(comm, snippets):
    batch = run(snippets, comm=comm)["batch"]
    if comm.rank == 0:
        assert comm.side.hear(1) == pages_of(batch) != 0
        with pytest.raises(ValueError):
            comm.send(batch, 1)
    else:
        comm.side.tell(0, pages_of(batch))
        assert (batch == 2).all()


@ranks(2, paths=SHM)
def test_three_ways_around_the_gap(comm, snippets):
    with tw.Channel(comm, 1 - comm.rank) as channel:
        if comm.rank == 0:
            comm.send("message", 1)
            return channel.send("streamed")
        stop = threading.Event()
        names = run(snippets, comm=comm, src=0, channel=channel, signal=signal, stop=stop)
        assert names["value"] == "streamed" and comm.probe(0) is None
        signal.raise_signal(signal.SIGINT)
        assert stop.is_set()
