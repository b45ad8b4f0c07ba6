"""Runs the plans of all the ranks in one process, as strictly as their steps may be read.

No data is buffered: a send is finished only once its receive has started, and a rank knows that
only after a wait. What is lent is read at the last moment. A seed decides which rank goes next.

`paced` counts on a few empty sends' finishing before their receives start, so those may.
"""

import random
from collections import Counter, defaultdict, deque
from dataclasses import dataclass
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import numpy as np

from tensorwire._comm.collectives import calls, steps
from tensorwire._comm.collectives.placement import Placement
from tensorwire._core import NEW, READ, SCRATCH, WHOLE_PAYLOAD, Action, Plan

LARGEST_PAYLOAD_IN_HEAD = 32 << 10
_SENDS = {Action.SEND, Action.LEND, Action.SEND_VALUE, Action.SEND_HEAD}
_RECEIVES = {Action.RECV, Action.BORROW, Action.RECV_VALUE, Action.RECV_HEAD}
_WAITS = {Action.WAIT, Action.WAIT_NEAR}
_PARTNERS = {Action.SEND_VALUE: Action.RECV_VALUE, Action.SEND_HEAD: Action.RECV_HEAD}
_WHOLE = {*_PARTNERS, *_PARTNERS.values()}
_UFUNCS = {"sum": np.add, "mean": np.add, "max": np.maximum}
_GARBAGE = 0xFB
_MOST_SIGNALS_AHEAD = 8


class Fault(AssertionError):
    """A plan broke a rule."""


class Recorded(NamedTuple):
    """The arguments of a `Plan`."""

    call: str
    roles: str
    phases: list
    scratch_bytes: int = 0
    dtype: str = ""
    op: str = ""
    in_place: object = None
    near: frozenset = frozenset()
    phase_dtypes: tuple = ()
    contents: str = ""

    @property
    def steps(self):
        return [step for _, steps in self.phases for step in steps]


def recording():
    """Plans made meanwhile are `Recorded`. Give them a `Placement` that no communicator has."""

    def record(*arguments):
        Plan(*arguments)  # It has checks of its own.
        return Recorded(*arguments)

    return mock.patch.object(steps, "Plan", record)


def simulate(hosts, method, arguments, seed=0):
    """Call a collective with each rank's `arguments`. A value is an array, or a list of one."""
    numbers = {host: number for number, host in enumerate(dict.fromkeys(hosts))}
    hosts = tuple(numbers[host] for host in hosts)
    planned = []
    with recording():
        for rank, own in enumerate(arguments):
            comm = SimpleNamespace(rank=rank, size=len(hosts), _placement=Placement(rank, hosts))
            planned.append(getattr(calls, method)(comm, *own))
    return Job(hosts, planned, seed)


class Job:
    """Runs at once. `planned` has each rank's plan, buffers and what makes its result."""

    def __init__(self, hosts, planned, seed=0):
        self.hosts = hosts
        self.sent, self.received = Counter(), Counter()  # Bytes between hosts, by host.
        self._unmatched = defaultdict(deque)  # By sender and receiver.
        self._ranks = [_Rank(self, rank, *one[:2]) for rank, one in enumerate(planned)]
        self._ready = [*self._ranks]
        _require(len({plan.call for plan, *_ in planned}) == 1, "the ranks name different calls")
        self._run(random.Random(seed))
        pairs = zip(self._ranks, planned, strict=True)
        self.results = [finish(rank.new_values()) for rank, (*_, finish) in pairs]
        self.rounds = max(rank.clock for rank in self._ranks)
        """The longest chain of messages of which each had to wait for the one before."""

    def _run(self, dice):
        # Unfair shares let some ranks run far ahead of others.
        bursts = [dice.choice((1, 3, 1000)) for _ in self._ranks]
        while self._ready:
            rank = dice.choice(self._ready)
            for _ in range(bursts[rank.number]):
                rank.state = next(rank.progress, "finished")
                if rank.state != "ready":
                    self._ready.remove(rank)
                    break
        stuck = [rank.number for rank in self._ranks if rank.state != "finished"]
        _require(not stuck, f"deadlock of ranks {stuck}")
        _require(not any(self._unmatched.values()), "a message is left over")

    def wake(self, rank):
        if rank.state == "blocked":
            rank.state = "ready"
            self._ready.append(rank)

    def start(self, transfer):
        pair = transfer.rank.number, transfer.peer
        queue = self._unmatched[pair if transfer.sends else pair[::-1]]
        if not queue or queue[0].sends == transfer.sends:
            queue.append(transfer)
            transfer.queue = queue
            return
        other = queue.popleft()
        send, receive = (transfer, other) if transfer.sends else (other, transfer)
        send.partner, receive.partner = receive, send
        nbytes = receive.rank.accept(receive, send)
        source, target = self.hosts[send.rank.number], self.hosts[receive.rank.number]
        if source != target:
            self.sent[source] += nbytes
            self.received[target] += nbytes
        self.wake(other.rank)


class _Range(NamedTuple):
    buffer: int
    start: int
    end: int

    def meets(self, other):
        return self.buffer == other.buffer and max(self.start, other.start) < min(
            self.end, other.end
        )


@dataclass(eq=False)
class _Transfer:
    rank: "_Rank"
    action: Action
    peer: int
    range: _Range
    clock: int
    sends: bool
    partner: "_Transfer | None" = None
    queue: deque | None = None  # where it waits for one

    @property
    def may_finish(self):
        if self.partner is not None:
            return True
        is_signal = self.action == Action.SEND and self.range == _Range(SCRATCH, 0, 0)
        return is_signal and self.queue.index(self) < _MOST_SIGNALS_AHEAD


def _require(condition, fault):
    if not condition:
        raise Fault(fault)


class _Rank:
    def __init__(self, job, number, plan, buffers):
        self.job, self.number, self.plan = job, number, plan
        given = (one[0] if isinstance(one, list) else one for one in buffers)
        self.arrays = {i: None if role == NEW else next(given) for i, role in enumerate(plan.roles)}
        self.arrays[SCRATCH] = np.full(plan.scratch_bytes, _GARBAGE, np.uint8)
        self.unfinished, self.loans, self.borrowed = [], [], []
        self.hollow = []  # Scratch memory that stood for a post, and so holds nothing.
        self.has_head = False
        self.clock, self.state, self.progress = 0, "ready", self._steps()

    def new_values(self):
        return [self.arrays[index] for index, role in enumerate(self.plan.roles) if role == NEW]

    def bytes_of(self, range_):
        return self.arrays[range_.buffer].reshape(-1).view(np.uint8)[range_.start : range_.end]

    def _require(self, condition, fault):
        if not condition:
            raise Fault(f"rank {self.number} in {self.plan.call}: {fault}")

    def _steps(self):
        dtypes = iter(self.plan.phase_dtypes)
        for repeats, body in self.plan.phases:
            self.dtype = next(dtypes, self.plan.dtype)
            if repeats == WHOLE_PAYLOAD:
                stride = max(span.stride for step in body for span in step[2:])
                repeats = -(-self.arrays[0].nbytes // stride)
            for repeat in range(repeats):
                for action, peer, *spans in body:
                    if action in _WAITS:
                        yield from self._wait(near_only=action == Action.WAIT_NEAR)
                    elif action in _SENDS or action in _RECEIVES:
                        self._start(action, peer, spans[0], repeat)
                    else:
                        self._compute(action, peer, [self._range(span, repeat) for span in spans])
                    yield "ready"
            if self.has_head and self.arrays[0].nbytes <= LARGEST_PAYLOAD_IN_HEAD:
                break
        yield from self._wait(near_only=False)
        self._require(not self.borrowed, "what was borrowed is never read")
        while self.loans:
            yield "blocked"

    def _range(self, span, repeat):
        start = span.offset + repeat * span.stride
        end, limit = start + span.nbytes, self.arrays[span.buffer].nbytes
        if self.has_head:
            return _Range(span.buffer, min(start, limit), min(end, limit))
        self._require(end <= limit, "a span lies outside its buffer")
        return _Range(span.buffer, start, end)

    def _touch(self, range_, writes):
        if range_.start == range_.end:
            return
        for other in self.unfinished:
            if (writes or not other.sends) and range_.meets(other.range):
                self._require(False, "it touches memory of an unfinished transfer")
        is_borrowed = any(range_.meets(other.range) for other in self.borrowed)
        self._require(not is_borrowed, "it misuses what is borrowed")
        if writes:
            is_input = range_.buffer != SCRATCH and self.plan.roles[range_.buffer] == READ
            self._require(not is_input, "it writes an input")
            self.hollow = [other for other in self.hollow if not range_.meets(other)]
        else:
            self._require(not any(map(range_.meets, self.hollow)), "it reads a post twice")

    def _change(self, range_):
        is_lent = any(range_.meets(loan.range) for loan in self.loans)
        self._require(not is_lent, "it changes what is lent")

    def _start(self, action, peer, span, repeat):
        sends = action in _SENDS
        if action not in _WHOLE:
            range_ = self._range(span, repeat)
        elif sends:
            self._require(self.arrays[span.buffer] is not None, "it sends a value it has not got")
            nbytes = self.arrays[span.buffer].nbytes
            follows = action == Action.SEND_HEAD and nbytes > LARGEST_PAYLOAD_IN_HEAD
            range_ = _Range(span.buffer, 0, 0 if follows else nbytes)
        else:
            range_ = _Range(span.buffer, 0, WHOLE_PAYLOAD)
        self.has_head |= action in (Action.SEND_HEAD, Action.RECV_HEAD)
        self._touch(range_, writes=not sends)
        transfer = _Transfer(self, action, peer, range_, self.clock, sends)
        self.unfinished.append(transfer)
        if action == Action.LEND and range_.start < range_.end:
            self.loans.append(transfer)
        self.job.start(transfer)

    def accept(self, receive, send):
        """From now on the data may be written. Returns how much travels."""
        data = send.rank.bytes_of(send.range)
        if send.action in _WHOLE or receive.action in _WHOLE:
            self._require(_PARTNERS.get(send.action) == receive.action, "it gets another kind")
            buffer = receive.range.buffer
            if self.arrays[buffer] is None:
                self.arrays[buffer] = np.full_like(send.rank.arrays[send.range.buffer], 99)
            if send.action == Action.SEND_HEAD and not data.size:
                return 0
        target = self.bytes_of(receive.range)
        self._require(target.size == data.size, f"it gets {data.size} bytes for {target.size}")
        self._change(receive.range)
        target[:] = _GARBAGE if send.action == Action.LEND else data
        return data.size

    def _read_loan(self, receive):
        send = receive.partner
        if send in send.rank.loans:
            self.bytes_of(receive.range)[:] = send.rank.bytes_of(send.range)
            send.rank.loans.remove(send)
            self.job.wake(send.rank)

    def _wait(self, near_only):
        self._require(not self.borrowed, "what was borrowed is not read before the next wait")
        awaited = [one for one in self.unfinished if not near_only or one.peer in self.plan.near]
        for transfer in awaited:
            while not transfer.may_finish:
                yield "blocked"
        yield "ready"
        self.unfinished = [one for one in self.unfinished if near_only and one not in awaited]
        for receive in (one for one in awaited if not one.sends):
            self.clock = max(self.clock, receive.partner.clock + 1)
            if receive.action == Action.BORROW and receive.range.start < receive.range.end:
                self.borrowed.append(receive)
            else:
                self._read_loan(receive)

    def _operand(self, range_):
        for receive in self.borrowed:
            if receive.range == range_:
                self._read_loan(receive)
                self.borrowed.remove(receive)
                self.hollow.append(range_)
                break
        else:
            self._touch(range_, writes=False)
        return self.bytes_of(range_)

    def _compute(self, action, divisor, ranges):
        out, *sources = ranges
        is_shifted = any(out.meets(source) and out != source for source in sources)
        self._require(not is_shifted, "an operand overlaps the result")
        operands = [*map(self._operand, sources or [out])]
        self._touch(out, writes=True)
        if action == Action.COPY and sources == [out]:
            return
        self._change(out)
        if action == Action.COPY:
            self.bytes_of(out)[:] = operands[0]
            return
        result, *terms = (one.view(self.dtype) for one in (self.bytes_of(out), *operands))
        if action == Action.DIVIDE:
            result /= divisor
        else:
            _UFUNCS[self.plan.op](*terms, out=result)
