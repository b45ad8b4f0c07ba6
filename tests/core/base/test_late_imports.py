"""A package that is first needed during a shortage of memory is not taken for missing."""

import sys

import pytest
from support.children import DEADLINE
from support.shortage import room_for

import tensorwire as tw


def send_or_receive(comm, package):
    if comm.rank == 0:
        module = __import__(package)
        ones = module.ones if package == "torch" else __import__("numpy").ones
        return comm.send(ones(3, dtype=module.bfloat16), 1)
    comm.probe(0, timeout=DEADLINE)
    assert package not in sys.modules
    with room_for(2 << 20), pytest.raises(MemoryError):
        comm.recv(0)
    return str(comm.recv(0).dtype)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("package", "dtype"), [("ml_dtypes", "bfloat16"), ("torch", "torch.bfloat16")]
)
def test_the_message_stays_and_arrives_as_it_was_sent(package, dtype):
    pytest.importorskip(package)
    assert tw.spawn(send_or_receive, 2, (package,), timeout=DEADLINE)[1] == dtype


def save_twice(comm, path):
    from tensorwire import params

    server = params.Server(comm, {"key": 1})
    assert "safetensors" not in sys.modules
    with room_for(256 << 10), pytest.raises(MemoryError):
        server.save(path)
    server.save(path)


def test_a_first_save_can_be_repeated(tmp_path):
    tw.spawn(save_twice, 1, (tmp_path / "checkpoint",), timeout=DEADLINE)
    assert (tmp_path / "checkpoint").exists()
