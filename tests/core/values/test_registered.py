"""Objects of registered classes travel, and arrive as themselves."""

import asyncio
import collections
import dataclasses
import enum
import pickle
import signal
import subprocess
import sys
import types
from functools import cached_property
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import pytest
from support.boxes import Box, dataclass_of
from support.ranks import LARGE, counter, is_pattern, pattern, ranks

import tensorwire as tw

shm = {"paths": ["shm"]}


def swapped(comm, value):
    return comm.sendrecv(value, 1 - comm.rank, 1 - comm.rank)


@ranks(2)
def test_the_three_standard_kinds_nest(comm):
    Step = tw.register(collections.namedtuple("Step", "reward kind"))
    Kind = tw.register(enum.Enum("Kind", {"MOVE": object(), "STAY": (1, 2)}))
    Batch = dataclass_of("pixels", "steps", "inner")
    sent = Batch(pattern(LARGE), [Step(0.5, Kind.MOVE)], Batch(None, {Kind.STAY: {Kind.MOVE}}, 1))
    got = swapped(comm, {"batch": sent})["batch"]
    assert type(got) is Batch and is_pattern(got.pixels, LARGE) and got.inner == sent.inner
    assert type(got.steps[0]) is Step and got.steps[0].kind is Kind.MOVE


@ranks(2, **shm)
def test_dataclasses_of_every_style(comm):
    T, cached = TypeVar("T"), cached_property  # A class body's globals are not pickled.

    @tw.register
    @dataclasses.dataclass
    class Converted(Generic[T]):
        scaled: float
        factor: dataclasses.InitVar[float]
        later: list = dataclasses.field(init=False, default_factory=list)
        constant: int = dataclasses.field(init=False, default=3)

        def __post_init__(self, factor):
            self.scaled *= factor
            self.derived = factor + 1

        @cached
        def numbers(self):
            return range(3)

    sent = Converted[int](2.0, 10)
    sent.later.append(1)
    assert sent.numbers
    got = swapped(comm, sent)
    assert (got.scaled, got.later, got.constant, got.derived) == (20, [1], 3, 11)
    assert "numbers" not in vars(got)
    sent.lock = range(1)
    with pytest.raises(TypeError, match=r"value\['__dict__'\]\['lock'\]: its type is range"):
        comm.send(sent, 0)
    for number, options in enumerate([{"frozen": True}, {"slots": True}, {"kw_only": True}]):
        for fields in ([], ["a"], ["a", "b"]):
            kind = dataclass_of(*fields, name=f"K{number}{len(fields)}", **options)
            sent = kind(**dict.fromkeys(fields, "x"))
            assert swapped(comm, sent) == sent


@ranks(2, **shm)
def test_what_an_object_holds_besides_its_fields(comm):
    for base in dict, collections.OrderedDict:
        sent = dataclass_of("x", "y", name=base.__name__, bases=(base,))(np.ones(4, "u1"), 1)
        sent.update(z=3, x=sent.x, y=2)
        comm.send(sent, 1 - comm.rank)
        got, status = comm.recv_from()
        assert [*got] == ["z", "x", "y"] and (got["z"], got["y"], got.y) == (3, 2, 1)
        assert got["x"] is got.x and status.nbytes == 4
    sent = dataclass_of("x", name="Listed", bases=(list,))(1)
    sent += [2, 3]
    assert [*swapped(comm, sent)] == [2, 3]
    assert str(swapped(comm, dataclass_of("x", name="Fault", bases=(KeyError,))(5))) == "5"
    slotted = type("Slotted", (), {"__slots__": ("note__", "unset")})
    for kind in (
        dataclass_of("x", name="Slots", bases=(slotted,), slots=True),
        dataclass_of("x", name="Mixed", bases=(slotted,)),
        tw.register(type("Row", (collections.namedtuple("Row", "x"),), {})),
    ):
        sent = kind(1)
        sent.note__ = 2
        got = swapped(comm, sent)
        assert (got.x, got.note__) == (1, 2) and not hasattr(got, "unset")
    for base in set, collections.deque, int:
        with pytest.raises(TypeError, match=f"also a {base.__name__}.*flatten"):
            dataclass_of("x", bases=(base,))


@ranks(2, **shm)
def test_a_dataclass_is_not_constructed_again(comm):
    methods = {"__new__": lambda cls, _: object.__new__(cls)}
    methods["__post_init__"] = lambda self: self.x.append(0)
    for kind in (
        dataclass_of("x", namespace=methods),
        dataclass_of(
            "x", name="Dict", bases=(dict,), namespace={**methods, "__new__": dict.__new__}
        ),
    ):
        assert swapped(comm, kind([])).x == [0]


@ranks(1, **shm)
def test_a_member_that_an_enum_made_up_is_not_sent(comm):
    @tw.register
    class Code(enum.IntEnum):
        OK = 0

        @classmethod
        def _missing_(cls, value):
            member = int.__new__(cls, value)
            member._name_, member._value_ = "UNKNOWN", value
            return member

    with pytest.raises(TypeError, match="no member of its enum"):
        comm.send(Code(5), 0)


@ranks(2, **shm)
def test_enums_of_every_style(comm):
    Level = tw.register(enum.IntEnum("Level", {"LOW": 1, "ALIAS": 1, "HIGH": 2}))
    Word = tw.register(enum.StrEnum("Word", "YES NO"))
    Mode = tw.register(enum.IntFlag("Mode", {"R": 1, "W": 2, "RW": 3, "X": 4}))
    sent = [Level.ALIAS, Word.NO, Mode(0), Mode.RW, Mode.R | Mode.X, Mode(9), ~Mode.R]
    got = swapped(comm, [*sent, dict.fromkeys(sent[:2])])
    assert [(type(one), one) for one in [*got[:-1], *got[-1]]] == [
        (type(one), one) for one in sent + sent[:2]
    ]


@ranks(2, **shm)
def test_a_named_tuple_is_not_constructed_again(comm):
    class Pair(NamedTuple):
        left: int
        right: int

    @tw.register(name="doubled")
    class Doubled(Pair):
        def __new__(cls, half):
            return super().__new__(cls, 2 * half, 0)

    got = swapped(comm, [Doubled(2), Pair(1, 2)])
    assert got == [(4, 0), (1, 2)] and [*map(type, got)] == [Doubled, tuple]


@ranks(3)
def test_a_rank_without_the_class_relays_it(comm):
    if comm.rank == 1:
        got = comm.recv(0)
        [(key, batch)] = got.items()
        assert (key, batch.name) == (tw.Unregistered("Key", {"number": 1}), "Batch")
        assert is_pattern(batch.value["x"], LARGE) and pickle.loads(pickle.dumps(key)) == key
        return comm.send(got, 2)
    Batch, Key = dataclass_of("x"), dataclass_of("number", name="Key", frozen=True)
    if comm.rank == 0:
        comm.send({Key(1): Batch(pattern(LARGE))}, 1)
    else:
        assert is_pattern(comm.recv(1)[Key(1)].x, LARGE)


@ranks(2, **shm)
def test_a_name_imports_nothing(comm):
    got = swapped(comm, tw.Unregistered("this.s", [1]))
    assert got == tw.Unregistered("this.s", [1]) and "this" not in sys.modules


@ranks(2, **shm)
def test_fields_pair_by_name(comm):
    names = ["a", "b"] if comm.rank else ["b", "a"]
    Batch, Pair = dataclass_of(*names), tw.register(collections.namedtuple("Pair", names))
    sent = [Batch(a=1, b=2), Pair(a=3, b=4)]
    assert swapped(comm, sent) == sent


@ranks(2)
def test_definitions_that_differ_are_named_and_lose_nothing(comm):
    names = ["x", "new" if comm.rank else "old"]
    Batch, Pair = dataclass_of(*names), tw.register(collections.namedtuple("Pair", names))
    Kind = tw.register(enum.Enum("Kind", names))
    if comm.rank == 0:
        for value in (Batch(pattern(LARGE), 1), Pair(1, 2), Kind.old, "next"):
            comm.send(value, 1)
        return
    with pytest.raises(
        tw.MismatchError, match="in the type 'Batch', the message has the key 'old'"
    ):
        comm.recv_into(Batch(np.empty(LARGE, "u1"), 0), 0)
    parts = []
    fields = "only the sender's has 'old', and only this one has 'new'"
    for name, cause in [("Batch", fields), ("Pair", fields), ("Kind", "member 'old'")]:
        for _ in range(2):
            with pytest.raises(tw.MismatchError, match=f"'{name}'.*{cause}") as raised:
                comm.recv(0)
        assert raised.value.status == comm.probe(0)
        with tw.as_unregistered():
            parts.append(comm.recv(0).value)
    assert is_pattern(parts[0]["x"], LARGE) and parts[1:] == [{"x": 1, "old": 2}, "old"]
    assert comm.recv(0) == "next"


@pytest.mark.parametrize("refusal", [TypeError, ValueError, StopIteration, MemoryError])
@ranks(2, **shm)
def test_a_message_outlasts_an_unflatten_that_raises(comm, refusal):
    Box.enrol(refusal("no"))
    if comm.rank == 0:
        return [comm.send(Box(number), 1) for number in range(2)] and None

    async def awaited():
        return await comm.irecv(0)

    error, text = (MemoryError, "no") if refusal is MemoryError else (tw.MismatchError, "'Box'")
    for call in (comm.recv, comm.recv_from, lambda: comm.irecv().wait()):
        with pytest.raises(error, match=text):
            call()
    request = comm.irecv(0)
    with pytest.raises(error, match=text):
        request.wait()
    Box.refusal = None
    assert [request.wait().contents, asyncio.run(awaited()).contents] == [0, 1]


@ranks(1, **shm)
def test_a_signal_handlers_error_is_not_blamed_on_unflatten(comm):
    def ring(*_):
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)
        raise TimeoutError("rang")

    signal.signal(signal.SIGUSR1, ring)
    tw.register(
        Box, lambda one: one.contents, lambda data: signal.raise_signal(signal.SIGUSR1) or data
    )
    comm.send(Box(1), 0)
    with pytest.raises(TimeoutError, match="rang"):
        comm.recv(0)
    assert comm.recv(0) == 1


@ranks(2, **shm)
def test_a_key_that_the_receivers_class_cannot_hash_is_not_lost(comm):
    Key = dataclass_of("x", name="Key", eq=comm.rank == 1)
    if comm.rank == 0:
        return comm.send({Key(np.zeros(2)), Key(np.ones(2))}, 1)
    for call in (comm.recv, lambda: comm.irecv().wait()):
        with pytest.raises(TypeError, match=r"unhashable.*Key"):
            call()
    with tw.as_unregistered():
        assert {key.value["x"][0] for key in comm.recv()} == {0, 1}


@ranks(2, **shm)
def test_a_flatten_that_fails_sends_nothing(comm):
    class Odd:
        pass

    for flatten, error, text in [
        (lambda odd: 1 / 0, ZeroDivisionError, "flattening an object of the type '.*Odd'"),
        (lambda odd: odd, ValueError, "contains itself"),
        (lambda odd: Odd(), ValueError, "nested more than 256 deep"),
        (lambda odd: {"in": range(1)}, TypeError, r"value\[0\]\['in'\]: its type is range"),
    ]:
        tw.register(Odd, flatten, lambda _: Odd())
        with pytest.raises(error, match=text):
            comm.send([Odd()], 1 - comm.rank)
    assert swapped(comm, 1) == 1


@ranks(3)
def test_collectives(comm):
    Batch = dataclass_of("x", "rank")
    mine = Batch(pattern(LARGE, comm.rank), comm.rank)
    for got in (comm.all_gather(mine), comm.iall_to_all([mine] * 3).wait()):
        assert all(
            is_pattern(one.x, LARGE, rank) and one.rank == rank for rank, one in enumerate(got)
        )
    assert comm.broadcast(mine, 1).rank == comm.scatter([mine] * 3, 1).rank == 1


@ranks(3, **shm)
def test_a_collective_whose_result_is_refused_keeps_it_and_goes_on(comm):
    Box.enrol(KeyError("no") if comm.rank == 1 else None)
    if comm.rank != 1:
        for _ in range(2):
            assert [one.contents for one in comm.all_gather(Box(comm.rank))] == [0, 1, 2]
    else:
        for call in (comm.all_gather, lambda value: comm.iall_gather(value).wait()):
            with pytest.raises(tw.MismatchError, match=r"'Box'.*KeyError.*\.value") as raised:
                call(Box(1))
            assert raised.value.value == [tw.Unregistered("Box", rank) for rank in range(3)]
    assert comm.all_gather(comm.rank) == [0, 1, 2]


@ranks(2, **shm)
def test_a_reduced_tree_that_is_refused_keeps_its_totals(comm):
    Box.enrol(KeyError("no"))
    Batch = dataclass_of("x")
    for call in (comm.all_reduce, lambda tree: comm.iall_reduce(tree).wait()):
        with pytest.raises(tw.MismatchError, match=r"'Box'.*KeyError.*\.value") as raised:
            call([Batch(Box(1)), 2])
        assert raised.value.value == [Batch(tw.Unregistered("Box", 2)), 4]
        assert str(raised.value).count("has finished") == 1
    assert comm.all_reduce(1) == 2


@ranks(2, **shm)
def test_arrays_inside_are_given_away_not_copied(comm):
    Batch = dataclass_of("x")
    if comm.rank == 0:
        batch = Batch(tw.empty(LARGE, "u1"))
        batch.x[:] = pattern(LARGE)
        comm.send(batch, 1, copy=False)
        with pytest.raises(ValueError, match=r"value\['x'\].*given away"):
            comm.send(batch, 1)
    else:
        assert is_pattern(comm.recv(0).x, LARGE) and counter(comm, "handed_off", 0) == 1


@ranks(2, **shm)
def test_other_kinds_of_value(comm):
    numbers = np.arange(12, dtype="i2").reshape(3, 4)
    same = [{1, "a", (2, b"b"), np.int8(3)}, frozenset({frozenset({None})}), set(), 1 - 2j]
    same += [bytearray(), bytearray(pattern(LARGE)), {frozenset({"a", 1}): 0, 1j: 1}]
    pairs = [(value, value) for value in same] + [
        (memoryview(numbers), numbers.tobytes()),
        (memoryview(numbers[:, ::2]), numbers[:, ::2].tobytes()),
        (types.MappingProxyType({"a": collections.UserDict(b=1)}), {"a": {"b": 1}}),
        (collections.ChainMap({"a": 1}, {"a": 2}), {"a": 1}),
    ]
    for sent, expected in pairs:
        got = swapped(comm, sent)
        assert got == expected and type(got) is type(expected)


@ranks(2, **shm)
def test_a_bytearray_cannot_be_resized_while_it_is_sent(comm):
    if comm.rank == 0:
        data = bytearray(pattern(LARGE))
        with memoryview(data) as view:
            request = comm.isend(view, 1)
        with pytest.raises(BufferError):
            data.clear()
    comm.side.meet()
    if comm.rank == 0:
        request.wait()
        data.clear()
    else:
        assert comm.recv(0) == pattern(LARGE).tobytes()


@ranks(1, **shm)
def test_what_cannot_be_registered(comm):
    Batch, other = dataclass_of("x"), dataclasses.make_dataclass("Batch", ["x"])
    for error, text, arguments, options in [
        (ValueError, "'Batch' is taken by another class", [other], {}),
        (TypeError, "takes a class", [Batch(1)], {}),
        (TypeError, "no dataclass", [Box], {}),
        (TypeError, "both flatten and unflatten", [Box, vars], {}),
        (TypeError, "must be a str", [other], {"name": 1}),
        (ValueError, "empty", [other], {"name": ""}),
        *[(ValueError, "value already", [kind, id, id], {}) for kind in (dict, np.ndarray)],
    ]:
        with pytest.raises(error, match=text):
            tw.register(*arguments, **options)
    subclass = type("Sub", (Batch,), {})
    for value in (other(1), subclass(1)):
        with pytest.raises(TypeError, match=r"tw\.register"):
            comm.send(value, 0)
    assert tw.register(Batch) is Batch and comm.sendrecv(Batch(1), 0, 0) == Batch(1)


SCRIPT = """
import dataclasses, fractions, tensorwire as tw

tw.register(fractions.Fraction, str, fractions.Fraction)

def main():
    @tw.register
    @dataclasses.dataclass
    class Local:
        x: object

    def rank(comm):
        half = __import__("fractions").Fraction(1, 2)
        return comm.all_gather(Local(half))

    assert tw.spawn(rank, 2, timeout=60) == [[Local(0.5)] * 2] * 2
    # A function from another module.
    gather = eval("lambda comm: comm.all_gather(__import__('fractions').Fraction(1))", {})
    assert tw.spawn(gather, 1, timeout=60) == [[1]]

main()
"""


def test_spawned_ranks_have_the_scripts_registrations():
    subprocess.run([sys.executable, "-c", SCRIPT], check=True, timeout=90)
