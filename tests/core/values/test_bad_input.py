"""Bad input raises at once, names its cause, and leaves the communicator usable."""

import datetime
import math
import os
import warnings

import ml_dtypes
import numpy as np
import pytest
from support.ranks import LARGE, is_pattern, pattern, ranks

import tensorwire as tw


def refused(comm, cases):
    """Each case is an error, its text and a call. None may send or take a message."""
    peer = 1 - comm.rank
    waiting = comm.isend(pattern(LARGE), peer)
    for error, text, call, *args in cases:
        with pytest.raises(error, match=text):
            call(*args)
    assert is_pattern(comm.recv(peer), LARGE) and waiting.wait() is None
    assert comm.sendrecv("next", peer, peer, 0) == "next" and comm._pending()[1] == 0


def refused_values(comm, cases):
    """Each is refused alone and in a tree, by every kind of send."""
    peer = 1 - comm.rank
    calls = []
    for error, text, value in cases:
        calls += [(error, f"value.*: .*{text}", comm.send, value, peer)]
        nested = {"ok": np.ones(3), "bad": [0, value]}
        at_path = rf"value\['bad'\]\[1\].*: .*{text}"
        calls += [(error, at_path, comm.isend, nested, peer)]
        calls += [(error, at_path, comm.sendrecv, nested, peer, peer)]
    refused(comm, calls)


def refused_buffers(comm, cases):
    calls = [(error, f"out: .*{text}", comm.recv_into, out) for error, text, out in cases]
    calls += [(error, rf"out\[0\]: .*{text}", comm.irecv_into, [out]) for error, text, out in cases]
    refused(comm, calls)


@ranks(2)
def test_bad_arguments(comm):
    out, huge = np.zeros(1), 10**5000
    cases = []
    for error, rank in [(ValueError, n) for n in (2, -1, 2**64, huge)] + [
        (TypeError, n) for n in (None, "0", 0.0, True, np.zeros(3))
    ]:
        cases += [(error, "dst", call, 1, rank) for call in (comm.send, comm.isend)]
        cases += [(error, "src", call, rank) for call in (comm.recv, comm.irecv, comm.probe)]
        cases += [(error, "src", comm.recv_into, out, rank)]
        cases += [(error, "src", comm.sendrecv, 1, 1 - comm.rank, rank)]
    for error, tag in [(ValueError, n) for n in (-1, 2**63, huge)] + [
        (TypeError, n) for n in (None, "a", 1.5)
    ]:
        cases += [(error, "tag", comm.send, 1, 0, tag), (error, "tag", comm.recv_from, 0, tag)]
    request = comm.isend(None, comm.rank, 9)
    for error, timeout in [(ValueError, n) for n in (-1, math.nan)] + [
        (TypeError, n) for n in ("1", True, datetime.timedelta(1))
    ]:
        cases += [(error, "timeout", lambda t: comm.send(1, 0, timeout=t), timeout)]
        cases += [(error, "timeout", request.wait, timeout)]
        cases += [(error, "timeout", tw.wait_all, [request], timeout)]
    cases += [
        (ValueError, "dst cannot be ANY", comm.send, 1, tw.ANY),
        (ValueError, "tag cannot be ANY", comm.sendrecv, 1, 0, 0, tw.ANY),
        (TypeError, "needs the argument 'dst'", comm.send, 1),
        (TypeError, "unexpected keyword argument 'source'", lambda: comm.recv(source=0)),
        (TypeError, "multiple values", lambda: comm.recv(0, src=0)),
        (TypeError, "takes requests, not None", tw.wait_all, [request, None]),
        (ValueError, "at least one", tw.wait_any, []),
        (ValueError, "not a rank", comm.transport, 2),
        (ValueError, "twice", comm.group, [comm.rank] * 2),
        (ValueError, "not a member", comm.group, [1 - comm.rank]),
    ]
    refused(comm, cases)


class OnDevice:
    def __dlpack__(self, **options):
        raise AssertionError("its memory must not be asked for")

    def __dlpack_device__(self):
        return 7, 0  # Vulkan


class Unpicklable:
    def __reduce__(self):
        raise AssertionError("nothing is ever pickled")


@ranks(2)
def test_what_is_no_value(comm):
    in_itself = [1]
    in_itself.append({"again": (in_itself,)})
    others = [Unpicklable(), range(3), np.dtype("f4")]
    cases = [(TypeError, type(value).__name__ + ".*tw.register", value) for value in others]
    cases += [
        (ValueError, "contains itself", in_itself),
        (TypeError, "Python objects", np.array([1, None])),
        (TypeError, "Python objects", np.zeros(0, [("a", "i4"), ("b", object)])),
        (TypeError, "mask", np.ma.array([1], mask=[True])),
        (TypeError, "cannot travel", np.zeros(1, np.dtype(ml_dtypes.bfloat16).newbyteorder())),
        (TypeError, "cannot travel", np.zeros(1, [((b"title", "a"), "i4")])),
        (TypeError, "device", OnDevice()),
        (TypeError, "key is of type range", {(1, frozenset({range(1)})): 1}),
        (TypeError, "key is of type numpy.int64", {np.int64(1): 1}),
        (TypeError, "its type is range", {10**5000: {range(1)}}),
    ]
    refused_values(comm, cases)


@ranks(2)
def test_what_cannot_be_filled(comm):
    frozen = np.zeros(3)
    frozen.flags.writeable = False
    cases = [
        (ValueError, "read-only", frozen),
        (ValueError, "read-only", np.frombuffer(b"abc", "u1")),
        (ValueError, "broadcast", np.broadcast_to(np.zeros(3), (2, 3))),
        (ValueError, "overlap", np.lib.stride_tricks.as_strided(np.zeros(9), (4, 3), (8, 8))),
        (ValueError, "some of the fields", np.zeros(3, "i4,i4,i4")[["f0", "f2"]]),
        (TypeError, "Python objects", np.zeros(1, object)),
        (TypeError, "only arrays.*frombuffer", memoryview(bytearray(1))),
        (TypeError, "only arrays.*tw.register", range(1)),
    ]
    refused_buffers(comm, cases)
    alone = [(TypeError, "only arrays", comm.recv_into, out) for out in (None, 1, bytearray(1))]
    refused(comm, [*alone, (TypeError, "immutable", comm.recv_into, np.float32(1))])


@ranks(2, torch=True, paths=["shm"])
def test_tensors_that_are_no_arrays(comm):
    import torch

    def freed(start):
        view = torch.ones(1000)[start:]
        view.untyped_storage().resize_(0)
        return view

    comm.sendrecv(torch.ones(1), comm.rank, comm.rank)  # From here on, tensors take the quick way.
    warnings.simplefilter("ignore", UserWarning)
    square = torch.eye(2)
    cases = [
        (TypeError, "sparse", square.to_sparse()),
        (TypeError, "sparse", square.to_sparse_csr()),
        (TypeError, "meta", square.to("meta")),
        (TypeError, "nested", torch.nested.nested_tensor([torch.ones(2), torch.ones(3)])),
        (TypeError, "quantized", torch.quantize_per_tensor(square, 0.1, 0, torch.qint8)),
        (TypeError, "no memory of its own", torch.masked.masked_tensor(square, square > 0)),
        (ValueError, "uninitialized", torch.nn.LazyLinear(3).weight),
        (ValueError, "storage was freed", freed(0)),
        (ValueError, "storage was freed", freed(10)),
    ]
    refused_values(comm, cases)
    cases += [
        (ValueError, "expanded", torch.zeros(1).expand(3)),
        (ValueError, "conjugated", torch.zeros(3, dtype=torch.complex64).conj()),
    ]
    refused_buffers(comm, cases)
    with pytest.raises(TypeError, match="quantized"):
        tw.empty(3, torch.qint8)


@pytest.mark.parametrize(
    ("error", "text", "shape", "dtype"),
    [
        (ValueError, "negative", (2, -1), "f4"),
        (ValueError, "too large", (2**40, 2**40), "f4"),
        (ValueError, "too large", [1] * 65, "f4"),
        (MemoryError, f"no memory for {2**50} bytes", 2**50, "u1"),
        (TypeError, "integer", 2.5, "f4"),
        (TypeError, "Python objects", 2, object),
        (TypeError, "float33", 2, "float33"),
    ],
)
def test_bad_arguments_of_empty(error, text, shape, dtype):
    with pytest.raises(error, match=text):
        tw.empty(shape, dtype)


@pytest.mark.parametrize(
    ("name", "bad", "good"),
    [
        ("BUDGET", "lots", " 1.5 mib "),
        ("RECYCLE_LIMIT", "-1", "0"),
        ("CROSS_MEMORY", "maybe", " OFF"),
        ("TRANSPORT", "udp", "Tcp\n"),
        ("HOST_TIMEOUT", "0", "2 S"),
    ],
)
def test_a_malformed_setting_is_named_and_case_and_spaces_do_not_matter(
    monkeypatch, name, bad, good
):
    monkeypatch.setenv(f"TENSORWIRE_{name}", bad)
    with pytest.raises(ValueError, match=f"TENSORWIRE_{name}='{bad}'"):
        tw.init()
    os.environ[f"TENSORWIRE_{name}"] = good
    with tw.init() as comm:
        assert comm.sendrecv(1, 0, 0) == 1
