"""Forks in the middle of a call, whose child returns into it."""

import os
import signal
import warnings

from support.ranks import signal_during

import tensorwire as tw

CHILD_REFUSED = 7


def _fork():
    """At the top level, where the sanitized suite looks for forks to leave out."""
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        return os.fork()


def outcome_in_parent(call, in_child=lambda: None):
    """`call` gets a function that forks. Returns its result, and the children's exit statuses."""
    parent, statuses = os.getpid(), []

    def fork():
        if (child := _fork()) == 0:
            return in_child()
        statuses.append(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))

    try:
        return call(fork), statuses
    except tw.ClosedError:
        if os.getpid() != parent:
            os._exit(CHILD_REFUSED)
        raise
    except SystemExit as error:
        os._exit(error.code)
    finally:
        if os.getpid() != parent:
            os._exit(1)


def forked_during(block, afterwards, in_child=lambda: None):
    """A handler forks while `block` is blocked. `afterwards` runs once the child has ended."""
    parent = os.getpid()

    def call(fork):
        def handle(*_):
            fork()
            if os.getpid() == parent:
                afterwards()

        signal.signal(signal.SIGINT, handle)
        return signal_during(block)

    return outcome_in_parent(call, in_child)
