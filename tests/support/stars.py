"""Tests in which process 0 is a server, and each other process is the client of its own number."""

import contextlib
import functools

from support.children import DEADLINE
from support.ranks import ranks

import tensorwire as tw

ANYWHERE = "tcp://127.0.0.1:0"


def star(size, *, limits=None, **options):
    """As `ranks`, with `comm.side` too. `limits` go to `tw.listen`."""

    def decorate(body):
        @functools.wraps(body)
        def in_star(side, **parameters):
            with _joined(side, limits or {}) as comm:
                body(comm, **parameters)
                if side.rank not in options.get("killed", ()):
                    side.meet(without=options.get("killed", ()))
                else:
                    side.has_word(0, DEADLINE)

        return ranks(size, joins=False, **options)(in_star)

    return decorate


@contextlib.contextmanager
def _joined(side, limits):
    if side.rank == 0:
        comm = tw.listen(ANYWHERE, timeout=DEADLINE, **limits)
        for peer in range(1, side.size):
            side.tell(peer, comm.address)
            side.hear(peer)
    else:
        comm = tw.connect(side.hear(0), timeout=DEADLINE)
        side.tell(0)
    assert comm.rank == side.rank
    comm.side = side
    with comm:
        side.meet()
        yield comm


def listen(**options):
    return tw.listen(ANYWHERE, **{"timeout": DEADLINE} | options)


def connect(server, **options):
    return tw.connect(server.address, **{"timeout": DEADLINE} | options)


def transport_of(side):
    return "tcp" if side.over_tcp else "shm"
