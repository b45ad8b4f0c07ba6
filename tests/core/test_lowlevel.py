"""docs/reference/lowlevel.md is what we support of that module."""

import re
from pathlib import Path

import numpy as np
import pytest
from support.ranks import ranks

from tensorwire import lowlevel
from tensorwire._base import lifetime

PAGE = (Path(__file__).parents[2] / "docs/reference/lowlevel.md").read_text()


def test_the_page_describes_every_name_and_no_other():
    first_cells = re.findall(r"^\| (`.*?) \|", PAGE, re.M)
    described = [name for cell in first_cells for name in re.findall(r"`(\w+)[^`]*`", cell)]
    assert sorted(described) == sorted(lowlevel.__all__)
    assert {name for name in vars(lowlevel) if not name.startswith("_")} == set(described)


def test_the_adapter_of_the_page_exchanges(snippets, tensorwire):
    [example] = snippets
    (tensorwire.folder / "app.py").write_text(example + 'print("exchanged")\n')
    job = tensorwire("run", "-n", 2, "app.py")
    assert (job.returncode, job.stdout.count("exchanged")) == (0, 2), job.stderr


@ranks(1, paths=["shm"], joins=False)
def test_close_before_calls_once_for_each_job(side):
    first, second, calls = side.join("first"), side.join("second"), []
    for comm in first, second:
        lowlevel.close_before(comm, calls.append)
    lowlevel.close_before(first, calls.append)()
    first.abort()
    first.close()
    assert calls == [True]
    second.close()
    lifetime.close_dependents(None, False)  # As the exit does.
    assert calls == [True, False]


@ranks(2, paths=["shm"])
def test_a_splits_counts_are_integers_of_any_type(comm):
    x, out = np.ones(400), np.zeros(400)
    comm.all_to_all_into(out, lowlevel.Split(x, np.array([200, 200], np.uint8)))
    assert out.all()
    with pytest.raises(TypeError, match="integer"):
        comm.all_to_all_into(out, lowlevel.Split(x, [200.0, 200.0]))


@ranks(1, paths=["shm"])
def test_set_fit_refuses_arguments_of_other_types(comm):
    for arguments in ("exact", False), (lowlevel.Fit.EXACT, "no"):
        with pytest.raises(TypeError, match="wrong type"):
            lowlevel.set_fit(comm, *arguments)
