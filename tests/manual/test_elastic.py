"""The snippets of docs/guides/elastic.md."""

import pytest
from support.hosts import SECRET
from support.terminal import IMPORTS, output_of

# Rank 0 dies at step 2. Steps count only at full size, so the job cannot end before it is back.
YOURS = """\
weights, steps = np.zeros(2), 5

def gradients_at(state):
    if state["step"] == 2 and os.environ["RANK"] == os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        os.kill(os.getpid(), signal.SIGKILL)
    return np.ones(2)

def updated(state, gradients):
    if comm.size < 4:
        return state
    return {"step": state["step"] + 1, "weights": state["weights"] - gradients}
"""


def test_elastic_loop(snippets, terminal):
    loop, command = snippets
    report = "print(os.environ['RANK'], 'is', comm.rank, state['weights'])"
    terminal.save(IMPORTS + YOURS + loop + report, "train.py")
    *reports, notice = sorted(terminal.run(command).splitlines())
    assert reports == [f"{first} is {(first - 1) % 4} [-5. -5.]" for first in range(4)]
    assert "rank 0 was killed by SIGKILL; restarting it (1 of 10)" in notice


@pytest.mark.slow
def test_elastic_newcomer(snippets, terminal, network):
    report = "print(comm.rank, comm.all_gather(os.uname().nodename))"
    job = """\
comm = tw.init(store="tcp://host0:29400", elastic=True)
while comm.size < 3:
    comm = comm.regroup()
"""
    terminal.save(IMPORTS + job + report, "job.py")
    terminal.save(IMPORTS + snippets[0] + report, "newcomer.py")
    first, second = network(2).hosts
    secret = {"TENSORWIRE_SECRET": SECRET}
    members = terminal.start("tensorwire run -n 2 job.py", first, secret)
    assert terminal.run("python newcomer.py", second, secret) == "2 ['host0', 'host0', 'host1']\n"
    output_of(members)
