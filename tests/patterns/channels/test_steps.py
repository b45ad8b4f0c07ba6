"""What the patterns assume about where the interpreter runs signal handlers."""

import threading

import pytest
from support.interrupts import every_interrupt

import tensorwire as tw
from tensorwire._base.deadline import Deadline
from tensorwire._base.interrupts import begin_step


def test_an_interrupt_can_part_a_plain_call_from_its_assignment():
    outcomes = set()
    for interrupt in every_interrupt():
        items, taken = {1}, None
        with interrupt:
            taken = items.pop()
        outcomes.add((len(items), taken))
    assert outcomes == {(0, None), (0, 1)}


def test_a_step_is_taken_whole_or_not_at_all():
    outcomes = set()
    for interrupt in every_interrupt():
        items, taken = {1}, None
        with interrupt:
            taken = begin_step(items.pop)
        outcomes.add((len(items), taken))
    assert outcomes == {(1, None), (0, 1)}


@pytest.mark.parametrize("again_after", [None, 1, 2])
def test_no_interrupt_leaves_a_lock_held(again_after):
    lock = threading.Lock()
    for interrupt in every_interrupt(again_after=again_after):
        with interrupt, Deadline(5, None).holding(lock, "it"):
            assert lock.locked()
        assert not lock.locked(), interrupt


def test_no_interrupt_releases_the_lock_of_another():
    lock = threading.Lock()
    with lock:
        for interrupt in every_interrupt():
            try:
                with interrupt, Deadline(0, None).holding(lock, "it"):
                    pytest.fail("the lock was taken twice")
            except tw.TimeoutError as error:
                assert "another thread was using it" in str(error)
            assert lock.locked(), interrupt
