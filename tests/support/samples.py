"""Generated values, and a way to compare them that shares no code with the library."""

import math
import struct
import sys

import hypothesis
import ml_dtypes
import numpy as np
from hypothesis import strategies as st
from hypothesis.extra import numpy as numpy_st

ML_DTYPES = [
    np.dtype(kind)
    for kind in vars(ml_dtypes).values()
    if isinstance(kind, type) and issubclass(kind, np.generic)
]


def is_tensor(value):
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def torch_dtypes():
    torch = sys.modules["torch"]
    found = {value for value in vars(torch).values() if isinstance(value, torch.dtype)}
    return sorted((dtype for dtype in found if not str(dtype).startswith("torch.q")), key=str)


def elements(array):
    """The same memory as opaque NumPy elements, so that padding and NaNs compare by their bits."""
    if not is_tensor(array):
        return array.view(f"V{array.itemsize}")
    torch, itemsize = sys.modules["torch"], array.element_size()
    if array.numel() == 0:
        return np.empty(tuple(array.shape), f"V{itemsize}")
    raw = torch.empty(0, dtype=torch.uint8).set_(array.untyped_storage()).numpy()
    strides = [step * itemsize for step in array.stride()]
    return np.ndarray(array.shape, f"V{itemsize}", raw, array.storage_offset() * itemsize, strides)


def exactly(value):
    """Equal for two values only if their types, order, dtypes, shapes and bits all are."""
    kind = type(value)
    if isinstance(value, np.generic):
        return kind, exactly(np.asarray(value))
    if isinstance(value, np.ndarray) or is_tensor(value):
        return kind, value.dtype, tuple(value.shape), elements(value).tobytes()
    if isinstance(value, dict):
        return kind, [(exactly(key), exactly(item)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return kind, [*map(exactly, value)]
    if isinstance(value, complex):
        return kind, struct.pack("dd", value.real, value.imag)
    return kind, struct.pack("d", value) if isinstance(value, float) else value


def noise(shape, dtype, seed=0):
    """An array of random bits. A torch dtype gives a tensor."""
    nbytes = math.prod(shape) * dtype.itemsize
    raw = np.random.default_rng(seed).integers(0, 256, nbytes + dtype.itemsize, np.uint8)
    if str(dtype) in ("bool", "torch.bool"):
        raw &= 1
    if isinstance(dtype, np.dtype):
        return np.ndarray(shape, dtype, raw)
    return sys.modules["torch"].from_numpy(raw).view(dtype)[:-1].view(shape)


def numpy_dtypes():
    plain = st.one_of(
        numpy_st.scalar_dtypes(),
        numpy_st.byte_string_dtypes(),
        numpy_st.unicode_string_dtypes(),
        st.sampled_from([*map(np.dtype, ["g", "G", "q", "V3", "M8[25s]"]), *ML_DTYPES]),
    )
    records = numpy_st.array_dtypes(plain, max_size=3, allow_subarrays=True)
    return plain | plain | records | numpy_st.array_dtypes(records, max_size=2)


@st.composite
def shapes(draw, dtype, most_bytes=1 << 20):
    """Mostly tiny, or with one axis stretched so that the array takes a route for large ones."""
    shape = draw(st.lists(st.sampled_from([2, 3, 1, 5, 9, 17, 0]), max_size=4))
    while math.prod(shape) * dtype.itemsize > most_bytes:
        shape.pop()
    if shape and draw(st.booleans()):
        nbytes = most_bytes >> draw(st.integers(0, 7))
        axis = draw(st.integers(0, len(shape) - 1))
        shape[axis] *= max(nbytes // (math.prod(n or 1 for n in shape) * dtype.itemsize), 1)
    return tuple(shape)


@st.composite
def views(draw, shape, dtype):
    """A view of this shape with its axes permuted, stepped, cut and reversed, and its base."""
    is_numpy = isinstance(dtype, np.dtype)
    steps = st.sampled_from([1, 1, 2, -1, -2] if is_numpy else [1, 1, 2])
    order = draw(st.permutations(range(len(shape))))
    extents, cuts = [], []
    for axis in order:
        step, margin = draw(steps), draw(st.integers(0, 1))
        extents.append(shape[axis] * abs(step) + margin)
        cuts.append(slice(margin, None, step) if step > 0 else slice(-1 - margin, None, step))
    base = noise(extents, dtype, draw(st.integers(0, 2**16)))
    back = [order.index(axis) for axis in range(len(shape))]
    view = base[(*cuts, ...)]
    return view.transpose(back) if is_numpy else view.permute(back), base


@st.composite
def arrays(draw, dtypes, most_bytes=1 << 20):
    dtype = draw(dtypes)
    return draw(views(draw(shapes(dtype, most_bytes)), dtype))[0]


def plain_values():
    text = st.text(st.characters(exclude_categories=[]))  # Lone surrogates too.
    huge = st.integers(-(2**200), 2**200) | st.sampled_from([2**63, 2**63 - 1, -(2**63) - 1])
    numbers = st.one_of(st.booleans(), st.integers(), huge, st.floats(), st.complex_numbers())
    return st.one_of(st.none(), numbers, text, st.binary())


def trees(leaves):
    keys = plain_values() | st.tuples(plain_values(), st.tuples(plain_values()))

    def grow(parts):
        lists = st.lists(parts, max_size=5)
        return lists | lists.map(tuple) | st.dictionaries(keys, parts, max_size=5)

    return st.recursive(leaves, grow, max_leaves=12)


def for_examples(count, strategy, check):
    """Call `check` on the same generated examples in every run."""
    settings = hypothesis.settings(
        max_examples=count,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    settings(hypothesis.given(strategy)(lambda example: check(example)))()


def with_echo(comm, act):
    """Rank 0 calls `act(there)`, where `there(value)` checks that it reaches rank 1 exactly.

    Rank 1 then sends it back, for `act` to receive.
    """
    if comm.rank == 1:
        while comm.side.hear(0):
            value = comm.recv(0)
            comm.side.tell(0, exactly(value))
            comm.send(value, 0)
        return

    def there(value, expected=...):
        request = comm.isend(value, 1)
        comm.side.tell(1, True)
        request.wait()
        if comm.side.hear(1) != exactly(value if expected is ... else expected):
            raise AssertionError(f"{value!r} arrived as {comm.recv(1)!r}")

    try:
        act(there)
    finally:
        comm.side.tell(1, False)


def check_arrivals(comm, pairs):
    """Each pair is a value, and what must arrive when it is sent."""

    def act(there):
        for value, expected in pairs:
            there(value, expected)
            comm.recv(1)

    with_echo(comm, act)
