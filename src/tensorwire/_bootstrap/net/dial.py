"""Reaching a listener that may have several addresses, not all of which work from here."""

from collections.abc import Sequence

from tensorwire._bootstrap.net import sockets
from tensorwire._bootstrap.net.connection import Connection, GarbledError
from tensorwire._bootstrap.net.handshake import Authenticator, DisagreementError, RefusedError
from tensorwire._bootstrap.net.loop import Flag, Loop, Task
from tensorwire._bootstrap.net.sockets import Address

_HEAD_START_S = 0.25  # As in RFC 8305.


async def dial(
    loop: Loop, authenticator: Authenticator, addresses: Sequence[Address]
) -> Connection:
    """Return the first connection that authenticates. Earlier addresses get a head start."""
    connections: list[Connection] = []
    errors: list[tuple[Address, OSError]] = []
    attempts: list[Task] = []
    changed = Flag()

    async def attempt(address: Address) -> None:
        try:
            connections.append(await authenticator.call(loop, await sockets.connect(address)))
        except OSError as error:
            if sockets.out_of_descriptors(error):
                raise
            errors.append((address, error))
        changed.notify()

    async def attempt_in_turn() -> None:
        while not connections and len(errors) < len(addresses):
            if len(attempts) < len(addresses):
                attempts.append(loop.spawn(attempt(addresses[len(attempts)])))
                await changed.wait(_HEAD_START_S)
            else:
                await changed.wait()
            for _, error in errors:
                if isinstance(error, DisagreementError):  # Its other addresses lead there too.
                    raise error

    try:
        await attempt_in_turn()
        if connections:
            return connections.pop(0)
    finally:
        for task in attempts:
            task.cancel()
        for connection in connections:
            connection.close()
    found = {type(error) for _, error in errors}
    kind = next((one for one in (RefusedError, GarbledError) if one in found), ConnectionError)
    reasons = (f"{sockets.describe(at)}: {error.strerror or error}" for at, error in errors)
    raise kind("; ".join(reasons) or "it has no address")
