"""Reaching a listener that may have several addresses, not all of which work from here."""

from collections.abc import Sequence

from tensorwire._net import sockets
from tensorwire._net.gate import Door, RefusedError
from tensorwire._net.line import Line
from tensorwire._net.loop import Flag, Loop, Task
from tensorwire._net.sockets import Address

_HEAD_START_S = 0.25  # As in RFC 8305.


async def dial(loop: Loop, door: Door, addresses: Sequence[Address]) -> Line:
    """Return the first line that authenticates. Earlier addresses get a head start."""
    lines: list[Line] = []
    errors: list[tuple[Address, OSError]] = []
    attempts: list[Task] = []
    changed = Flag()

    async def attempt(address: Address) -> None:
        try:
            lines.append(await door.call(loop, await sockets.connect(address)))
        except OSError as error:
            if sockets.out_of_descriptors(error):
                raise
            errors.append((address, error))
        changed.notify()

    try:
        while not lines and len(errors) < len(addresses):
            if len(attempts) < len(addresses):
                attempts.append(loop.spawn(attempt(addresses[len(attempts)])))
                await changed.wait(_HEAD_START_S)
            else:
                await changed.wait()
        if lines:
            return lines.pop(0)
    finally:
        for task in attempts:
            task.cancel()
        for line in lines:
            line.close()
    refused = any(isinstance(error, RefusedError) for _, error in errors)
    reasons = (f"{sockets.describe(at)}: {error.strerror or error}" for at, error in errors)
    raise (RefusedError if refused else ConnectionError)("; ".join(reasons) or "it has no address")
