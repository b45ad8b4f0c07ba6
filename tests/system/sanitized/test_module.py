"""`make test-sanitized` runs the sanitized module, and would hear of a finding in a rank."""

import contextlib
import ctypes
from pathlib import Path

import numpy as np
import pytest
from support.children import Child
from support.ranks import ranks
from system.sanitized.plugin import take_findings

import tensorwire as tw
from tensorwire import _core

pytestmark = pytest.mark.sanitized


def is_instrumented():
    module = Path(_core.__file__).read_bytes()
    return b"__asan_report_load8" in module and b"__ubsan_handle_" in module


def test_pytest_and_its_children_have_the_sanitized_module():
    with contextlib.closing(Child(is_instrumented)) as child:
        assert is_instrumented() and child.result()


@ranks(1, paths=["shm"])
def test_ranks_have_the_sanitized_module(comm):
    assert is_instrumented()


def send_freed_memory(place):
    array = np.ones(10_000, "u1")
    dangling = np.frombuffer((ctypes.c_char * 10_000).from_address(array.ctypes.data), "u1")
    del array
    tw.init(0, 1, f"file://{place.folder}/store").sendrecv(dangling, 0, 0)


def test_a_finding_is_heard_even_if_its_process_is_meant_to_die(rank_forker, pytestconfig):
    with pytest.raises(AssertionError, match="rank 0 died"):
        rank_forker.run(1, send_freed_memory)
    assert "heap-use-after-free" in take_findings(pytestconfig)
