"""The files that `save` writes."""

import json
import os
import resource
import signal
import sys
import time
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


def every_kind():
    dtypes = ["?", "u8", "f2", "c16", ">f4", "M8[s]", "U3", [("a", "i1"), ("b", "f8")]]
    dtypes += [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn]
    return {
        "arrays": [np.arange(6).astype(dtype).reshape(2, 3).T for dtype in dtypes],
        "shapes": (np.zeros((0, 3), "f4"), np.array(1.5), np.int16(3), np.zeros(0, "c8")),
        "plain": {(1, "a"): [None, True, -(2**80), 0.1, -0.0, float("inf"), b"\0", "\ud800"]},
        "a": {"b": np.ones(1)},
        "a/b": np.full(1, 2.0),
        "__metadata__": np.full(1, 3.0),
        '../"\n\ud800': np.full(1, 4.0),
        "": {},
    }


def test_every_kind_of_value_and_key_comes_back(comm, tmp_path):
    values = every_kind()
    params.Server(comm, values).save(tmp_path / "file")
    assert repr(reloaded(comm, tmp_path / "file")) == repr(values)
    assert safetensors.numpy.load_file(tmp_path / "file")["a/b"] == 2
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


def version_of(path):
    with safetensors.safe_open(path, "np") as file:
        return file.metadata()["tensorwire.params.version"]


def test_a_file_is_of_version_2_only_for_the_kinds_that_need_it(comm, tmp_path):
    path, member = tmp_path / "file", tw.Unregistered("this.Kind", "A")
    params.Server(comm, every_kind() | {"view": memoryview(b"ab")}).save(path)
    assert version_of(path) == "1"
    for value in [
        set(),
        {np.int8(1)},
        {frozenset([(member, b"b")]): 1},
        {member: 1},
        {tw.Unregistered("Key", {"a": [1]}): member},
        complex(-0.0, float("nan")),
        bytearray(b"\0\xff"),
        tw.Unregistered("this.Outer", tw.Unregistered("Inner", {"x": np.arange(3.0)})),
    ]:
        params.Server(comm, {"value": value}).save(path)
        assert version_of(path) == "2" and repr(reloaded(comm, path)) == repr({"value": value})
    assert safetensors.numpy.load_file(path)["value/x"].tolist() == [0, 1, 2]
    assert "this" not in sys.modules


@ranks(2, forker="training_forker", paths=["shm"])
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
        ({version: "3"}, "version 3 .* newer tensorwire"),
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


def test_every_kind_comes_back_from_a_file_without_a_checksum(comm):
    path = Path(__file__).with_name("version-1-every-kind.safetensors")  # From commit 9b9d0fe.
    assert b"checksum" not in path.read_bytes()
    assert repr(reloaded(comm, path)) == repr(every_kind())


def test_any_damage_is_refused_and_loads_nothing(comm, tmp_path):
    path = tmp_path / "file"
    params.Server(comm, {"w": np.arange(2.0), "n": 3}).save(path)
    good = path.read_bytes()
    damaged = [good + b" ", good + bytes(8), *(good[:size] for size in range(len(good)))]
    for place, byte in enumerate(good):
        for other in {byte ^ 1, byte ^ 3, byte ^ 128, ord(" ")} - {byte}:
            damaged.append(good[:place] + bytes([other]) + good[place + 1 :])
    damaged.append(good.replace(b"checksum", b"checksun"))
    server = params.Server(comm, {"old": 1})
    for content in damaged:
        path.write_bytes(content)
        with pytest.raises(ValueError, match="file is damaged"):
            server.load(path)
    assert server.values == {"old": 1}


def test_a_header_that_could_not_be_read_does_not_replace_a_good_file(comm, tmp_path):
    params.Server(comm, {"w": 1}).save(tmp_path / "file")
    with pytest.raises(OSError, match=r"header.* too large"):
        params.Server(comm, {"w": "x" * 10**8}).save(tmp_path / "file")
    assert reloaded(comm, tmp_path / "file") == {"w": 1} and os.listdir(tmp_path) == ["file"]


@ranks(3, killed=[1], paths=["shm"])
def test_a_save_clears_away_after_killed_saves_only(comm):
    folder = comm.side.folder / "saves"
    server = params.Server(comm.group([comm.rank]), {"rank": comm.rank})
    if comm.rank > 0:
        save_file = safetensors.numpy.save_file

        def halfway(tensors, draft, metadata):
            draft.with_name(".tmpAb3dE9").write_bytes(b"as safetensors names its own")
            comm.side.tell(0, draft.relative_to(folder).parts[0])
            comm.side.hear(0)
            save_file(tensors, draft, metadata)

        safetensors.numpy.save_file = halfway
        comm.side.hear(0)
        server.save(folder / "file")
        return comm.side.tell(0)
    folder.mkdir()
    comm.side.tell(1)
    comm.side.tell(2)
    killed, live = comm.side.hear(1), comm.side.hear(2)
    comm.side.kill(1)
    host = killed.split("-")[1]
    filled, linked = (f".tensorwire-{host}-{digit * 16}.saving" for digit in "01")
    recent, idle = (f".tensorwire-00000000-{digit * 16}.saving" for digit in "23")
    for name in (filled, recent, idle, "mine"):
        (folder / name).mkdir()
    for name in (".tmpAb3dE9", f"{filled}/notes", "mine/draft"):
        (folder / name).touch()
    (folder / linked).symlink_to("mine")
    os.utime(folder / idle, (time.time() - 7200,) * 2)
    server.save(folder / "other")
    kept = {"other", ".tmpAb3dE9", "mine", filled, linked, recent}
    assert {*os.listdir(folder)} == kept | {live} and os.listdir(folder / "mine") == ["draft"]
    comm.side.tell(2)
    comm.side.hear(2)
    assert {*os.listdir(folder)} == kept | {"file"}
    assert reloaded(comm.group([0]), folder / "file") == {"rank": 2}
