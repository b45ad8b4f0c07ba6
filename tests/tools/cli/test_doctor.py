"""`tensorwire doctor`, with fast paths taken away as containers take them."""

import contextlib
import ctypes
import errno
import json
import platform
import struct

import pytest
from support.children import Child

import tensorwire as tw
from tensorwire._bootstrap.net import tls
from tensorwire._tools import doctor

SYSTEM_CALLS = {
    "x86_64": {"process_vm_readv": 310, "memfd_create": 319},
    "aarch64": {"process_vm_readv": 270, "memfd_create": 279},
}


def forbidding(call):
    """What to run in a child, so that a seccomp filter fails this system call with EPERM."""
    load_number, skip_unless_equal, answer = 0x20, 0x15, 0x06
    program = [
        (load_number, 0, 0, 0),
        (skip_unless_equal, 0, 1, SYSTEM_CALLS[platform.machine()][call]),
        (answer, 0, 0, 0x50000 | errno.EPERM),
        (answer, 0, 0, 0x7FFF0000),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in program))
    prctl, no_new_privileges, set_seccomp, filtered = ctypes.CDLL(None).prctl, 38, 22, 2

    def forbid():
        head = struct.pack("HP", len(program), ctypes.addressof(code))
        assert prctl(no_new_privileges, *map(ctypes.c_ulong, (1, 0, 0, 0))) == 0
        assert prctl(set_seccomp, ctypes.c_ulong(filtered), head) == 0

    return forbid


def examine(tensorwire, **options):
    result = tensorwire("doctor", "--json", **options)
    findings = json.loads(result.stdout)
    return result.returncode, {one["subject"]: (one["verdict"], one["detail"]) for one in findings}


def test_a_healthy_machine_and_a_misspelt_setting(tensorwire):
    env = {"TENSORWIRE_SECRET": "hunter2", "TENSORWIRE_BUGDET": "1"}
    result = tensorwire("doctor", env=env)
    rows = {line[:15].strip(): line[15:].split()[0] for line in result.stdout.splitlines()}
    assert result.returncode == 0 and "hunter2" not in result.stdout
    assert [rows["shared memory"], rows["zero copy"], rows["TCP"]] == ["yes"] * 3
    assert rows["encryption"] == "yes"
    assert "ignored: TENSORWIRE_BUGDET (did you mean TENSORWIRE_BUDGET?)\n" in result.stdout
    assert "Warning" not in result.stderr
    assert f"tensorwire {tw.__version__} on Python {platform.python_version()}" in result.stdout


def test_the_version_needs_no_subcommand_and_no_valid_settings(tensorwire):
    result = tensorwire("--version", env={"TENSORWIRE_PORTS": "99999"})
    assert (result.returncode, result.stdout) == (0, f"tensorwire {tw.__version__}\n")


@pytest.mark.parametrize(
    ("options", "subject", "reason"),
    [
        ({"env": {"TENSORWIRE_CROSS_MEMORY": "OFF"}}, "single copy", "TENSORWIRE_CROSS_MEMORY"),
        ({"env": {"TENSORWIRE_TRANSPORT": "tcp"}}, "shared memory", "TENSORWIRE_TRANSPORT"),
        ({"preexec_fn": forbidding("process_vm_readv")}, "single copy", "seccomp"),
    ],
)
def test_a_path_that_is_off_has_its_reason(tensorwire, options, subject, reason):
    status, findings = examine(tensorwire, **options)
    assert status == 0 and findings[subject][0] == "no" and reason in findings[subject][1]


@pytest.mark.parametrize(("setting", "verdict"), [("off", "no"), ("on", "broken")])
def test_a_lack_of_openssl_matters_only_to_those_who_encrypt(setting, verdict):
    def check():
        tls.LIBRARIES = [b"libssl.so.absent"]
        return doctor._check_encryption()

    with contextlib.closing(Child(check, env={"TENSORWIRE_ENCRYPT": setting})) as child:
        (finding,) = child.result()
    assert finding.verdict == verdict and "needs OpenSSL" in finding.detail


@pytest.mark.parametrize(
    ("options", "subject", "reason"),
    [
        ({"env": {"TENSORWIRE_PORTS": "99999"}}, "settings", "TENSORWIRE_PORTS"),
        ({"preexec_fn": forbidding("memfd_create")}, "shared memory", "not permitted"),
    ],
)
def test_it_fails_where_jobs_cannot_run(tensorwire, options, subject, reason):
    status, findings = examine(tensorwire, **options)
    assert status == 1 and findings[subject][0] == "broken" and reason in findings[subject][1]
