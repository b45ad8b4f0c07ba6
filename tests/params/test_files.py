"""The files that `save` writes."""

import json
import os
import resource
import signal
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from support.ranks import ranks

import tensorwire as tw
from tensorwire import params


@pytest.fixture
def comm():
    with tw.init(0, 1) as alone:
        yield alone


def reloaded(comm, path):
    server = params.Server(comm)
    server.load(path)
    return dict(server.values)


def test_every_kind_of_value_and_key_comes_back(comm, tmp_path):
    dtypes = ["?", "u8", "f2", "c16", ">f4", "M8[s]", "U3", [("a", "i1"), ("b", "f8")]]
    dtypes += [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn]
    values = {
        "arrays": [np.arange(6).astype(dtype).reshape(2, 3).T for dtype in dtypes],
        "shapes": (np.zeros((0, 3), "f4"), np.array(1.5), np.int16(3), np.zeros(0, "c8")),
        "plain": {(1, "a"): [None, True, -(2**80), 0.1, -0.0, float("inf"), b"\0", "\ud800"]},
        "a": {"b": np.ones(1)},
        "a/b": np.full(1, 2.0),
        "__metadata__": np.full(1, 3.0),
        '../"\n\ud800': np.full(1, 4.0),
        "": {},
    }
    params.Server(comm, values).save(tmp_path / "file")
    assert repr(reloaded(comm, tmp_path / "file")) == repr(values)
    assert safetensors.numpy.load_file(tmp_path / "file")["a/b"] == 2
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


@ranks(2, torch=True, paths=["shm"])
def test_a_file_of_version_1_still_opens(comm):
    import torch

    if comm.rank == 0:
        weight = torch.nn.Parameter(torch.zeros(2))
        server = params.Server(comm, {"weight": weight}, optimizer=torch.optim.SGD([weight]))
        server.load(VERSION_1)
        return server.serve()
    with params.Client(comm) as client:
        # The file has lr 0.5 and momentum 0.25, after one step from [1, 2] on the gradient [4, 8].
        assert client.push({"weight": torch.zeros(2)}) == 2
        assert client.get("weight").tolist() == [-1.5, -3]
        assert client.get("table").tolist() == [[0, 1], [2, 3]]
        assert client.get("about") == {
            "epoch": 3,
            "rate": 0.1,
            ("a", None): [b"\1", np.csingle(1j)],
        }


VERSION_1 = str(Path(__file__).with_name("version-1.safetensors"))


@ranks(1, paths=["shm"])
def test_a_save_that_fails_halfway_leaves_the_old_file(comm):
    folder = comm.side.folder / "saves"
    with pytest.raises(FileNotFoundError, match="saves/file"):
        params.Server(comm).save(folder / "file")
    folder.mkdir()
    params.Server(comm, {"w": 1}).save(folder / "file")
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**16, resource.RLIM_INFINITY))
    with pytest.raises(OSError, match="saves/file"):
        params.Server(comm, {"w": np.ones(2**16)}).save(folder / "file")
    assert reloaded(comm, folder / "file") == {"w": 1} and len([*folder.iterdir()]) == 1


def test_a_file_that_cannot_be_loaded_says_why(comm, tmp_path):
    path = tmp_path / "file"
    with pytest.raises(FileNotFoundError):
        reloaded(comm, path)
    params.Server(comm, {"w": np.ones(99)}).save(path)
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(ValueError, match="damaged"):
        reloaded(comm, path)
    version, contents = "tensorwire.params.version", "tensorwire.params.contents"
    for metadata, text in [
        (None, "not written by save"),
        ({version: "2"}, "version 2 .* newer tensorwire"),
        ({version: "1", contents: json.dumps({"values": {"w": {"pickle": ""}}})}, "damaged"),
    ]:
        safetensors.numpy.save_file({"w": np.ones(1)}, path, metadata)
        with pytest.raises(ValueError, match=text):
            reloaded(comm, path)


@ranks(1, paths=["shm"])
def test_a_save_does_not_replace_a_special_file(comm):
    pipe = comm.side.folder / "pipe"
    os.mkfifo(pipe)
    with pytest.raises(OSError, match="not a regular file"):
        params.Server(comm, {"n": 1}).save(pipe)
    assert pipe.is_fifo()
