"""Typed messages over a link."""

import math
from typing import Any, Generic, TypeVar

import msgspec

from stagemesh.errors import LinkError
from stagemesh.transport import MAX_MESSAGE, Link

PROTOCOL = 4
"""Nodes work together only if this is equal. Adding a field with a default does not raise it."""

MOST_PARTS = 32
"""A message that is too long for a link, such as a wide encoder's frame, goes in parts."""
_PARTS = b"\xc1"
"""No msgpack starts with it. The byte after it says how many parts follow."""

T = TypeVar("T")


class Channel(Generic[T]):
    """Sends any struct as msgpack, and receives `expected`: a struct, or a union of tagged ones."""

    def __init__(self, link: Link, expected: type[T] | Any, longest: float = math.inf) -> None:
        """A message over `longest` is refused undecoded, since decoding holds up the node."""
        self.link = link
        self._longest = longest
        self._decoder: msgspec.msgpack.Decoder[T] = msgspec.msgpack.Decoder(expected)
        self._parts: list[bytes] = []
        self._coming = 0

    async def send(self, message: object) -> None:
        encoded = msgspec.msgpack.encode(message)
        starts = range(0, len(encoded), MAX_MESSAGE)
        if len(starts) > MOST_PARTS:
            raise LinkError(f"a message of {len(encoded):,} bytes is too long to send")
        if len(starts) > 1:
            await self.link.send(_PARTS + bytes([len(starts)]))
        for start in starts:
            await self.link.send(encoded[start : start + MAX_MESSAGE])

    async def _whole(self) -> bytes:
        """As with a link, nothing is lost if it is cancelled."""
        if not self._coming:
            first = await self.link.receive()
            if not (len(first) == 2 and first[:1] == _PARTS and first[1] <= MOST_PARTS):
                return first
            self._coming = first[1]
        while len(self._parts) < self._coming:
            self._parts.append(part := await self.link.receive())
            if len(part) < MAX_MESSAGE and len(self._parts) < self._coming:
                raise LinkError(f"node {self.link.peer[:8]} sent a short part of a message")
        parts, self._parts, self._coming = self._parts, [], 0
        return b"".join(parts)

    async def receive(self) -> T:
        message = await self._whole()
        if len(message) > self._longest:
            raise LinkError(f"node {self.link.peer[:8]} sent {len(message):,} bytes, too many")
        try:
            return self._decoder.decode(message)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise LinkError(
                f"node {self.link.peer[:8]} sent a malformed message: {error}"
            ) from error
