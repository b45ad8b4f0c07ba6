"""A trickle of messages to receivers that await them, and give up just as they come."""

import asyncio
import contextlib
import time

from system.chaos.traffic import TAGS, Receiver, Sender

import tensorwire as tw


class Trickler(Sender):
    can_be_interrupted = False

    def send_some(self, peer):
        self.send(peer, [self.random.choice(TAGS)])
        self.nap(0.02)


class Awaiter(Receiver):
    can_be_interrupted = False  # Nor does asyncio itself survive that, or a shortage.

    def run(self):
        with asyncio.Runner() as self._runner:
            super().run()

    def receive_some(self):
        self.nap(0)
        way = self.random.choice((self._wait_for, self._timeout, self._cancel_task))
        self._runner.run(self._receive_by(way, self.random.choice((0, 0.001, 0.005, 0.02))))

    async def _receive_by(self, way, seconds):
        request = self.group.irecv(tw.ANY, tw.ANY)
        if self.random.random() < 0.5:
            # The loop is busy across the deadline, so a message and the cancel come together.
            asyncio.get_running_loop().call_later(seconds / 2, time.sleep, seconds)
        with contextlib.suppress(tw.PeerLostError):
            try:
                words = await way(request, seconds)
            except (TimeoutError, asyncio.CancelledError):
                self.books.events["cancelled awaits"] += 1
            else:
                self.accept(words, request.status, tw.ANY)
                self.books.events["awaited messages"] += 1

    @staticmethod
    async def _wait_for(request, seconds):
        return await asyncio.wait_for(request, seconds)

    @staticmethod
    async def _timeout(request, seconds):
        async with asyncio.timeout(seconds):
            return await request

    @staticmethod
    async def _cancel_task(request, seconds):
        task = asyncio.ensure_future(request)
        await asyncio.wait([task], timeout=seconds)
        task.cancel()
        return await task


def awaiting(comm, seed, keepers):
    group = comm.group(range(comm.size))
    return [Trickler(group, seed), Awaiter(group, seed)]
