"""Waits for our futures: what `tensorwire status` shows of them, and what signals do to them.

The last process of each test is in no group. It looks at the others, and signals them.
"""

import ctypes
import functools
import itertools
import operator
import os
import re
import signal
import socket
import sys
import threading
from datetime import timedelta

import pytest
from support.children import DEADLINE, wait_until
from support.forks import CHILD_REFUSED, forked_during
from support.ranks import NO_BUDGET, ranks
from support.status import report_of, status, status_json, until_blocked

torch = pytest.importorskip("torch")
dist = torch.distributed
DDP = torch.nn.parallel.DistributedDataParallel
WIDTH = 16


def watched(size, **options):
    return ranks(size + 1, paths=["shm"], forker="dist_forker", joins=False, **options)


def join(side):
    """Returns whether this process is the one that watches."""
    if side.rank < side.size - 1:
        store, timeout = f"file://{side.folder}/store", timedelta(seconds=DEADLINE)
        dist.init_process_group("tensorwire", store, timeout, side.size - 1, side.rank)
    side.meet()
    return side.rank == side.size - 1


def reduced():
    return dist.all_reduce(torch.ones(3), async_op=True).get_future()


def layers(count=3):
    return torch.nn.Sequential(*[torch.nn.Linear(WIDTH, WIDTH) for _ in range(count)])


def loss_of(model):
    loss = model(torch.ones(2, WIDTH, requires_grad=True)).sum()
    loss.model = model  # Its hooks would go with it.
    return loss


def trained(module, hook=None, steps=2, **options):
    """Once it has made its buckets anew, one for each parameter."""
    model = DDP(module, bucket_cap_mb=1e-6, **options)
    if hook:
        model.register_comm_hook(None, hook)
    for _ in range(steps):
        loss_of(model).backward()
    return model


def chained(state, bucket):
    future = dist.all_reduce(bucket.buffer(), async_op=True).get_future()
    return future.then(lambda done: done.value()[0]).then(lambda done: done.value() / 2)


def by_hand(state, bucket):
    mine = torch.futures.Future()
    chained(state, bucket).add_done_callback(lambda done: mine.set_result(bucket.buffer()))
    return mine


class Checkpointed(torch.nn.Module):
    """Every bucket starts in an inner pass, and the last is waited for in one."""

    def __init__(self):
        super().__init__()
        self.layers = layers()

    def forward(self, x):
        for layer in self.layers:
            x = torch.utils.checkpoint.checkpoint(layer, x, use_reentrant=True)
        return x


def in_backward(model):
    loss = loss_of(model)
    return lambda: loss.backward()


def with_builtin_hook():
    model = DDP(layers())
    model._register_builtin_comm_hook(dist.BuiltinCommHookType.FP16_COMPRESS)
    return in_backward(model)


def joined_early():
    model = trained(layers())
    return lambda: model._match_all_reduce_for_bwd_pass()


def in_callback():
    """As PowerSGD does, it waits for a second collective in the first one's callback."""
    first, rank = dist.new_group(), dist.get_rank()

    def hook(state, bucket):
        def go_on(done):
            return dist.all_reduce(bucket.buffer(), async_op=True).get_future().wait()[0]

        future = dist.all_reduce(torch.ones(1), group=first, async_op=True).get_future()
        future = future.then(go_on)
        dist.send(torch.ones(1), 1)
        return future

    model = DDP(layers())
    model.register_comm_hook(None, hook)
    loss = loss_of(model)
    if rank == 1:
        dist.recv(torch.ones(1), 0)
        dist.all_reduce(torch.ones(1), group=first)
    return lambda: loss.backward()


# Both ranks call one of these. What it returns blocks rank 0, on the line of its lambda.
IN_REDUCER = {
    "DDP": lambda: in_backward(trained(layers())),
    "a hook": lambda: in_backward(trained(layers(), chained)),
    "a hook in C++": with_builtin_hook,
    "a hook that waits in a callback": in_callback,
    "a static graph": lambda: in_backward(DDP(layers(), static_graph=True)),
    "checkpoints": lambda: in_backward(trained(Checkpointed())),
    "a hook's own future": lambda: in_backward(trained(layers(), by_hand)),
}
IN_PYTHON = {
    "wait": lambda: lambda: reduced().wait(),
    "then": lambda: lambda: reduced().then(lambda done: done.value()).wait(),
    "wait_all": lambda: lambda: torch.futures.wait_all([reduced(), reduced()]),
    "collect_all": lambda: lambda: torch.futures.collect_all([reduced()]).then(id).wait(),
    "jit.wait": lambda: lambda: torch.jit._wait(reduced()),
    "torch.wait": lambda: lambda: torch.wait(reduced()),
    "a receive": lambda: lambda: dist.irecv(torch.ones(1), 1, tag=3).get_future().wait(),
    "a send": lambda: lambda: dist.isend(torch.ones(1 << 20), 1, tag=3).get_future().wait(),
    "DDP's join": joined_early,
}
WAITS = IN_REDUCER | IN_PYTHON


@pytest.mark.slow
@pytest.mark.parametrize("case", WAITS)
@watched(2, env=NO_BUDGET)
def test_a_deadlock_through_a_future_is_named_and_ctrl_c_ends_it(side, case):
    if join(side):
        place, _ = side.hear(0), side.hear(1)
        # While a callback is still on its way to its wait, the deadlock is only possible.
        found = functools.partial(status_json, "--job", side.pids[0])
        wait_until(lambda: any(one["certain"] for one in found()["deadlocks"]))
        text = status("--job", side.pids[0])
        assert re.search(rf"\n    waiting \S+ s at {re.escape(place)} (to|for all)", text), text
        assert re.search(r"\nDeadlock in job \w+: rank 0 -> rank 1 -> rank 0\n", text), text
        waited = report_of(side.pids[0])["stats"]["peers"][1]["seconds_waited"]
        assert report_of(side.pids[0])["stats"]["peers"][1]["seconds_waited"] > waited
        os.kill(side.pids[0], signal.SIGINT)
        side.hear(0)
        wait_until(lambda: not any(one["watched"] for one in report_of(side.pids[0])["operations"]))
        assert "\n    running at " in status("--job", side.pids[0])
        side.tell(0)
        return
    block = WAITS[case]()
    if side.rank == 0:
        side.tell(2, f"{block.__code__.co_filename}:{block.__code__.co_firstlineno}")
        with pytest.raises(KeyboardInterrupt):
            block()
        side.tell(2)
        side.hear(2)
        dist.send(torch.ones(1), 1, tag=9)
    else:
        side.tell(2)
        dist.recv(torch.ones(1), 0, tag=9)
        # A static graph has begun another collective before its buckets.
        if case not in ("a receive", "a send", "a static graph"):
            with pytest.raises(RuntimeError, match="rank 0 was interrupted in all_reduce"):
                dist.all_reduce(torch.ones(3))


@pytest.mark.parametrize("case", ["DDP", "wait"])
@watched(2)
def test_other_threads_waits_are_shown_and_ctrl_c_leaves_them_alone(side, case):
    if join(side):
        side.hear(0)
        until_blocked(side.pids[0], "trainer")
        assert re.search(r"waiting .*:\d+ in thread trainer", status("--job", side.pids[0]))
        os.kill(side.pids[0], signal.SIGINT)
        return
    block, results = WAITS[case](), []
    if side.rank == 0:
        thread = threading.Thread(target=lambda: results.append(block()), name="trainer")
        thread.start()
        with pytest.raises(KeyboardInterrupt):
            side.tell(2)
            wait_until(lambda: False)
        side.tell(1)
        thread.join(DEADLINE)
        assert len(results) == 1
    else:
        side.hear(0)
        block()


@watched(2)
def test_two_threads_that_wait_for_one_future_are_both_shown(side):
    if join(side):
        for thread in "MainThread", "second":
            until_blocked(side.pids[0], thread)
        assert status("--job", side.pids[0]).count("to finish all_reduce") == 2
        side.tell(1)
    elif side.rank == 0:
        future = reduced()
        thread = threading.Thread(target=future.wait, name="second")
        thread.start()
        future.wait()
        thread.join(DEADLINE)
    else:
        side.hear(2)
        reduced().wait()


def busy_in(where, pause):
    """Both ranks call it. What it returns calls `pause` with a future pending, and then waits."""
    if where == "the program":
        return lambda: [future := reduced(), pause(), future.wait()]
    module = Checkpointed() if where == "checkpoints" else layers()
    loss = loss_of(trained(module))
    first = next(module.parameters())
    if where == "a final callback":
        queue = torch.autograd.Variable._execution_engine.queue_callback
        first.register_hook(lambda _: queue(pause))
    else:
        first.register_hook(lambda _: pause())
    return loss.backward


@pytest.mark.parametrize("where", ["the program", "backward", "checkpoints", "a final callback"])
@watched(2)
def test_a_rank_that_is_busy_with_a_future_pending_is_running_and_ctrl_c_fails_nothing(side, where):
    def pause():
        if side.rank == 0:
            with pytest.raises(KeyboardInterrupt):
                side.tell(2)
                wait_until(lambda: False)
            side.tell(2)
            side.hear(2)
            dist.send(torch.ones(1), 1, tag=9)

    if join(side):
        side.hear(0), side.hear(1)
        until_blocked(side.pids[1])
        text = status("--job", side.pids[0])
        assert re.search(r"running at .*\n    requests:\n      finish all_reduce", text), text
        assert "eadlock" not in text
        os.kill(side.pids[0], signal.SIGINT)
        side.hear(0)
        assert report_of(side.pids[0])["stats"]["pending"] > 0
        side.tell(0)
        return
    run = busy_in(where, pause)
    if side.rank == 1:
        side.tell(2)
        dist.recv(torch.ones(1), 0, tag=9)
    run()


@watched(2)
def test_ctrl_c_in_backward_leaves_the_programs_own_future_alone(side):
    if join(side):
        side.hear(0)
        assert {one["kind"] for one in until_blocked(side.pids[0])} == {"collective"}
        os.kill(side.pids[0], signal.SIGINT)
        return
    loss, x, futures = loss_of(trained(layers())), torch.zeros(1), []
    if side.rank == 0:
        loss.register_hook(lambda _: futures.append(dist.irecv(x, 1).get_future()))
        with pytest.raises(KeyboardInterrupt):
            side.tell(2)
            loss.backward()
        side.tell(1)
        assert futures[0].wait()[0].item() == 1
    else:
        side.hear(0)
        dist.send(torch.ones(1), 0)


@watched(2)
def test_the_buckets_of_a_pass_that_failed_are_no_part_of_a_later_wait(side):
    if join(side):
        side.hear(0)
        waits = until_blocked(side.pids[0])
        assert sum(one["kind"] == "collective" for one in waits) == 1
        side.tell(1)
        return
    failing = trained(layers(), process_group=dist.new_group())
    loss, other = loss_of(failing), loss_of(DDP(layers()))
    if side.rank == 0:
        next(failing.parameters()).register_hook(lambda _: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            loss.backward()
        side.tell(2)
    else:
        side.hear(2)
    other.backward()


@pytest.mark.slow
@watched(1)
def test_the_wrappers_change_nothing_for_torchs_compilers_or_for_keywords(side):
    if join(side):
        return

    class Sine(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x * 2)
        backward = staticmethod(lambda _, x: x.sin())

    loss, graphs = Sine.apply(torch.ones(2, requires_grad=True)).sum(), []
    torch.compile(lambda: loss.backward(), backend=lambda graph, _: graphs.append(graph) or graph)()
    assert len(graphs) == 1
    assert torch.jit._builtins._find_builtin(torch.wait) == "aten::wait"
    model = DDP(layers())
    dist._register_comm_hook(reducer=model.reducer, state=None, comm_hook=chained)
    loss_of(model).backward()


@pytest.mark.parametrize("handler", ["a flag", "ignored"])
@pytest.mark.parametrize("case", ["DDP", "wait"])
@watched(2)
def test_a_handler_that_does_not_raise_loses_nothing(side, case, handler):
    if join(side):
        side.hear(0)
        until_blocked(side.pids[0])
        os.kill(side.pids[0], signal.SIGINT)
        waited = report_of(side.pids[0])["stats"]["seconds_waited"]
        wait_until(lambda: report_of(side.pids[0])["stats"]["seconds_waited"] > waited + 0.1)
        side.tell(1)
        return
    block, seen = WAITS[case](), []
    if side.rank == 0:
        # After steps that ran with the default handler.
        flag = handler == "a flag"
        signal.signal(signal.SIGINT, (lambda *_: seen.append(1)) if flag else signal.SIG_IGN)
        side.tell(2)
        block()
        assert len(seen) == flag
    else:
        side.hear(2)
        block()
    assert reduced().wait()[0].tolist() == [2] * 3


@pytest.mark.parametrize("case", ["DDP", "a hook", "wait"])
@watched(2)
def test_another_handler_that_raises_ends_pythons_wait_and_outlasts_the_reducers(side, case):
    if join(side):
        side.hear(0)
        until_blocked(side.pids[0])
        os.kill(side.pids[0], signal.SIGTERM)
        side.tell(1)
        return
    block = WAITS[case]()
    if side.rank == 0:
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(3))
        with pytest.raises(RuntimeError if case == "DDP" else SystemExit, match=r"\b3\b"):
            side.tell(2)
            block()
        if case not in IN_REDUCER:
            dist.send(torch.ones(1), 1)
            side.hear(1)
    elif case in IN_REDUCER:
        side.hear(2)
        block()
    else:
        # It comes behind the news. Until then, what rank 0 had posted could still serve.
        dist.recv(torch.ones(1), 0)
        with pytest.raises(RuntimeError, match="rank 0 was interrupted"):
            block()
        side.tell(0)


@watched(2)
def test_a_child_that_a_handler_forks_does_not_wait_for_its_parents_future(side):
    if join(side):
        return
    if side.rank == 1:
        side.hear(0)
        reduced().wait()
    else:
        future = reduced()
        (total,), statuses = forked_during(lambda: future.wait(), lambda: side.tell(1))
        assert total.tolist() == [2, 2, 2] and statuses == [CHILD_REFUSED]


@watched(2)
def test_ctrl_c_in_backward_reaches_the_wakeup_descriptor_and_not_a_forked_child(side):
    if join(side):
        side.hear(0)
        until_blocked(side.pids[0])
        os.kill(side.hear(0), signal.SIGINT)
        assert side.hear(0) == 7
        assert until_blocked(side.pids[0])
        os.kill(side.pids[0], signal.SIGINT)
        return
    block = WAITS["DDP"]()
    if side.rank == 1:
        side.hear(0)
        return

    def fork_during_the_wait():
        until_blocked(os.getpid())
        if (pid := os.fork()) == 0:
            try:
                signal.set_wakeup_fd(-1)
                side.tell(2, os.getpid())
                # From 3.13, a child of another thread runs its handlers only if asked, as here.
                wait_until(lambda: signal.pthread_sigmask(signal.SIG_BLOCK, ()) is None)
            finally:
                os._exit(7 if sys.exc_info()[0] is KeyboardInterrupt else 1)
        side.tell(2, os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))

    reader, writer = socket.socketpair()
    writer.setblocking(False)
    signal.set_wakeup_fd(writer.fileno())
    thread = threading.Thread(target=fork_during_the_wait)
    thread.start()
    with pytest.raises(KeyboardInterrupt):
        side.tell(2)
        block()
    assert signal.set_wakeup_fd(-1) == writer.fileno() and reader.recv(9) == bytes([signal.SIGINT])
    thread.join(DEADLINE)
    side.tell(1)


@watched(1)
def test_ctrl_c_is_not_lost_when_the_reducer_reads_a_finished_bucket(side):
    if join(side):
        return
    model = trained(layers())
    loss = loss_of(model)
    # Native, so that the handler is still due when the reducer's own callback begins.
    send = functools.partial(ctypes.CDLL(None)["raise"], signal.SIGINT.value)
    queue = torch.autograd.Variable._execution_engine.queue_callback
    next(model.parameters()).register_hook(lambda _: queue(send))
    with pytest.raises(KeyboardInterrupt):
        loss.backward()


@watched(2)
def test_ctrl_c_is_not_lost_in_the_callback_of_a_finished_future(side):
    if join(side):
        side.hear(0)
        until_blocked(side.pids[0])
        os.kill(side.pids[0], signal.SIGINT)
        return
    first = reduced()
    first.wait()
    if side.rank == 0:
        with pytest.raises(KeyboardInterrupt):
            side.tell(2)
            first.then(lambda _: reduced().wait())
        side.tell(1)
    else:
        side.hear(0)


@watched(1)
def test_ctrl_c_is_not_lost_as_such_a_callback_begins(side):
    if join(side):
        return
    future, waits = reduced(), sys.modules["tensorwire.torch._future_waits"]
    future.wait()
    then, send = waits._then, (ctypes.CDLL(None)["raise"], signal.SIGINT.value)
    # No Python runs between the signal and the callback.
    waits._then = lambda *given: [*itertools.starmap(operator.call, [send, (then, *given)])][1]
    with pytest.raises(KeyboardInterrupt):
        future.then(id)


@watched(3)
def test_a_cycle_that_a_callback_could_end_is_only_possible(side):
    if join(side):
        for stage in "pending", "running":
            side.hear(0)
            until_blocked(side.pids[0]), until_blocked(side.pids[1])
            (cycle,) = status_json("--job", side.pids[0])["deadlocks"]
            assert not cycle["certain"]
            side.tell(2 if stage == "pending" else 0)
    elif side.rank == 0:

        def pass_on(_):
            side.tell(3)
            side.hear(3)
            dist.send(torch.ones(1), 1)

        dist.irecv(torch.ones(1), 2).get_future().then(pass_on)
        side.tell(3)
        dist.irecv(torch.ones(1), 1).get_future().wait()
    elif side.rank == 1:
        dist.recv(torch.ones(1), 0)
        dist.send(torch.ones(1), 0)
    else:
        side.hear(3)
        dist.send(torch.ones(1), 0)
    side.meet()


@watched(2)
def test_a_wait_ends_before_the_futures_callbacks_do(side):
    if join(side):
        until_blocked(side.pids[0])
        side.tell(1)
    elif side.rank == 0:
        future, has_waited = reduced(), threading.Event()
        child = future.then(lambda _: has_waited.wait(DEADLINE))
        future.wait()
        has_waited.set()
        assert child.wait()
    else:
        side.hear(2)
        reduced().wait()


@pytest.mark.slow
@pytest.mark.parametrize("slow", [0, 2])
@watched(3)
def test_the_slow_rank_of_ddp_is_named(side, slow):
    if join(side):
        side.hear(slow)
        pid = side.pids[slow]

        def is_far_behind():
            reports = [one["report"] for one in status_json("--job", pid)["ranks"]]
            waits = [one["stats"]["seconds_waited"] for one in reports]
            age = max(one["age_seconds"] for one in reports)
            return sorted(waits)[1] > waits[slow] + 0.3 * age + 0.3

        wait_until(is_far_behind)
        (named,) = status_json("--job", pid)["slow"]
        assert (named["rank"], len(named["holds_up"]), named["certain"]) == (slow, 2, True)
        side.tell(slow)
        return
    model = trained(layers())
    loss = loss_of(model)
    if side.rank == slow:
        # With its other buckets in flight, which must not count as waiting.
        next(model.parameters()).register_hook(lambda _: (side.tell(3), side.hear(3), None)[2])
    loss.backward()


PROGRAM = """
    import torch, torch.distributed as dist
    def run_backward(*arguments, **keywords):  # With no call after it, where a handler would run.
        return torch.autograd.Variable._execution_engine.run_backward(*arguments, **keywords)
    torch.autograd._engine_run_backward = run_backward
    import tensorwire.torch
    dist.init_process_group("tensorwire")
    comm.close()
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
    loss = model(torch.ones(2)).sum()
    print(rank, os.getpid(), flush=True)
    try:
        dist.recv(torch.ones(1), 0) if rank else loss.backward()
    except KeyboardInterrupt:
        print("interrupted", flush=True)
        raise
"""


@pytest.mark.slow
def test_a_program_gets_ctrl_c_in_backward_whatever_torch_runs_next_and_exits(tensorwire):
    job = tensorwire.start("run", "-n", 2, tensorwire.script(PROGRAM))
    pids = dict(map(int, job.stdout.readline().split()[-2:]) for _ in range(2))
    wait_until(lambda: status_json("--job", job.pid)["deadlocks"])
    os.kill(pids[0], signal.SIGINT)
    out, err = job.communicate(timeout=DEADLINE)
    assert "interrupted" in out and "KeyboardInterrupt" in err and "terminate" not in err
