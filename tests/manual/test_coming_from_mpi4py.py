"""docs/guides/coming-from-mpi4py.md."""

import shlex

from support.ranks import ranks


def test_a_program_ported_from_mpi4py(tensorwire, snippets):
    program, command = snippets
    (tensorwire.folder / "app.py").write_text(program)
    name, *arguments = shlex.split(command)
    done = tensorwire(*arguments)
    assert (name, done.returncode) == ("tensorwire", 0), done.stderr
    assert done.stdout.count("{'sum': array([6, 6, 6])}") == 1


@ranks(3, paths=["shm"])
def test_mpi4pys_split_is_a_gather_and_a_group(comm, snippets):
    [code] = snippets
    exec(code, names := {"comm": comm, "color": comm.rank % 2})
    assert names["part"].all_gather(comm.rank) == [[0, 2], [1]][comm.rank % 2]
