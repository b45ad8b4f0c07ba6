"""A normal exit while a daemon thread is anywhere inside a call."""

import subprocess
import sys

import pytest
from support.children import DEADLINE, clean_environment

# The daemon thread is inside Python code that a call of ours has called. The last finalizer waits
# until CPython has tried to end it. An object that only our frames hold must stay alive, for
# nothing may be freed without the GIL.
PROGRAM = """
import os, sys, threading, time, types
import numpy as np
import tensorwire as tw

comm = tw.init()
inside = threading.Event()
hear, tell = os.pipe()

def stay(*_, **__):
    inside.set()
    os.read(hear, 1)

class Producer:
    __dlpack__ = __dlpack_device__ = __index__ = stay

class Doomed(np.ndarray):
    __del__ = stay

class Last:
    def __del__(self, write=os.write, sleep=time.sleep, count=sys.getrefcount, tell=tell):
        before = count(self.array)
        write(tell, b"x")
        sleep(0.3)
        write(1, b"kept" if count(self.array) == before else b"released")

def drop_in_request():
    values = [np.zeros(4).view(Doomed)]
    request = comm.irecv_into(values, 0)
    values.clear()
    request.cancel()

array = np.zeros(4)
sys.modules["last"] = types.ModuleType("last")
sys.modules["last"].last = Last()
sys.modules["last"].last.array = array
threading.Thread(target=lambda: {call}, daemon=True).start()
inside.wait()
"""
CALLS = {
    "capturing": "comm.send([array, Producer()], 0)",
    "request": "comm.isend([array, Producer()], 0)",
    "destructor": "drop_in_request()",
    "nanobind": "tw._core.describe(Producer())",
}


@pytest.mark.parametrize("place", CALLS)
def test_a_daemon_thread_that_is_ended_inside_a_call_touches_nothing(place):
    ended = subprocess.run(
        [sys.executable, "-c", PROGRAM.format(call=CALLS[place])],
        env=clean_environment(),
        capture_output=True,
        text=True,
        timeout=DEADLINE,
    )
    assert (ended.returncode, ended.stdout, ended.stderr) == (0, "kept", "")
