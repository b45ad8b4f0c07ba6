"""Lets our launcher tell the rank that failed from those that failed because of it.

A rank that raises closes its communicator first and exits later, so its peers often exit before it.
"""

import sys

from tensorwire._base.errors import PeerLostError
from tensorwire._bootstrap import mailbox


def is_peer_loss(error: BaseException | None) -> bool:
    for _ in range(100):  # Chains of exceptions can be cyclic.
        if error is None or isinstance(error, PeerLostError):
            break
        error = error.__cause__ or error.__context__
    return isinstance(error, PeerLostError)


def excuse_if_peer_was_lost() -> None:
    """Tell the launcher if the exception now being handled, or ending us, is a lost peer."""
    if is_peer_loss(sys.exception() or getattr(sys, "last_value", None)):
        mailbox.post(mailbox.Subject.LOST_A_PEER)
