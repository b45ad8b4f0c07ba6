"""`tensorwire run --trace`."""

import itertools
import json
import os
from collections import defaultdict

import pytest
from support.children import DEADLINE, wait_until

import tensorwire as tw
from tensorwire._comm.observe import recording


class Trace:
    def __init__(self, path):
        events = json.loads(path.read_text())["traceEvents"]
        names = {one["pid"]: one["args"]["name"] for one in events if one["name"] == "process_name"}
        self.ranks = sorted(names.values())
        titles = {one["tid"]: one["args"]["name"] for one in events if one["name"] == "thread_name"}
        self.inner_tracks = {tid for tid, title in titles.items() if "inside collectives" in title}
        self.arrivals = [one for one in events if one["name"] == "arrived"]
        slices = (one for one in events if one["ph"] == "X" and one["name"] != "arrived")
        self.slices = [one | {"rank": names[one["pid"]]} for one in slices]
        self.tracks = defaultdict(list)
        for one in self.slices:
            self.tracks[one["pid"], one["tid"]].append(one)
        ends = {(one["id"], one["ph"]): one for one in events if one["ph"] in "sf"}
        self.arrows = [(ends[key, "s"], ends[key, "f"]) for key in {key for key, _ in ends}]

    def slice_at(self, point):
        track = self.tracks[point["pid"], point["tid"]]
        (found,) = (one for one in track if one["ts"] < point["ts"] < one["ts"] + one["dur"])
        return found

    def named(self, rank, name):
        return [one for one in self.slices if (one["rank"], one["name"]) == (f"rank {rank}", name)]


@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_every_message_is_on_the_timeline_with_an_arrow_to_its_receive(tensorwire, transport):
    code = """
        sizes = [3 << 20, 8, 1 << 20, 0, *range(1, 40)]
        if rank == 0:
            tw.wait_all([comm.isend(np.zeros(size, "u1"), 2, 7) for size in sizes])
            try:
                comm.recv(tw.ANY, 9, timeout=0.01)
            except TimeoutError:
                pass
        if rank == 2:
            tw.wait_all([comm.irecv(tw.ANY if size % 2 else 0, 7) for size in sizes])
        comm.all_reduce(np.ones(5))
        with tw.init(name='"second"\\n') as second:
            second.sendrecv(np.zeros(rank + 100, "u1"), (rank + 1) % 3, tw.ANY, 7)
    """
    env = {"TENSORWIRE_TRANSPORT": transport}
    result = tensorwire("run", "-n", 3, "--trace", "t.json", tensorwire.script(code), env=env)
    assert (result.returncode, result.stderr) == (0, "")
    trace = Trace(tensorwire.folder / "t.json")
    assert trace.ranks == ["rank 0", "rank 1", "rank 2"]
    assert trace.named(0, "recv from any")[0]["args"]["outcome"] == "timed_out"
    collectives = [one["name"] for one in trace.slices if one["cat"] == "collective"]
    assert len(collectives) == 3 and all("all_reduce" in name for name in collectives)
    for one in trace.slices:
        is_part = one["cat"] != "collective" and "tag" not in one["args"]
        assert (one["tid"] in trace.inner_tracks) == is_part
    tagged = []
    for start, end in trace.arrows:
        send, receive = trace.slice_at(start), trace.slice_at(end)
        assert send["name"] == f"send to {receive['rank'][-1]}" and start["ts"] <= end["ts"]
        assert receive["name"] == f"recv from {send['rank'][-1]}"
        assert send["args"]["bytes"] == receive["args"]["bytes"]
        tagged += [send["args"]["bytes"]] * (send["args"].get("tag") == 7)
    assert sorted(tagged) == [*range(9), *range(8, 40), 100, 101, 102, 1 << 20, 3 << 20]
    sends = sum(one["cat"] == "send" for one in trace.slices)
    assert len(trace.arrows) == len(trace.arrivals) == sends
    for track in trace.tracks.values():
        assert all(a["ts"] + a["dur"] <= b["ts"] for a, b in itertools.pairwise(track))
    assert sorted(os.listdir(tensorwire.folder)) == ["app.py", "t.json"]


def test_a_job_that_is_killed_leaves_what_it_had_done(tensorwire):
    code = """
        size = lambda: os.path.getsize(os.environ["TENSORWIRE_TRACE_SINK"])
        before = size()
        comm.send("saved", 0, 3)
        while size() == before:
            time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGKILL)
    """
    assert tensorwire("run", "--trace", "t.json", tensorwire.script(code)).returncode == 137
    assert Trace(tensorwire.folder / "t.json").named(0, "send to 0")[0]["args"]["tag"] == 3


def test_ctrl_c_on_a_hung_job_shows_the_waits(tensorwire):
    code = """
        request = comm.irecv(1 - rank, 4)
        open(f"ready{rank}", "w").close()
        request.wait()
    """
    job = tensorwire.start(
        "run", "-n", 2, "--trace", "t.json", "--grace", 60, tensorwire.script(code)
    )
    wait_until(lambda: len([*tensorwire.folder.glob("ready*")]) == 2)
    job.send_signal(2)
    job.communicate(timeout=DEADLINE)
    trace = Trace(tensorwire.folder / "t.json")
    assert [len(trace.named(rank, f"recv from {1 - rank}")) for rank in (0, 1)] == [1, 1]


def test_operations_past_the_limit_are_counted_and_a_torn_batch_is_skipped(tmp_path, monkeypatch):
    sink = tmp_path / "sink"
    sink.touch()
    monkeypatch.setenv("TENSORWIRE_TRACE_SINK", str(sink))
    monkeypatch.setattr(recording, "MOST_EVENTS", 10)
    with tw.init() as comm:
        for tag in range(25):
            comm.send(None, 0, tag)
    whole = sink.read_bytes()
    for cut in range(len(whole.split(b"\n")[1])):
        (recorded,) = recording.read((whole[:cut] + whole).split(b"\n"))
        assert [event.route.tag for event in recorded.events] == [
            *range(10)
        ] and recorded.dropped == 15


def test_a_rank_that_cannot_record_warns_and_runs(tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORWIRE_TRACE_SINK", str(tmp_path / "gone"))
    with pytest.warns(RuntimeWarning, match="missing from the trace"), tw.init() as comm:
        assert comm.sendrecv(1, 0, 0) == 1


@pytest.mark.parametrize("path", ["missing/t.json", ".", "./app.py"])
def test_a_bad_path_is_refused_before_the_job_starts(tensorwire, path):
    result = tensorwire("run", "--trace", path, tensorwire.script("print('ran')"))
    assert result.returncode == 2 and "--trace" in result.stderr and result.stdout == ""
    assert "print('ran')" in (tensorwire.folder / "app.py").read_text()
