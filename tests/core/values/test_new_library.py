"""An array library is added by one file. A copy of the package gets one, with the number 7."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.children import DEADLINE, clean_environment

import tensorwire as tw

TOY = """
class Toy:
    def __init__(self, numbers):
        self.numbers = numbers
"""
ADAPTER = """
from tensorwire._base.importing import installed
from tensorwire._values.dtypes import dtype_name
from tensorwire._values.library import Exported, Library, is_instance

class Toy(Library):
    number, name = 7, "toy"

    def owns(self, value):
        return is_instance(value, "toy", "Toy")

    def export(self, array, for_writing):
        return Exported(array.numbers, self.number, dtype_name(array.numbers.dtype))

    def adopt(self, array):
        return toy.Toy(array) if (toy := installed("toy")) else array
"""
PROGRAM = """
import sys
import numpy as np
import tensorwire as tw
from tensorwire import codecs, lowlevel, params

rank, folder = int(sys.argv[1]), sys.argv[2]

def holds(array, numbers):
    if rank == 2:  # It has no adapter.
        return type(array) is np.ndarray and np.array_equal(array, numbers)
    return type(array) is sys.modules["toy"].Toy and np.array_equal(array.numbers, numbers)

with tw.init(rank, 3, f"file://{folder}/store", timeout=float(sys.argv[3])) as comm:
    assert "toy" not in sys.modules
    small, large = np.arange(6, dtype="f4"), np.arange(1 << 20, dtype="f4")
    if rank == 0:
        from toy import Toy

        for peer in 1, 2:
            comm.send({"small": Toy(small), "large": Toy(large)}, peer)
            comm.send(codecs.Encoder(codecs.Cast("float16")).encode(Toy(small)), peer)
            comm.send(Toy(small), peer)
        comm.recv_into(out := Toy(np.zeros(6, "f4")), 1)
        assert holds(out, small)
    else:
        got = comm.recv(0)
        assert holds(got["small"], small) and holds(got["large"], large)
        assert holds(codecs.decode(comm.recv(0)), small)
        placed, status = comm.recv_from(0, device="cpu")
        assert holds(placed, small) and status.dtype == "f4"
        if rank == 1:
            comm.send(placed, 0)
    x = lowlevel.from_numpy(small.copy(), lowlevel.Library.numbered(7))
    assert holds(comm.reduce_scatter(x), 3 * small[2 * rank : 2 * rank + 2])
    assert holds(comm.all_reduce(x), 3 * small)
    assert np.array_equal(lowlevel.to_numpy(x), 3 * small)
    params._checkpoint.write(path := f"{folder}/{rank}", {"values": {"x": x}, "optimizer": None})
    assert holds(params._checkpoint.read(path)["values"]["x"], 3 * small)
    comm.barrier()
"""


def install(folder, adapter=None):
    """The environment of a Python that imports a copy of the package."""
    package = shutil.copytree(Path(tw.__file__).parent, folder / "tensorwire")
    shutil.copy(tw._core.__file__, package)  # An editable install keeps it elsewhere.
    (folder / "toy.py").write_text(TOY)
    if adapter:
        (package / "_values/libraries/toy.py").write_text(adapter)
    return clean_environment(PYTHONPATH=":".join([str(folder), *sys.path]))


def python(environment, *arguments):
    """With -S, or an editable install would import the original."""
    command = [sys.executable, "-S", "-P", "-c", *map(str, arguments)]
    return subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True)


def errors_of(processes):
    try:
        return [
            (process.communicate(timeout=DEADLINE)[1], process.returncode) for process in processes
        ]
    finally:
        for process in processes:
            process.kill()
            process.communicate()


def test_one_file_adds_a_library_and_a_peer_without_it_gets_numpy_arrays(tmp_path):
    new, old = install(tmp_path / "new", ADAPTER), install(tmp_path / "old")
    job = [
        python(env, PROGRAM, rank, tmp_path, DEADLINE) for rank, env in enumerate([new, new, old])
    ]
    assert errors_of(job) == [("", 0)] * 3


def test_two_libraries_cannot_share_a_number():
    with pytest.raises(ValueError, match="toy has the number of jax"):

        class Toy(tw.lowlevel.Library):
            number, name = 3, "toy"


def test_the_numbers_and_the_names_in_checkpoints_never_change():
    libraries = map(tw.lowlevel.Library.numbered, range(7))
    assert [(one.name, one.saved_as or one.name) for one in libraries] == [
        ("numpy", "numpy"),
        ("torch", "torch"),
        ("scalar", "scalar"),
        ("jax", "jax"),
        ("paddle", "paddle"),
        ("torch.cuda", "torch"),
        ("cupy", "numpy"),
    ]
