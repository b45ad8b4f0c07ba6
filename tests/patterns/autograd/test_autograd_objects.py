"""Gradients through registered objects, mappings and `tw.take`."""

import collections
import dataclasses
import enum

import pytest
import torch
from support.boxes import Box
from support.ranks import ranks

import tensorwire as tw
from tensorwire import autograd, codecs

options = {"forker": "training_forker", "paths": ["shm"]}


@ranks(3, **options)
def test_through_a_rank_without_the_classes_and_fields_in_another_order(comm):
    for codec in None, codecs.Cast():
        if comm.rank == 1:
            got = autograd.recv(comm, 0, codec=codec)
            assert got.name == "Batch" and got.value["a"].requires_grad
            autograd.send(comm, got, 2, codec=codec).backward()
            continue
        if codec is None:
            Box.enrol()
            names = ["kind", "a", "fixed", "b"][:: 1 - comm.rank]
            Batch = tw.register(dataclasses.make_dataclass("Batch", names))
            Kind = enum.Enum("Kind", {"A": (1, 2)})
            tw.register(Kind, lambda kind: kind.value, Kind)
        if comm.rank == 0:
            a, b = torch.ones(2, requires_grad=True), torch.ones(2, requires_grad=True)
            value = Batch(Kind.A, a, torch.ones(1), Box(collections.UserDict(b=b)))
            autograd.send(comm, value, 1, codec=codec).backward()
            assert (a.grad.tolist(), b.grad.tolist(), Box.built) == ([2, 2], [3, 3], [])
        else:
            got = autograd.recv(comm, 1, codec=codec)
            assert got.kind is Kind.A and not got.fixed.requires_grad
            assert Box.built.pop() is got.b.contents and not Box.built
            (2 * got.a + 3 * got.b.contents["b"]).sum().backward()


@ranks(2, **options)
def test_a_value_that_is_refused_stays_with_its_gradients(comm):
    Box.enrol(ValueError("no"))
    for codec in None, codecs.Cast():
        if comm.rank == 0:
            x = torch.ones(2, requires_grad=True)
            autograd.send(comm, Box(x), 1, 5, codec=codec).backward()
            assert x.grad.tolist() == [4, 4]
            continue
        for _ in range(2):
            with pytest.raises(tw.MismatchError, match=r"'Box'.*on tag 5 is not lost"):
                autograd.recv(comm, 0, 5)
        with tw.as_unregistered():
            (4 * autograd.recv(comm, 0, 5).value).sum().backward()


@ranks(2, **options)
def test_a_take_has_gradients_and_a_set_is_refused(comm):
    if comm.rank == 1:
        rows, fixed = autograd.recv(comm, 0)
        assert not fixed.requires_grad
        return (rows * torch.tensor([1, 2, 4])).sum().backward()
    table = torch.ones(1, 4, requires_grad=True)
    with pytest.raises(TypeError, match=r"value\[0\]: a set"):
        autograd.send(comm, [{(1, table)}], 1)
    autograd.send(comm, [tw.take(table, [3, 0, 3], 1), tw.take(table.detach(), [0])], 1).backward()
    assert table.grad.tolist() == [[2, 0, 0, 5]]
