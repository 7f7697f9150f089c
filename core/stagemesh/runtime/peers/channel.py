"""Typed messages over a link."""

from typing import Any, Generic, TypeVar

import msgspec

from stagemesh.errors import LinkError
from stagemesh.transport import Link

PROTOCOL = 2
"""Nodes work together only if this is equal. Adding a field with a default does not raise it."""

T = TypeVar("T")


class Channel(Generic[T]):
    """Sends any struct as msgpack, and receives `expected`: a struct, or a union of tagged ones."""

    def __init__(self, link: Link, expected: type[T] | Any) -> None:
        self.link = link
        self._decoder: msgspec.msgpack.Decoder[T] = msgspec.msgpack.Decoder(expected)

    async def send(self, message: object) -> None:
        await self.link.send(msgspec.msgpack.encode(message))

    async def receive(self) -> T:
        message = await self.link.receive()
        try:
            return self._decoder.decode(message)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise LinkError(
                f"node {self.link.peer[:8]} sent a malformed message: {error}"
            ) from error
