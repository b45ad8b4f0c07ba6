"""docs/lowlevel.md is what we support of that module."""

import re
from pathlib import Path

from tensorwire import lowlevel

PAGE = (Path(__file__).parents[2] / "docs/lowlevel.md").read_text()


def test_the_page_describes_every_name_and_no_other():
    first_cells = re.findall(r"^\| (`.*?) \|", PAGE, re.M)
    described = [name for cell in first_cells for name in re.findall(r"`(\w+)[^`]*`", cell)]
    assert sorted(described) == sorted(lowlevel.__all__)
    assert {name for name in vars(lowlevel) if not name.startswith("_")} == set(described)


def test_its_example_runs(tensorwire):
    (example,) = re.findall(r"```python\n(.*?)```", PAGE, re.S)
    (tensorwire.folder / "app.py").write_text(example + 'print("exchanged")\n')
    job = tensorwire("run", "-n", 2, "app.py")
    assert (job.returncode, job.stdout.count("exchanged")) == (0, 2), job.stderr
