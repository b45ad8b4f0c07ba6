"""`tw.spawn` in scripts whose annotations name what does not exist, as Python 3.14 allows."""

import subprocess
import sys

import pytest
from support.children import DEADLINE, clean_environment

PRELUDE = "from __future__ import annotations\n" * (sys.version_info < (3, 14))
SCRIPT = """
import dataclasses, threading, typing
import numpy as np
import tensorwire as tw

cannot_be_pickled = threading.Lock()

@tw.register
@dataclasses.dataclass
class Node:
    weights: torch.Tensor
    next: Node | None = None

@tw.register
class Pair(typing.NamedTuple):
    first: np.no_such_type

def helper(n: Absent, *, step: int = 1) -> Absent:
    return helper(n - step) + 1 if n else 0

def main(comm: Communicator, depth: Absent = 2):
    arrived = comm.sendrecv([Node(1, Node(2)), Pair(3)], 0, 0)
    return helper(depth), arrived[0].next.weights, arrived[1].first

print(tw.spawn(%s, 1))
"""


@pytest.mark.parametrize(("fn", "result"), [("main", "(2, 2, 3)"), ("lambda comm: comm.rank", "0")])
def test_annotations_that_cannot_be_evaluated_do_not_stop_a_spawn(tmp_path, fn, result):
    (script := tmp_path / "app.py").write_text(PRELUDE + SCRIPT % fn)
    done = subprocess.run(
        [sys.executable, script],
        env=clean_environment(),
        capture_output=True,
        text=True,
        timeout=DEADLINE,
    )
    assert done.stdout == f"[{result}]\n", done.stderr
