"""The stand-in against pygloo 0.2.1 itself, which `PYGLOO_PYTHON` has. See `make test-pygloo`."""

import contextlib
import inspect
import json
import os
import subprocess

import pytest
from support import pygloo_programs
from support.children import DEADLINE

from tensorwire.compat import pygloo

pytestmark = pytest.mark.real_pygloo

SURFACE = """
import json, pygloo, re
def signature(function):
    return re.findall(r"[( ]([A-Za-z]+): ", function.__doc__.split("->")[0])
def number(value):
    return int(value) if hasattr(type(value), "__members__") else None
public = {name: value for name, value in vars(pygloo).items() if not name.startswith("_")}
public.pop("pygloo", None)
print(json.dumps({
    name: signature(value) if type(value) is type(len) else number(value)
    for name, value in public.items()
}))
"""


@pytest.fixture(scope="module")
def python():
    return os.environ.get("PYGLOO_PYTHON") or pytest.skip("needs PYGLOO_PYTHON")


def run_real(python, folder, size, seed):
    with contextlib.ExitStack() as cleanup:
        ranks = []
        for rank in range(size):
            command = [python, pygloo_programs.__file__, folder, *map(str, (rank, size, seed))]
            ranks.append(cleanup.enter_context(subprocess.Popen(command)))
            cleanup.callback(ranks[-1].kill)
        assert [rank.wait(DEADLINE) for rank in ranks] == [0] * size
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(size)]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("size", [2, 3, 4])
def test_a_random_program_leaves_the_same_bytes(python, pygloo_forker, tmp_path, size, seed):
    def program(place):
        store = pygloo.rendezvous.FileStore(str(place.folder))
        return pygloo_programs.run(
            pygloo, pygloo_programs.connect(pygloo, place.rank, size, store), seed
        )

    for real, ours in zip(
        run_real(python, tmp_path, size, seed), pygloo_forker.run(size, program), strict=True
    ):
        assert [step for step, same in zip(real, ours, strict=True) if step != same] == []


def test_the_names_numbers_and_keywords_are_the_same(python):
    real = json.loads(subprocess.check_output([python, "-c", SURFACE], timeout=DEADLINE))
    ours = {name: getattr(pygloo, name) for name in pygloo.__all__}
    assert real == {name: outline(value) for name, value in ours.items()}


def outline(value):
    if inspect.isfunction(value):
        return [*inspect.signature(value).parameters]
    return value if isinstance(value, int) else None
