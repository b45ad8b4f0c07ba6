"""Values that generators seldom think of."""

import collections
import enum
import math
import pickle
import sys

import numpy as np
import pytest
from support.ranks import LARGE, SMALL, ranks
from support.samples import ML_DTYPES, check_arrivals, elements, exactly, noise, torch_dtypes

import tensorwire as tw

shm = {"paths": ["shm"]}


def unchanged(values):
    return [(value, value) for value in values]


@ranks(2, **shm)
def test_unusual_dtypes(comm):
    dtypes = [
        [(("a title", "a"), "i4"), ("b", ">f8")],
        [("grid", ("f4", (2,)), (3,))],
        [("nothing", "S0"), ("\ud800 \"'{[", "u1"), ("half", ML_DTYPES[0])],
        {"names": ["a", "b"], "formats": ["i4", "i2"], "offsets": [0, 0], "itemsize": 12},
        np.dtype("i1,i8", align=True),
        ("i4", [("low", "i2"), ("high", "i2")]),
        np.dtype("f4", metadata={"unit": "m"}),
        *["M8", ">m8[ns]", ">G", "U3", ">U3", "V100000", *ML_DTYPES],
    ]
    check_arrivals(comm, unchanged(noise((2, 3), np.dtype(dtype)) for dtype in dtypes))
    copies = [pickle.loads(pickle.dumps(noise((3,), np.dtype(name)))) for name in ("f4", ">f4")]
    check_arrivals(comm, unchanged(copies * 2))
    for dtype in ("V0", []):
        got = comm.sendrecv(np.zeros(3, dtype), 1 - comm.rank, 1 - comm.rank, 1)
        assert (got.dtype, got.shape) == (np.dtype(dtype), (3,))


@ranks(2, **shm)
def test_numpy_scalars_stay_scalars(comm):
    scalars = [np.float64(1.5), np.float16(2), np.bool_(True), np.uint64(2**64 - 1), np.str_("é")]
    scalars += [np.bytes_(b""), np.datetime64("NaT", "s"), np.ones(1, "i1,i2")[0]]
    check_arrivals(comm, unchanged([*scalars, scalars, ML_DTYPES[0].type(1), np.array(1.5)]))


@ranks(2, **shm)
def test_unusual_plain_values_and_keys(comm):
    keys = [math.nan, float("nan"), -0.0, True, None, "a", b"a", (), ((),), 2**70, "\udc80\0"]
    values = [-(7**40_000), "\ud83d\ude00", "😀" * LARGE, dict.fromkeys(keys, 1), {}, [], (), ""]
    check_arrivals(comm, unchanged(values))


@ranks(2, **shm)
def test_subclasses_arrive_as_their_base_type(comm):
    def sub(base):
        return type("Sub", (base,), {})

    reordered = collections.OrderedDict(a=1, b=2)
    reordered.move_to_end("a")
    square = np.eye(2)
    pairs = [
        (reordered, {"b": 2, "a": 1}),
        (collections.defaultdict(list, a=[]), {"a": []}),
        (collections.namedtuple("Pair", "x y")(1, 2), (1, 2)),
        (enum.IntEnum("Level", "LOW").LOW, 1),
        ({enum.StrEnum("Name", "key").key: sub(str)("é")}, {"key": "é"}),
        (sub(list)([sub(float)(1), sub(bytes)(b"x"), sub(int)(2**80)]), [1.0, b"x", 2**80]),
        (square.view(sub(np.ndarray)), square),
        (np.memmap(comm.side.folder / str(comm.rank), "f4", "w+", shape=3), np.zeros(3, "f4")),
    ]
    check_arrivals(comm, pairs)


class Producer:
    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


class OldProducer(Producer):
    def __dlpack__(self, stream=None):
        return self.array.__dlpack__()


@pytest.mark.parametrize("count", [SMALL, LARGE // 8])
@ranks(2)
def test_any_dlpack_producer_is_sent_and_filled(comm, count):
    array = np.arange(count * 4, dtype="f4").reshape(-1, 4)[::-1, ::2]
    for producer in (Producer, OldProducer):
        if comm.rank == 0:
            tw.wait_all([comm.isend(producer(array.copy("F")), 1), comm.isend(producer(array), 1)])
            continue
        assert exactly(comm.recv(0)) == exactly(array)
        out = np.zeros((2, count), "f4").T
        comm.recv_into(producer(out), 0)
        assert exactly(out) == exactly(array)


@ranks(1, **shm)
def test_a_producer_whose_class_cannot_be_hashed_is_sent(comm):
    class Unhashable(type):
        __hash__ = None

    class OddProducer(Producer, metaclass=Unhashable):
        pass

    array = np.arange(3.0)
    assert exactly(comm.sendrecv(OddProducer(array), 0, 0)) == exactly(array)


@ranks(2, torch=True, **shm)
def test_every_torch_dtype_keeps_its_name(comm):
    tensors = [noise(shape, dtype) for dtype in torch_dtypes() for shape in [(2, 3), (), (0, 2)]]
    check_arrivals(comm, unchanged(tensors))


@ranks(2, torch=True, **shm)
def test_unusual_tensors_arrive_as_plain_ones(comm):
    import torch

    numbers, ones = torch.tensor([1 + 2j, 3 - 4j]), torch.ones(2, 3, 4, 5)
    with torch.inference_mode():
        inferred = torch.ones(2, 3, 4, 5)
    alike = [
        torch.nn.Parameter(ones),
        torch.ones(2, 3, 4, 5, requires_grad=True) * 1,
        ones.as_subclass(type("Sub", (torch.Tensor,), {})),
        ones.contiguous(memory_format=torch.channels_last),
        torch.ones(1).expand(2, 3, 4, 5),
        inferred,
    ]
    pairs = [(tensor, ones) for tensor in alike]
    pairs += [(numbers.conj(), torch.tensor([1 - 2j, 3 + 4j])), (ones.shape, (2, 3, 4, 5))]
    pairs += [(numbers.conj().imag, torch.tensor([-2.0, 4.0]))]
    check_arrivals(comm, pairs * 2)  # The first tensor of a process takes another route.
    with torch.device("meta"):
        got = comm.sendrecv([alike[1], noise((1,), torch.uint4)], comm.rank, comm.rank)
    assert all(one.is_cpu and one.is_leaf and not one.requires_grad for one in got)


@pytest.mark.parametrize("count", [SMALL, LARGE])
@ranks(2, torch=True)
def test_receiving_bumps_a_tensors_version(comm, count):
    import torch

    if comm.rank == 0:
        return tw.wait_all([comm.isend({"w": torch.ones(count)}, 1) for _ in range(3)])
    weight = torch.nn.Parameter(torch.zeros(count))
    for out in (weight, weight.detach().view(1, -1)):
        loss, version = (weight * weight).sum(), weight._version
        with pytest.raises(tw.MismatchError):
            comm.recv_into({"v": out})
        assert weight._version == version
        comm.recv_into({"w": out}) if out is weight else comm.irecv_into({"w": out}).wait()
        assert weight._version == version + 1 and weight.is_leaf and weight.all()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
    with torch.inference_mode():
        versionless = torch.zeros(count)
    comm.recv_into({"w": versionless})
    assert versionless.all()


@ranks(1, torch=True, **shm)
def test_numpy_and_torch_fill_each_other(comm):
    import ml_dtypes
    import torch

    for name in ("float32", "bool", "bfloat16", "float8_e4m3fn", "complex64"):
        dtypes = [np.dtype(getattr(ml_dtypes, name, name)), getattr(torch, name)]
        for ours, theirs in (dtypes, reversed(dtypes)):
            sent, out = noise((2, 30), ours), noise((2, 30), theirs, 1)
            comm.send(sent, 0)
            assert comm.recv_into(out).dtype == ours
            assert elements(out).tobytes() == elements(sent).tobytes()
    comm.send(noise((4,), torch.uint4), 0)
    with pytest.raises(tw.MismatchError, match=r"uint4.*uint8"):
        comm.recv_into(torch.zeros(4, dtype=torch.uint8))


@pytest.mark.parametrize("torch_is", ["missing", "a folder"])
@ranks(2, torch=True, **shm)
def test_a_receiver_without_torch_gets_numpy(comm, torch_is):
    tensors = {str(dtype)[6:]: noise((3, 4000), dtype).T for dtype in torch_dtypes()}
    if comm.rank == 0:
        return tw.wait_all([comm.isend(tensor, 1) for tensor in tensors.values()])
    expected = {name: elements(tensor).tobytes() for name, tensor in tensors.items()}
    sys.modules["torch"] = None
    if torch_is == "a folder":
        (comm.side.folder / "torch").mkdir()
        sys.path[:] = [entry for entry in sys.path if "-packages" not in entry]
        sys.path.append(str(comm.side.folder))
        del sys.modules["torch"]
    for name, bits in expected.items():
        array, status = comm.recv_from(0)
        assert type(array) is np.ndarray and array.shape == (4000, 3) and array.tobytes() == bits
        assert status.dtype == array.dtype
        assert array.dtype.name == (name if name in np.sctypeDict else f"void{8 * array.itemsize}")


@ranks(2, **shm)
def test_numpy_alone_imports_no_other_library(comm):
    comm.sendrecv({"a": np.ones(3), "b": tw.empty(LARGE, "u1")}, 1 - comm.rank, tw.ANY, copy=False)
    assert not {"torch", "jax", "cupy", "paddle"} & set(sys.modules)
