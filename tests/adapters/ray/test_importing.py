"""Ray's threads may unpickle our objects while a task imports us for the first time."""

import importlib
import pickle
import subprocess
import sys

import pytest
from support.children import DEADLINE

pytestmark = pytest.mark.interop

RACE = """
import pickle, sys, threading
from concurrent.futures import ThreadPoolExecutor
import ray, tensorwire

pickles = pickle.load(sys.stdin.buffer)
together = threading.Barrier(len(pickles) + 1)

def at_once(function, argument):
    together.wait()
    function(argument)

with ThreadPoolExecutor(together.parties) as pool:
    loads = [pool.submit(at_once, pickle.loads, one) for one in pickles]
    at_once(__import__, "tensorwire.ray")
    print(len([load.result() for load in loads]))
"""


def test_what_ray_sends_loads_during_the_first_import():
    pytest.importorskip("ray")
    ours = importlib.import_module("tensorwire.ray")
    seat = ours._seats.Seat("id", "name", None)
    sent = [ours._transport.Transport, ours._membership.join, seat, ours.communicator]
    pickles = [*map(pickle.dumps, sent)]
    raced = subprocess.run(
        [sys.executable, "-c", RACE],
        input=pickle.dumps(pickles),
        capture_output=True,
        timeout=DEADLINE,
    )
    assert (raced.stdout, raced.returncode) == (b"4\n", 0), raced.stderr.decode()
    assert not [one for one in pickles if b"tensorwire.ray._" in one]
