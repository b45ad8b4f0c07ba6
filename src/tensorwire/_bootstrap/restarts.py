"""What an elastic job and `tensorwire run --restarts` tell each other."""

from tensorwire._base import settings
from tensorwire._bootstrap import mailbox


def note_membership() -> None:
    """Tell our launcher, if there is one, that this process is a member of an elastic job.

    It never raises. Once it has returned, the note is in the mailbox and outlives this process.
    """
    # Without the note, the launcher could end a member as one that still waits to be admitted.
    mailbox.post(mailbox.Subject.IS_A_MEMBER, insist=True)


def note_drops(count: int) -> None:
    """From one member: the job goes on without so many others, and has not ended with them."""
    for _ in range(count):
        mailbox.post(mailbox.Subject.DROPPED_A_MEMBER, insist=True)


def is_replacement() -> bool:
    """Whether this process was restarted after its job had formed, and so must be admitted."""
    return settings.REPLACEMENT.read()
