"""The tutorial's files and commands give the output that it shows."""

import pytest
from support.children import free_port
from support.terminal import output_of, press_ctrl_c


@pytest.fixture(autouse=True)
def without_torch(terminal):
    terminal.save("raise SystemExit('the tutorial must not need torch')", "torch.py")


def test_tutorial_sending(snippets, terminal):
    program, command, shown = snippets
    terminal.save(program)
    assert terminal.run(command) == shown


def test_tutorial_mistakes(snippets, terminal):
    program, command, wrapped = snippets
    terminal.save(program)
    assert terminal.run(command).split() == wrapped.split()


def test_tutorial_collectives(snippets, terminal):
    program, command, shown = snippets
    terminal.save(program)
    assert terminal.run(command) == shown
    other = terminal.run(command.replace("-n 4", "-n 3"))
    assert other == shown.replace("[3, 3, 2, 2]", "[4, 3, 3]")


def test_tutorial_service(snippets, terminal):
    """As the page advises, a free port takes the place of 7000."""
    *programs, serve, call, answers, log = snippets
    port = free_port()
    for program in programs:
        terminal.save(program.replace(":7000", f":{port}"))
    server = terminal.start(serve)
    assert terminal.run(call) == answers
    press_ctrl_c(server)
    assert output_of(server) == log


def test_tutorial_elastic(snippets, terminal):
    program, settings, launch, before, join, joined, after = snippets
    terminal.save(program)
    job = terminal.start(settings + launch)
    lines = [job.stdout.readline().decode() for _ in before.splitlines()]

    def launcher_last(lines):
        return sorted(lines, key=lambda line: line.startswith("tensorwire run:"))

    assert launcher_last(lines) == launcher_last(before.splitlines(keepends=True))
    assert terminal.run(settings + join) == joined
    assert output_of(job, status=137) == after
