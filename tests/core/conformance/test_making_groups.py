"""A `group` call that raises does not count, so members still pair the same groups."""

import dis
import itertools
import sys

import pytest
from support.ranks import ranks

from tensorwire._comm import communicator


def fails_at(step, error, call):
    """Raise `error` before that bytecode of the call. Returns its result if it has fewer."""
    steps = itertools.count()

    def trace(frame, event, _):
        if frame.f_code.co_filename != communicator.__file__:
            return None
        frame.f_trace_opcodes = True
        if event == "opcode" and is_interruptible(frame) and next(steps) == step:
            raise error
        return trace

    sys._getframe().f_trace_opcodes = True  # Python 3.12 looks for this when tracing starts.
    sys.settrace(trace)
    try:
        return call()
    except error:
        return None
    finally:
        sys.settrace(None)


def is_interruptible(frame):
    """Python looks for signals in and after calls, and allocates in these. Never on returning."""
    name = dis.opname[frame.f_code.co_code[frame.f_lasti]]
    return name.startswith(("POP_TOP", "STORE_", "BUILD_", "BINARY_", "DELETE_", "FORMAT_"))


@pytest.mark.parametrize("error", [KeyboardInterrupt, MemoryError])
@ranks(2)
def test_a_call_that_fails_at_any_step_does_not_count(comm, error):
    for step in itertools.count():
        whole = None
        if comm.rank == 0:
            whole = fails_at(step, error, lambda: comm.group([0, 1]))
            comm.send(whole is not None, 1)
        is_last = comm.recv(0) if comm.rank else whole is not None
        with whole or comm.group([0, 1]) as group:
            assert group.all_gather(step, timeout=20) == [step, step]
        if is_last:
            break
    assert step > 20
