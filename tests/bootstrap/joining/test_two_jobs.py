"""Who can form a group with whom, when jobs that were started separately share a torch store."""

import contextlib
import os
import socket
from datetime import timedelta

import pytest
from support.children import DEADLINE, Child, free_port, wait_until
from support.exchange import join_and_exchange
from support.meshes import finish, in_thread

import tensorwire as tw
from tensorwire._base import settings
from tensorwire._bootstrap import leader, member
from tensorwire._bootstrap.secret import secret_for
from tensorwire._tools.launch.environment import job_environment
from tensorwire.stores import FileStore, PrefixStore, TorchStore

dist = pytest.importorskip("torch.distributed")
USERS = {"TENSORWIRE_SECRET": "the user's"}


def serve(port):
    """Torch's server would listen on every interface, unless it is handed a socket."""
    listener = socket.create_server(("127.0.0.1", port))
    port = listener.getsockname()[1]
    return dist.TCPStore(
        "127.0.0.1",
        port,
        is_master=True,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )


@pytest.fixture
def port():
    server = serve(0)
    yield server.port


def join(rank, size, port, in_script=None):
    """The transports, or the text of the error."""
    import torch.distributed as dist

    os.environ.update(in_script or {})
    member.REFUSAL_GRACE_S = leader.REFUSAL_GRACE_S = 0.3
    store = dist.TCPStore("127.0.0.1", port, timeout=timedelta(seconds=DEADLINE))
    wrapped = dist.PrefixStore("outer", dist.PrefixStore("inner", store))
    try:
        return join_and_exchange(rank=rank, size=size, store=wrapped, timeout=DEADLINE / 2)
    except tw.Error as error:
        return str(error)


@pytest.fixture
def begin():
    """Start a process under a launcher of its own, or under none."""
    with contextlib.ExitStack() as stack:

        def begin(launched, *args, env=None):
            if launched:
                job = in_thread(tw.spawn, join, 1, args, env=env, timeout=DEADLINE)
                stack.callback(job.exception, DEADLINE)
                return lambda: finish([job])[0][0]
            return stack.enter_context(contextlib.closing(Child(join, *args, env=env))).result

        yield begin


@pytest.mark.slow
@pytest.mark.parametrize("launched", [(True, True, False), (False, True, True)], ids=str)
def test_separate_jobs_form_a_group(begin, port, launched):
    ranks = [begin(how, rank, 3, port) for rank, how in enumerate(launched)]
    assert [sorted(result()) for result in ranks] == [["self", "shm", "shm"]] * 3


@pytest.mark.slow
def test_rank_0_without_the_users_secret_learns_why_it_waits_in_vain(begin, port):
    first, second = begin(True, 0, 2, port), begin(True, 1, 2, port, USERS)
    assert "you set one for this process, but none for rank 0" in second()
    assert "rank 1 requires its TENSORWIRE_SECRET, which rank 0 lacks" in first()


@pytest.mark.slow
def test_the_users_secret_turns_another_job_away_and_admits_its_holder(begin, port, capfd):
    first = begin(True, 0, 2, port, env=USERS)
    assert "rank 0 requires its own, and you set none" in begin(True, 1, 2, port)()
    wait_until(lambda: "TENSORWIRE_SECRET was turned away" in capfd.readouterr().err)
    assert begin(True, 1, 2, port, USERS)() == ["shm", "self"] and first() == ["self", "shm"]


def job_of(size, port):
    return job_environment(size, {"MASTER_PORT": str(port)})


@pytest.mark.slow
def test_a_jobs_own_group_stays_closed(begin, port):
    job = job_of(2, port)
    first = begin(False, 0, 2, port, env=job)
    strangers = [begin(launched, 1, 2, port) for launched in (False, True)]
    assert all("refused us" in result() for result in strangers)
    assert begin(False, 1, 2, port, env=job)() == ["shm", "self"] and first() == ["self", "shm"]


@pytest.mark.slow
@pytest.mark.parametrize("with_stranger", [False, True])
def test_a_launchers_secret_that_was_handed_on_works_and_is_enforced(begin, port, with_stranger):
    job = job_of(1, free_port())
    handed = {"TENSORWIRE_SECRET": job["TENSORWIRE_SECRET"]}
    environments = [job, handed, {} if with_stranger else job]
    ranks = [begin(False, rank, 3, port, env=env) for rank, env in enumerate(environments)]
    for result in ranks:
        assert ("refused us" if with_stranger else "self") in result()


@pytest.mark.slow
def test_the_loss_of_another_jobs_rank_is_reported_as_any_other(port):
    def side(rank):
        import torch.distributed as dist

        comm = tw.init(rank, 2, dist.TCPStore("127.0.0.1", port), timeout=DEADLINE)
        return comm.recv(1) if rank == 0 else None

    jobs = [in_thread(tw.spawn, side, 1, [rank], timeout=DEADLINE) for rank in (0, 1)]
    assert jobs[1].result(DEADLINE) == [None]
    assert isinstance(jobs[0].exception(DEADLINE), tw.PeerLostError)


@pytest.fixture
def enter(monkeypatch):
    def enter(job):
        for setting in settings.SECRET, settings.LAUNCH:
            monkeypatch.setenv(setting.variable, job.get(setting.variable, ""))

    return enter


def test_where_a_launchers_secret_is_required(enter, port, tmp_path):
    def is_required(store, size):
        return secret_for(store, size).is_required

    enter(job_of(2, port))
    own, other = TorchStore(dist.TCPStore("127.0.0.1", port)), TorchStore(serve(0))
    assert is_required(own, 2) and is_required(PrefixStore("a", own), 2)
    assert is_required(FileStore(tmp_path), 3)
    assert not is_required(own, 3) and not is_required(PrefixStore("a", other), 2)
    own.host = "localhost"
    assert is_required(own, 2)
    own.host = "192.0.2.1"  # The same port on another host. Nothing is sent there.
    assert not is_required(own, 2)


def test_a_nested_launcher_knows_whose_secret_it_inherits(enter, port):
    store = TorchStore(dist.TCPStore("127.0.0.1", port))
    enter(outer := job_of(1, free_port()))
    enter(inner := job_of(2, port))
    assert inner["TENSORWIRE_SECRET"] == outer["TENSORWIRE_SECRET"]
    assert secret_for(store, 2).is_required and not secret_for(store, 3).is_required
    enter(inner | USERS)
    enter(job_of(2, port))
    assert secret_for(store, 3).is_required
