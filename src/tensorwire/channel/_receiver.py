"""Iterating over whatever has a `recv` that raises at its end."""

from collections.abc import AsyncIterator, Iterator
from typing import Generic, TypeVar

from tensorwire.channel._end import EndOfChannel

_Value = TypeVar("_Value")


class Receiver(Generic[_Value]):
    """The base of a channel, a merge and a subscriber, which gives them `for` and `async for`."""

    def recv(self) -> _Value:
        """The next value. After the last, it raises `EndOfChannel`."""
        raise NotImplementedError

    async def arecv(self) -> _Value:
        """`recv` for asyncio."""
        raise NotImplementedError

    def __iter__(self) -> Iterator[_Value]:
        return self

    def __next__(self) -> _Value:
        try:
            return self.recv()
        except EndOfChannel:
            raise StopIteration from None

    def __aiter__(self) -> AsyncIterator[_Value]:
        return self

    async def __anext__(self) -> _Value:
        try:
            return await self.arecv()
        except EndOfChannel:
            raise StopAsyncIteration from None
