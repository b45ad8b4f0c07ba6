"""The commands of docs/guides/clusters.md, under the real launchers on two test hosts."""

import pytest
from support.hosts import SECRET
from support.manual import code_for
from support.programs import need
from support.slurm import start_slurm
from support.terminal import output_of


@pytest.fixture
def shown(terminal):
    """Saves the page's program, and gives what it prints."""
    program, output = code_for("test_clusters_program")
    terminal.save(program)
    return output


@pytest.mark.slow
def test_clusters_program(snippets, terminal, network):
    """With the variables that the page gives for any other launcher."""
    program, shown = snippets
    terminal.save(program)
    hosts = network(2).hosts
    env = {"WORLD_SIZE": 4, "TENSORWIRE_STORE": hosts[0].url(), "TENSORWIRE_SECRET": SECRET}
    job = [terminal.start(f"RANK={r} python where.py", hosts[r // 2], env) for r in range(4)]
    assert "".join(map(output_of, job)) == shown


@pytest.mark.slow
def test_clusters_torchrun(snippets, terminal, network, shown):
    pytest.importorskip("torch")
    lines = zip(snippets[0].splitlines(), network(2).hosts, strict=True)
    first, _ = map(output_of, [terminal.start(line, host) for line, host in lines])
    assert shown in first


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "comment"), [("openmpi", "# Open MPI"), ("mpich", "# MPICH")])
def test_clusters_mpirun(snippets, terminal, network, shown, kind, comment):
    """This `mpirun` adds what test hosts need, such as a stand-in for ssh."""
    mpirun, _ = need(f"mpirun.{kind}", "openssl")
    first, second = network(2).hosts
    terminal.add_command(
        "enter-host1",
        f'while [ "$1" != host1 ]; do shift; done; shift\n'
        f'exec {" ".join(second.prefix)} sh -c "$*"',
    )
    enter = terminal.folder / "bin/enter-host1"
    options = {
        "openmpi": f"--allow-run-as-root --bind-to none --mca plm_rsh_agent {enter}"
        " --mca rtc ^hwloc",
        "mpich": f"-launcher ssh -launcher-exec {enter}",
    }
    terminal.add_command("mpirun", f'exec {mpirun} {options[kind]} "$@"')
    settings, *lines = snippets[0].splitlines()
    [line] = [line for line in lines if line.endswith(comment)]
    assert shown in terminal.run(f"{settings}\n{line}", first, {"TMPDIR": terminal.folder})


@pytest.mark.slow
def test_clusters_slurm(snippets, terminal, network, shown):
    need("srun", "openssl")
    hosts = network(2).hosts
    env = start_slurm(hosts, terminal.folder)
    assert shown in terminal.run(*snippets, hosts[0], env)
