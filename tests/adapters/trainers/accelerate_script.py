"""Runs one of the scripts that come with Accelerate, then says which backend served it."""

import runpy
import sys
from pathlib import Path

import torch.distributed as dist
from accelerate import PartialState

state = PartialState(cpu=True)  # The script finds this group, and destroys it when it is done.
rank, backend = dist.get_rank(), dist.group.WORLD.name()
assert state.num_processes == 2
runpy.run_module(f"accelerate.test_utils.scripts.{sys.argv.pop(1)}", run_name="__main__")
Path(f"rank{rank}").write_text(backend)
