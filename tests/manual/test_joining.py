"""The snippets of docs/guides/joining.md, and its counts of descriptors."""

import ast
import contextlib
import os
import re

import pytest
from support.children import DEADLINE, wait_until
from support.manual import ROOT
from support.ranks import ranks
from support.terminal import IMPORTS, output_of

import tensorwire as tw


def test_joining_by_the_launcher(snippets, terminal):
    program, command, shown = snippets
    terminal.save(program)
    assert sorted(terminal.run(command).splitlines()) == shown.splitlines()


def test_joining_by_spawn(snippets, terminal):
    [code] = snippets
    *before, last = code.splitlines()
    call, shown = last.split("#")
    terminal.save("\n".join([*before, f"print({call})"]), "app.py")
    assert ast.literal_eval(terminal.run("python app.py")) == ast.literal_eval(shown.strip())


def test_joining_without_a_launcher(snippets, terminal):
    program, command = snippets
    terminal.save(program)
    assert terminal.run(command).replace("\n", "") == "joined" * 2


@pytest.mark.slow
def test_joining_under_another_launcher(snippets, terminal, network):
    pytest.importorskip("torch")
    program = """\
import os, torch, torch.distributed as dist
dist.init_process_group("gloo")
dist.all_reduce(total := torch.ones(1))
is_ours = type(dist.group.WORLD).__module__.startswith("tensorwire")
os.write(1, f"total {total.item()}, ours {is_ours}\\n".encode())
dist.destroy_process_group()
"""
    terminal.save(program, "train.py")
    [host] = network(1).hosts  # torchrun takes a fixed port.
    assert terminal.run(*snippets, host).count("total 2.0, ours True\n") == 2


@pytest.mark.slow
def test_joining_two_jobs(snippets, terminal, network):
    pytest.importorskip("torch")
    [code] = snippets
    role = "is_trainer = os.uname().nodename == 'host0'\n"
    terminal.save(f"{IMPORTS}{role}{code}print(link.all_gather(is_trainer))", "app.py")
    jobs = [terminal.start("tensorwire run app.py", host) for host in network(2).hosts]
    for job in jobs:
        assert "[True, False]\n" in output_of(job)


def descriptors():
    """Our open descriptors but for files, which a store's thread may be reading."""
    count = 0
    for number in os.listdir("/proc/self/fd"):
        with contextlib.suppress(FileNotFoundError):
            count += os.readlink(f"/proc/self/fd/{number}").startswith(("socket", "anon", "/memfd"))
    return count


def stated_descriptors(row):
    page = (ROOT / "docs/guides/joining.md").read_text()
    return int(re.search(rf"^\| {row}.*? \| (\d) \|", page, re.M)[1])


@ranks(3, paths=["shm", "tcp"], joins=False)
def test_a_peer_takes_the_stated_descriptors(side):
    used = {}
    for size in 2, 3:
        if side.rank < size:
            before = descriptors()
            store = f"file://{side.folder}/store"
            with tw.init(side.rank, size, store, name=f"of {size}", timeout=DEADLINE) as comm:
                comm.barrier()
                used[size] = descriptors() - before
                comm.barrier()
    if side.rank < 2:
        row = "Peer or client over TCP" if side.over_tcp else "Peer in a job"
        assert used[3] - used[2] == stated_descriptors(row)


@ranks(2, paths=["shm", "tcp"], joins=False, env={"TENSORWIRE_SECRET": "key"})
def test_a_client_takes_the_stated_descriptors(side):
    count = 16
    if side.rank == 1:
        address = side.hear(0)
        clients = [tw.connect(address, timeout=DEADLINE) for _ in range(count)]
        side.meet()
        side.meet()
        for client in clients:
            client.close()
        return
    each = stated_descriptors("Peer or client over TCP" if side.over_tcp else "Client of a")
    with tw.listen("127.0.0.1:0", timeout=DEADLINE) as server:
        before = descriptors()
        side.tell(1, server.address)
        side.meet()
        # The server closes a few of them just after a client's `connect` has returned, and its
        # thread may have opened its own after the first count.
        wait_until(lambda: round((descriptors() - before) / count) == each)
        side.meet()
