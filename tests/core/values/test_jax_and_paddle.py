"""JAX's and Paddle's arrays arrive as their own kind."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import paddle
import pytest

import tensorwire as tw

pytestmark = pytest.mark.interop

SHAPES = [(), (0, 3), (5,), (2, 3, 4), (700, 400)]
COMMON = "bool int8 uint8 int16 int32 int64 float16 bfloat16 float32 float64 complex64 complex128"
FLOAT8 = "float8_e4m3fn float8_e5m2"


def numbers(shape, dtype):
    return np.random.default_rng(0).integers(0, 4, shape).astype(dtype)


def jax_arrays():
    with jax.enable_x64():
        for dtype in f"{COMMON} {FLOAT8} uint16 uint32 uint64 int4 float4_e2m1fn".split():
            yield from (jax.device_put(numbers(shape, dtype)) for shape in SHAPES)


def paddle_tensors():
    for dtype in f"{COMMON} {FLOAT8}".split():
        yield from (paddle.to_tensor(numbers(shape, "f4")).astype(dtype) for shape in SHAPES)
    whole = paddle.arange(24.0).reshape([4, 6])
    yield from (whole.T, whole[1:, ::2], whole[2])


@pytest.fixture
def comm():
    with tw.init(timeout=60) as comm:
        yield comm


@pytest.mark.parametrize("make", [jax_arrays, paddle_tensors])
def test_arrays_round_trip_as_their_own_kind(interop_forker, make):
    def program(place, make):
        with tw.init(place.rank, 2, f"file://{place.folder}") as comm:
            for sent in list(make()):
                if place.rank == 0:
                    comm.send({"x": [sent]}, 1)
                    got, status = comm.recv_from(1)
                    assert status.dtype == sent.dtype
                else:
                    comm.send(got := comm.recv(0)["x"][0], 0)
                assert (type(got), got.dtype, got.shape) == (type(sent), sent.dtype, sent.shape)
                assert np.asarray(got).tobytes() == np.asarray(sent).tobytes(), sent.dtype

    interop_forker.run(2, program, make)


def test_collectives_keep_the_kind(interop_forker):
    def program(place):
        with tw.init(place.rank, 2, f"file://{place.folder}") as comm:
            for kind, make in ((jax.Array, jnp.asarray), (paddle.Tensor, paddle.to_tensor)):
                x = make(np.arange(4, dtype="f4") + place.rank)
                results = [*comm.all_gather(x), comm.broadcast(x, 1), comm.reduce_scatter(x)]
                assert all(isinstance(result, kind) for result in results)
                part = [[1, 3], [5, 7]][place.rank]
                assert [r.tolist() for r in results] == [[0, 1, 2, 3], *[[1, 2, 3, 4]] * 2, part]

    interop_forker.run(2, program)


def test_a_sharded_jax_array_arrives_whole(interop_forker):
    def program(place):
        jax.config.update("jax_num_cpu_devices", 2)
        mesh = jax.sharding.Mesh(jax.devices("cpu"), "rows")
        x = jax.device_put(numbers((4, 3), "f4"), jax.NamedSharding(mesh, jax.P("rows")))
        with tw.init() as comm:
            return len(x.devices()), comm.sendrecv(x, 0, 0).tolist()

    assert interop_forker.run(1, program) == [(2, numbers((4, 3), "f4").tolist())]


def test_receiving_into_a_jax_array_is_refused(comm):
    out, beside = jnp.zeros(3), np.zeros(3, "f4")
    comm.send([jnp.ones(3)] * 2, 0)
    for call in (comm.recv_into, comm.irecv_into, comm.all_reduce):
        with pytest.raises(TypeError, match="immutable"):
            call(out)
    with pytest.raises(TypeError, match="immutable"):
        comm.recv_into([beside, out])
    with pytest.raises((TypeError, ValueError), match="read-only"):
        comm.recv_into([beside, np.asarray(out)])
    assert not out.any() and not beside.any()
    comm.recv_into([beside, np.array(out)])
    assert beside.all()


def test_a_jax_array_without_plain_data_is_refused(comm):
    with pytest.raises(TypeError, match="traced"):
        jax.jit(lambda x: comm.send(x, 0))(1.0)
    with pytest.raises(TypeError, match="key_data"):
        comm.send(jax.random.key(0), 0)
    (deleted := jnp.ones(3)).delete()
    with pytest.raises(ValueError, match="deleted"):
        comm.send(deleted, 0)
    assert comm.probe() is None


def test_a_jax_array_may_be_donated_while_it_is_being_sent(comm):
    x = jnp.arange(1 << 20)
    request = comm.isend(x, 0)
    cleared = jax.jit(lambda x: x * 0, donate_argnums=0)(x).block_until_ready()
    assert np.array_equal(comm.recv(0), np.arange(1 << 20)) and not cleared.any()
    request.wait()


def test_a_paddle_tensor_is_filled_in_place_whatever_its_strides(comm):
    whole = paddle.zeros([3, 4])
    comm.send(np.arange(1, 7, dtype="f4").reshape(2, 3), 0)
    comm.recv_into(whole[:, 1::2].T)
    assert whole.tolist() == [[0, 1, 0, 4], [0, 2, 0, 5], [0, 3, 0, 6]]


def test_a_paddle_model_loads_a_state_dict(comm):
    source, target = paddle.nn.Linear(3, 2), paddle.nn.Linear(3, 2)
    comm.send(source.state_dict(), 0)
    comm.recv_into(target.state_dict())
    assert target.weight.tolist() == source.weight.tolist()
    assert not target.weight.stop_gradient
    assert comm.sendrecv(source.weight, 0, 0).stop_gradient


@pytest.mark.parametrize("saved", ["leaf", "result"])
def test_receiving_over_a_tensor_saved_for_backward_is_noticed(comm, saved):
    x = paddle.to_tensor([1.0, 2.0], stop_gradient=False)
    x = x if saved == "leaf" else x + 1
    loss = (x * x).sum()
    comm.send(np.zeros(2, "f4"), 0)
    comm.recv_into(x)
    with pytest.raises(Exception, match="modified by an inplace operation"):
        loss.backward()


def test_a_paddle_tensor_without_plain_data_is_refused(comm):
    with pytest.raises(TypeError, match="sparse"):
        comm.send(paddle.eye(2).to_sparse_coo(2), 0)
    (cleared := paddle.ones([3]))._clear_data()
    with pytest.raises(TypeError, match="no data"):
        comm.send(cleared, 0)


RECEIVER = """
import sys
import tensorwire as tw
sys.modules.update(dict.fromkeys(sys.argv[2:]))
with tw.init(1, 2, sys.argv[1]) as comm:
    comm.recv(0)
    early = [name for name in ("jax", "paddle") if sys.modules.get(name)]
    comm.send((early, [(type(x).__module__.split(".")[0], x.tolist()) for x in comm.recv(0)]), 0)
"""


@pytest.mark.parametrize(
    ("missing", "kinds"), [([], ["jaxlib", "paddle"]), (["jax", "paddle"], ["numpy", "numpy"])]
)
def test_the_receiver_imports_a_library_on_demand_or_does_without(tmp_path, missing, kinds):
    store = f"file://{tmp_path}"
    with subprocess.Popen([sys.executable, "-c", RECEIVER, store, *missing]) as receiver:
        try:
            with tw.init(0, 2, store, timeout=120) as comm:
                comm.send(np.ones(1), 1)
                comm.send([jnp.ones(1, "bfloat16"), paddle.ones([1])], 1)
                assert comm.recv(1) == ([], [(kind, [1]) for kind in kinds])
        finally:
            receiver.kill()
