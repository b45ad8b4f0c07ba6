"""Finding a CPU quota, in trees laid out as cgroups(7) and proc_pid_mountinfo(5) describe."""

import math

import pytest

from tensorwire._bootstrap.cgroups import cpu_quota


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(
    ("group", "root", "quotas", "cores"),
    [
        ("/a/b", "/", {"a/b": None, "a": None}, math.inf),
        ("/a/b", "/", {"a/b": 1.5}, 1.5),
        ("/a/b/c", "/", {"a/b/c": None, "a/b": 4, "a": 2}, 2),
        ("/a/b", "/", {"a/b": 1, "a": 2}, 1),
        ("/a/b", "/", {"a/b/below": 1, "a/beside": 1}, math.inf),
        ("/a:b/c", "/", {"a:b": 3}, 3),
        ("/", "/", {".": 2}, 2),  # In a cgroup namespace.
        ("/docker/id/job", "/docker/id", {".": 4, "job": 3}, 3),  # Only a part is mounted.
        ("/../other", "/", {".": 2, "../other": 1}, 2),  # Outside the namespace.
        ("/", "/../..", {".": 2}, 2),  # Mounted from outside the namespace.
    ],
)
def test_the_tightest_quota_at_or_above_our_group(tmp_path, version, group, root, quotas, cores):
    top = tmp_path / "cpu controller"
    for name, quota in quotas.items():
        (folder := top / name).mkdir(parents=True, exist_ok=True)
        if version == 2:
            (folder / "cpu.max").write_text(f"{int(quota * 50000) if quota else 'max'} 50000\n")
        else:
            (folder / "cpu.cfs_quota_us").write_text(f"{int(quota * 50000) if quota else -1}\n")
            (folder / "cpu.cfs_period_us").write_text("50000\n")
    groups = f"0::{group}\n" if version == 2 else f"4:cpu,cpuacct:{group}\n3:cpuset:/x\n0::/y\n"
    system = "cgroup2 cgroup2 rw" if version == 2 else "cgroup cgroup rw,cpu,cpuacct"
    point = str(top).replace(" ", r"\040")
    (tmp_path / "cgroup").write_text(groups)
    (tmp_path / "mountinfo").write_text(
        f"20 1 8:1 / / rw - ext4 /dev/sda1 rw\n30 20 0:26 {root} {point} rw shared:4 - {system}\n"
    )
    assert cpu_quota(tmp_path) == cores


def test_a_system_without_these_files_is_no_error(tmp_path):
    assert cpu_quota(tmp_path) > 0
