"""One-way streams from rank 0 to rank 1. A figure is the time for one message."""

from benchmarks.suite.trial import Call, Trial, fill, require, verify

# In a shorter stream, the time to fill and drain it would hide the overlap of the two ranks.
_FEWEST_MESSAGES = 16


def _time(trial: Trial, send: Call, receive: Call) -> float:
    trial.repeats = max(trial.repeats, _FEWEST_MESSAGES)
    return trial.time(send if trial.leads else receive)


def copied(trial: Trial) -> float:
    """The sender writes every element of an array that it keeps, and the receiver reads them."""
    library, xs, number = trial.library, trial.arrays(-1), 0

    def send() -> None:
        nonlocal number
        for x in xs:
            number += 1
            x[:] = number
            library.send(x, 1)

    def receive() -> None:
        nonlocal number
        for x in xs:
            number += 1
            library.recv_into(x, 0)
            require(x.max() == number)

    seconds = _time(trial, send, receive)
    verify(xs[-1:], number, scale=0)
    # Equal elements cannot show a misplaced piece.
    (library.send if trial.leads else library.recv_into)(fill(xs[0], library.rank), trial.peer)
    verify(xs[:1], 0)
    return seconds / len(xs)


def produced(trial: Trial) -> float:
    """The sender writes every element of a new array and gives it away. The receiver reads them."""
    library, count, number = trial.library, trial.size // 4, 0

    def send() -> None:
        nonlocal number
        number += 1
        x = library.loan(count)
        x[:] = number
        library.give(x, 1)

    def receive() -> None:
        nonlocal number
        number += 1
        require(library.take(0).max() == number)

    seconds = _time(trial, send, receive)
    _hand_over_a_pattern(trial)
    return seconds


def handed_off(trial: Trial) -> float:
    """As `produced`, but only the ends are written and read, which leaves the hand-off's cost."""
    library, count, number = trial.library, trial.size // 4, 0

    def send() -> None:
        nonlocal number
        number += 1
        x = library.loan(count)
        x[0] = x[-1] = number
        library.give(x, 1)

    def receive() -> None:
        nonlocal number
        number += 1
        x = library.take(0)
        require(x[0] == x[-1] == number)

    seconds = _time(trial, send, receive)
    _hand_over_a_pattern(trial)
    return seconds


def _hand_over_a_pattern(trial: Trial) -> None:
    library, count = trial.library, trial.size // 4
    if trial.leads:
        library.give(fill(library.loan(count), 1), 1)
    else:
        x = library.take(0)
        require(x.size == count)
        verify([x], 1)
