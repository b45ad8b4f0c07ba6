"""A rank of a job. It sleeps on a socket between trials: rank.py INTERFACE FOLDER."""

import importlib
import sys
from contextlib import suppress
from multiprocessing.connection import Client
from pathlib import Path

from benchmarks.suite import libraries, pairs, services
from benchmarks.suite.trial import UNTIL_THE_END, Trial


def serve(interface: str, folder: Path) -> None:
    library = (libraries.JOIN | pairs.JOIN | services.JOIN)[interface](folder)
    with suppress(EOFError, ConnectionError), Client(str(folder / "driver")) as driver:
        while True:
            workload, options, size, buffers, repeats = driver.recv()
            module, _, name = workload.partition(".")
            run = getattr(importlib.import_module(f"benchmarks.suite.workloads.{module}"), name)
            trial = Trial(library, folder, size, buffers, repeats)
            library.barrier()
            driver.send((run(trial, **options), trial.step_seconds, trial.traffic))
    UNTIL_THE_END.close()
    library.close()


if __name__ == "__main__":
    serve(sys.argv[1], Path(sys.argv[2]))
