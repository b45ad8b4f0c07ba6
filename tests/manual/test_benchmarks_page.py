"""benchmarks/README.md. Its commands would measure for an hour, so they only get as far as being
read by the suite. tests/tools/test_benchmark_suite.py runs the suite itself."""

import shlex
import sys

from support.installs import ROOT, run

READ = "from benchmarks.suite import arguments; print(arguments.read())"


def test_the_benchmarks_commands_are_understood(snippets):
    lines = "".join(snippets).splitlines()
    assert lines
    for line in lines:
        dry_run = run(*shlex.split(line, comments=True), "--just-print", cwd=ROOT)
        (words,) = (
            one.partition("-m benchmarks.suite")[2]
            for one in dry_run.splitlines()
            if "-m benchmarks.suite" in one
        )
        output = run(sys.executable, "-c", READ, *shlex.split(words), cwd=ROOT)
        assert output.startswith("usage:" if "--help" in line else "Namespace(")
