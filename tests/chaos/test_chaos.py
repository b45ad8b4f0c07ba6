from chaos.conductor import FAULTS, run_chaos
from chaos.cycles import check_cycles


def test_survivors_lose_nothing_while_ranks_are_killed_stopped_and_cut_off(tmp_path):
    faults, totals = run_chaos(tmp_path, seed=1, faults=50, messages=500_000)
    assert faults.keys() == FAULTS.keys()
    assert totals["timeouts"] and totals["cancels"] and totals["losses"]


def test_joining_and_closing_leaves_nothing_behind(tmp_path):
    check_cycles(tmp_path, 100)
