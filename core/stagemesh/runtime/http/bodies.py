"""Reads requests' bodies within limits of size, shape and time, and of all bodies together."""

from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from io import BytesIO

import anyio
from starlette.requests import Request
from starlette.types import Message, Receive

from stagemesh.errors import RequestError
from stagemesh.fairness import has_room
from stagemesh.runtime.answering.limits import MAX_BODY_BYTES, MAX_TEXT_BYTES, too_much_text
from stagemesh.runtime.answering.shape import Shape

MAX_HELD_BYTES = 128 << 20
"""Of the bodies of all requests that have not ended."""
RESERVE_BYTES = MAX_HELD_BYTES // 2
"""Beyond that, for callers who hold little."""
SMALL_BYTES = 64 << 10
"""A body that counts for no more is always let in. The limit on connections bounds those."""
PAUSE_SECONDS = 30
SLOWEST_UPLOAD = 32_000
"""Bytes a second, once an upload has had `PAUSE_SECONDS`."""


def busy(cause: str) -> RequestError:
    message = f"This node {cause}. Try again."
    return RequestError(message, status=429, code="rate_limit_exceeded", retry_after=1)


async def next_part(receive: Receive) -> Message:
    """Of a body that its route reads, and that is therefore not held."""
    with anyio.move_on_after(PAUSE_SECONDS):
        return await receive()
    raise RequestError("The body stopped coming.", status=408, code="request_timeout")


@dataclass(eq=False)
class _Held:
    caller: str
    size: int = 0
    whole: bool = False
    reading: anyio.CancelScope = field(default_factory=anyio.CancelScope)


class Bodies:
    def __init__(self) -> None:
        self._held: set[_Held] = set()

    @asynccontextmanager
    async def read(self, request: Request, caller: str, public: bool) -> AsyncIterator[bytes]:
        """The body counts until the block ends. One that needs no key must be small."""
        held = _Held(caller)
        try:
            with held.reading:
                body = await self._read(request, held, SMALL_BYTES if public else MAX_BODY_BYTES)
            if held.reading.cancel_called:
                raise busy(f"holds its limit of {MAX_HELD_BYTES >> 20} MiB of requests")
            held.whole = True
            yield body
        finally:
            self._held.discard(held)

    async def _read(self, request: Request, held: _Held, limit: int) -> bytes:
        declared = int(request.headers.get("content-length", 0))
        body, size, shape, start = BytesIO(), 0, Shape(), anyio.current_time()
        with anyio.move_on_after(PAUSE_SECONDS) as patience:
            self._hold(held, declared, limit)
            async for chunk in request.stream():
                size += body.write(chunk)
                await shape.read(chunk, "The body")
                self._hold(held, max(size, declared), limit, shape.weight)
                if size - shape.encoded > MAX_TEXT_BYTES:
                    raise too_much_text()
                due = min(anyio.current_time(), start + size / SLOWEST_UPLOAD)
                patience.deadline = due + PAUSE_SECONDS
            return body.getvalue()  # which is no copy
        message = f"The body stopped coming after {size:,} bytes, or came too slowly."
        raise RequestError(message, status=408, code="request_timeout")

    def _hold(self, held: _Held, size: int, limit: int, weight: int = 0) -> None:
        """If there is no room, the caller that holds the most loses its largest upload."""
        if size > limit:
            message = f"The body is larger than {limit / 2**20:g} MiB."
            raise RequestError(message, status=413, code="request_too_large")
        held.size = size + weight
        if held.size > SMALL_BYTES and not held.reading.cancel_called:
            self._held.add(held)
            while held in self._held and (loser := self._in_the_way(held)):
                self._held.remove(loser)
                loser.reading.cancel()

    def _in_the_way(self, held: _Held) -> _Held | None:
        """It may be `held` itself."""
        sizes = Counter[str]()
        for each in self._held:
            sizes[each.caller] += each.size
        if has_room(sizes[held.caller], sizes.total(), MAX_HELD_BYTES, RESERVE_BYTES):
            return None
        uploads = (each for each in self._held if not each.whole)
        return max(uploads, key=lambda each: (sizes[each.caller], each.size, each is held))
