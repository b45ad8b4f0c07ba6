"""Makes this process signal itself at a point inside a regroup, which no timer could hit."""

import functools
from signal import raise_signal

from system.chaos.elastic.reports import Tripped

from tensorwire._bootstrap.elastic.admission import Admission
from tensorwire._bootstrap.roster import Roster
from tensorwire._comm.regroup.agreement import Agreement

# The member's loop also touches "returned".
_METHODS = {
    "agreeing": (Agreement, "step"),
    "decided": (Roster, "after"),
    "linking": (Admission, "_link"),
    "called": (Admission, "answer"),  # on a newcomer, by each member
}
_wires = {}


def arm(point, passes, signal, report):
    """It trips once, when the point has been passed so many times."""
    _wires[point] = [*[lambda: None] * passes, functools.partial(_trip, signal, report)]
    if point in _METHODS:
        owner, name = _METHODS[point]
        method = getattr(owner, name)

        def wired(*args):
            touch(point)
            return method(*args)

        setattr(owner, name, wired)


def touch(point):
    if _wires.get(point):
        _wires[point].pop(0)()


def _trip(signal, report):
    report(Tripped(signal))
    raise_signal(signal)  # To this thread, or it would run on until another had taken the signal.
