"""Plain traffic, which every library can carry."""

import mmap
from typing import Any

import numpy as np

from benchmarks.suite.trial import Trial, fill, require, verify

WINDOW = 64
LEAVES = 64


def ping_pong(trial: Trial, kind: str = "numpy", shared: bool = False) -> float:
    """Half a round trip. With `shared`, the arrays come from `tw.empty`."""
    send, recv_into, peer = trial.library.send, trial.library.recv_into, trial.peer
    seed = 1 if trial.leads else 2
    xs = _shared_arrays(trial, seed) if shared else trial.arrays(seed, kind)
    trial.library.register(xs)
    there, back = (send, recv_into) if trial.leads else (recv_into, send)

    def round_trips() -> None:
        for x in xs:
            there(x, peer)
            back(x, peer)

    seconds = trial.time(round_trips)
    verify(xs, 1)
    trial.library.barrier()  # A one-sided send would overwrite what is being checked.
    # Rank 0 has only been sent its own data so far, which proves nothing about the way back.
    for x in xs:
        back(x if trial.leads else fill(x, 3), peer)
    verify(xs, 3)
    return seconds / (2 * len(xs))


def _shared_arrays(trial: Trial, seed: int) -> list[Any]:
    import tensorwire as tw

    return [fill(tw.empty(trial.size // 4, "f4"), seed) for _ in range(trial.buffers)]


def ping_pong_with_use(trial: Trial) -> float:
    """Half a round trip, with 1 added to every element at each hop, so no cache can keep it."""
    send, recv_into, peer = trial.library.send, trial.library.recv_into, trial.peer
    xs, laps = trial.arrays(0), 0
    trial.library.register(xs)

    def lead() -> None:
        nonlocal laps
        laps += 1
        for x in xs:
            send(x, peer)
            recv_into(x, peer)
            x += 1

    def follow() -> None:
        nonlocal laps
        laps += 1
        for x in xs:
            recv_into(x, peer)
            x += 1
            send(x, peer)

    seconds = trial.time(lead if trial.leads else follow)
    verify(xs, 2 * laps - trial.library.rank)
    return seconds / (2 * len(xs))


def exchange(trial: Trial) -> float:
    """Both ranks swap arrays at once, and add 1 to every element of the one that came."""
    library, peer, swaps = trial.library, trial.peer, 0
    isend, irecv_into, wait_all = library.isend, library.irecv_into, library.wait_all
    held, spare = trial.arrays(library.rank), trial.arrays(-1)

    def swap() -> None:
        nonlocal held, spare, swaps
        for x, y in zip(held, spare, strict=True):
            wait_all([irecv_into(y, peer), isend(x, peer)])
            y += 1
        held, spare, swaps = spare, held, swaps + 1

    seconds = trial.time(swap)
    verify(held, swaps + (library.rank + swaps) % 2)
    # Only after an odd number of swaps must a rank hold the other's data.
    swap()
    verify(held, swaps + (library.rank + swaps) % 2)
    return seconds / len(held)


def memcpy(trial: Trial) -> float:
    """One core's copy from one array to another, within rank 0."""
    if not trial.leads:
        return trial.time(lambda: None)
    sources, targets = _page_aligned_arrays(trial, 1), _page_aligned_arrays(trial, 2)
    pairs = [(x.data.cast("B"), y.data.cast("B")) for x, y in zip(sources, targets, strict=True)]

    def copy() -> None:
        for source, target in pairs:
            target[:] = source

    seconds = trial.time(copy)
    verify(targets, 1)
    return seconds / len(pairs)


def _page_aligned_arrays(trial: Trial, seed: int) -> list[Any]:
    """memcpy is ten times slower on some processors if the two sides are a few bytes off a page."""
    blocks = [np.empty(trial.size + mmap.PAGESIZE, np.uint8) for _ in range(trial.buffers)]
    aligned = (block[-block.ctypes.data % mmap.PAGESIZE :][: trial.size] for block in blocks)
    return [fill(block.view(np.float32), seed) for block in aligned]


def rate(trial: Trial) -> float:
    """One message among a window of non-blocking ones."""
    library, peer = trial.library, trial.peer
    xs = [trial.array(index if trial.leads else -1) for index in range(WINDOW)]
    start = library.isend if trial.leads else library.irecv_into
    confirm, receipt = library.recv_into if trial.leads else library.send, trial.array(0)[:1]

    def window() -> None:
        library.wait_all([start(x, peer) for x in xs])
        confirm(receipt, peer)

    seconds = trial.time(window)
    for index, x in enumerate(xs):
        verify([x], index)
    return seconds / WINDOW


def tree(trial: Trial) -> float:
    """Half a round trip of a dict of arrays of `size` bytes each, which the receiver allocates."""
    send, recv, peer = trial.library.send_value, trial.library.recv_value, trial.peer
    names = [f"blocks.{index}.weight" for index in range(LEAVES)]
    state = {name: trial.array(index) for index, name in enumerate(names) if trial.leads}

    def round_trip() -> None:
        nonlocal state
        if trial.leads:
            send(state, peer)
        state = recv(peer)
        if not trial.leads:
            send(state, peer)

    seconds = trial.time(round_trip)
    require(list(state) == names and all(x.size == trial.size // 4 for x in state.values()))
    for index, x in enumerate(state.values()):
        verify([x], index)
    return seconds / 2


def ring(trial: Trial) -> float:
    """One hop of a token that goes round all the ranks."""
    library = trial.library
    token = trial.array(library.rank)
    moves = [(library.send, (library.rank + 1) % library.size)]
    moves.insert(trial.leads, (library.recv_into, (library.rank - 1) % library.size))

    def lap() -> None:
        for move, neighbour in moves:
            move(token, neighbour)

    seconds = trial.time(lap)
    verify([token], 0)
    return seconds / library.size


def pygloo(trial: Trial, call: str) -> float:
    """One way of a `"send and recv"`, or an `"allreduce"`, in pygloo's calls on addresses."""
    (module, context), peer = trial.library.comm, trial.peer
    given, taken = trial.array(trial.library.rank), trial.array(2)
    source, target = given.ctypes.data, taken.ctypes.data
    count, kind = given.size, module.glooFloat32

    def ping() -> None:
        module.send(context, source, count, kind, peer)
        module.recv(context, target, count, kind, peer)

    def pong() -> None:
        module.recv(context, target, count, kind, peer)
        module.send(context, source, count, kind, peer)

    if call == "allreduce":
        seconds = trial.time(lambda: module.allreduce(context, source, target, count, kind))
        verify([taken], 1, scale=2)
        return seconds
    seconds = trial.time(ping if trial.leads else pong)
    verify([taken], peer)
    return seconds / 2
