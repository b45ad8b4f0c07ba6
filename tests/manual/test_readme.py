"""The README's first screen, and docs/install.md."""

import sys

import pytest
from support.installs import SECONDS, UNOPTIMISED, copy_of_the_sources, need_conda, run
from support.manual import code_for
from support.terminal import output_of

import tensorwire as tw


def test_the_readmes_program(snippets, terminal):
    terminal.save(*snippets)
    assert terminal.run("tensorwire run -n 2 app.py") == "(8, 512)\n"
    alone = output_of(terminal.start("python app.py"), status=1)
    assert "`tensorwire run -n 2 SCRIPT`" in alone.splitlines()[-1]


def test_checking_an_installation(snippets, terminal):
    first, *findings = terminal.run(*snippets).splitlines()
    assert first == f"tensorwire {tw.__version__}"
    assert any(line.split()[:3] == ["shared", "memory", "yes"] for line in findings)


def in_a_fresh_clone(folder, commands, *, activated=True):
    """Nothing of this environment is on the path, as for a new user."""
    path = f"{sys.base_prefix}/bin:/usr/local/bin:/usr/bin:/bin"
    if activated:
        commands = f"python3 -m venv ../venv && . ../venv/bin/activate\n{commands}"
    clone = copy_of_the_sources(folder / "clone")
    (clone / "app.py").write_text(*code_for("test_the_readmes_program"))
    return run("bash", "-ec", commands, cwd=clone, PATH=path, CMAKE_ARGS=UNOPTIMISED, MAKEFLAGS="")


@pytest.mark.packaging
@pytest.mark.timeout(SECONDS)
def test_the_readme_from_a_fresh_clone(snippets, tmp_path):
    assert in_a_fresh_clone(tmp_path, *snippets).endswith("\n(8, 512)\n")


@pytest.mark.packaging
@pytest.mark.timeout(SECONDS)
def test_installing_from_a_clone(snippets, tmp_path):
    output = in_a_fresh_clone(tmp_path, f"{snippets[0]}tensorwire --version", activated=False)
    assert output.endswith(f"\ntensorwire {tw.__version__}\n")


@pytest.mark.packaging
@pytest.mark.timeout(SECONDS)
def test_installing_from_a_wheel(snippets, tmp_path):
    need_conda()
    commands = snippets[0].replace("3.11", "{}.{}".format(*sys.version_info))
    commands = commands.replace("cp311", "cp{}{}".format(*sys.version_info))
    output = in_a_fresh_clone(tmp_path, f"{commands}tensorwire run -n 2 app.py")
    assert output.endswith("\n(8, 512)\n")
