"""Reading launchers' variables. tests/system/hosts runs the real programs."""

import socket

import pytest
from support.children import free_port
from support.meshes import finish, join_and_greet, start

from tensorwire._bootstrap import launchers
from tensorwire.stores._served import LocalStore

SRUN = "SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_PROCID=3 SLURM_NTASKS=8 "
OPEN_MPI = "OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=6 "
TORCH = "RANK=1 WORLD_SIZE=4 "


@pytest.fixture
def export(monkeypatch):
    def export(variables):
        for assignment in variables.split():
            monkeypatch.setenv(*assignment.split("="))

    return export


@pytest.mark.parametrize(
    ("variables", "identity"),
    [
        ("", (0, 1)),
        ("WORLD_SIZE=1", (0, 1)),
        (TORCH, (1, 4)),
        (OPEN_MPI, (2, 6)),
        ("PMI_RANK=4 PMI_SIZE=5", (4, 5)),
        (SRUN, (3, 8)),
        (SRUN + "SLURM_STEP_NUM_TASKS=4", (3, 4)),
        (SRUN + OPEN_MPI, (2, 6)),
        (SRUN + OPEN_MPI + TORCH, (1, 4)),
        (OPEN_MPI + "RANK=0", (2, 6)),
        ("SLURM_JOB_ID=7 SLURM_NTASKS=8", (0, 1)),
        ("SLURM_JOB_ID=7 SLURM_NTASKS=8 SLURM_PROCID=0 ENVIRONMENT=BATCH", (0, 1)),
        ("SLURM_NTASKS=8 SLURM_PROCID=0 SLURM_STEP_ID=4294967290", (0, 1)),
        ("""RANK="1" WORLD_SIZE='4'""", (1, 4)),
    ],
)
def test_the_innermost_launcher_gives_rank_and_size(export, variables, identity):
    export(variables)
    assert launchers.identify(None, None) == identity


def test_arguments_overrule_variables_and_spaces_are_tolerated(monkeypatch):
    monkeypatch.setenv("RANK", " 1 ")
    monkeypatch.setenv("WORLD_SIZE", "4\n")
    assert launchers.identify(None, None) == (1, 4)
    assert launchers.identify(3, None) == (3, 4)
    assert launchers.identify(None, 1) == (0, 1)


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ("RANK=0", "set WORLD_SIZE"),
        ("WORLD_SIZE=2", "set RANK"),
        ("PMI_RANK=0", "set PMI_SIZE"),
        ("RANK=one WORLD_SIZE=2", "RANK='one' is not valid"),
        ("RANK=2 WORLD_SIZE=2", "RANK=2 is out of range for WORLD_SIZE=2"),
        (TORCH, "TENSORWIRE_STORE.*MASTER_ADDR and MASTER_PORT"),
        (TORCH + "MASTER_ADDR=localhost", "or set MASTER_PORT"),
        (TORCH + "MASTER_ADDR=localhost MASTER_PORT=99999", "MASTER_PORT=99999 is not valid"),
        (OPEN_MPI + "PMIX_NAMESPACE=1 OMPI_COMM_WORLD_LOCAL_SIZE=3", "or set MASTER_ADDR$"),
        (SRUN + "SLURM_STEP_NODELIST=n[1-", "node list.*MASTER_ADDR"),
    ],
)
def test_what_is_missing_or_wrong_is_named(export, variables, cause):
    export(variables)
    with pytest.raises(ValueError, match=cause):
        join_and_greet(None, None, None)


@pytest.mark.parametrize(
    ("node_list", "first"),
    [
        ("node7", "node7"),
        ("a,b", "a"),
        ("gpu[08-12,15],login", "gpu08"),
        ("gpu[3,1]", "gpu3"),
        ("rack[1-2]-n[001-004]", "rack1-n001"),
        ("login,gpu[1-2]", "login"),
        ("n[1-4].cluster", "n1.cluster"),
    ],
)
def test_slurms_first_node_serves_the_store(export, node_list, first):
    export(SRUN + f"SLURM_STEP_NUM_NODES=2 SLURM_STEP_NODELIST={node_list}")
    assert launchers.find_store("default", may_serve=False).host == first


def test_slurm_steps_get_their_own_ports_within_the_allowed_range(export):
    export(SRUN + "SLURM_STEP_NODELIST=a,b TENSORWIRE_PORTS=5000-5999")
    first = launchers.find_store("default", may_serve=False).port
    export("SLURM_STEP_ID=1")
    second = launchers.find_store("default", may_serve=False).port
    assert first != second and {first, second} <= set(range(5000, 6000))


@pytest.mark.parametrize(
    ("variables", "local"),
    [
        (SRUN + "SLURM_STEP_NUM_NODES=1", True),
        (SRUN + OPEN_MPI + "SLURM_STEP_NUM_NODES=1 OMPI_COMM_WORLD_LOCAL_SIZE=3", False),
        (OPEN_MPI + "OMPI_COMM_WORLD_LOCAL_SIZE=6", True),
        ("PMI_RANK=0 PMI_SIZE=2 MPI_LOCALNRANKS=2", True),
        ("PMI_RANK=0 PMI_SIZE=2 MPI_LOCALNRANKS=1", False),
        (TORCH + "LOCAL_WORLD_SIZE=4", True),
        (TORCH + "LOCAL_WORLD_SIZE=2", False),
    ],
)
def test_a_job_known_to_be_on_one_host_needs_no_port(export, variables, local):
    export(variables + " MASTER_ADDR=head MASTER_PORT=29500")
    store = launchers.find_store("default", may_serve=False)
    assert isinstance(store, LocalStore) == local
    assert local or (store.host, store.port) == ("head", 29501)


def test_an_allowed_range_overrules_the_port_after_master_port(export):
    export(TORCH + "MASTER_ADDR=head MASTER_PORT=5001 TENSORWIRE_PORTS=5000-5001")
    assert launchers.find_store("default", may_serve=False).port == 5000


def test_master_port_is_left_to_torch(export):
    port = free_port()
    export(f"MASTER_ADDR=127.0.0.1 MASTER_PORT={port}")
    with socket.create_server(("127.0.0.1", port)) as torchs:
        finish([start(rank, 2, None) for rank in (0, 1)])
        torchs.setblocking(False)
        with pytest.raises(BlockingIOError):
            torchs.accept()
