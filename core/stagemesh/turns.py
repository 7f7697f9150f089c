"""Requests take turns at reading JSON, so that many at once cannot hold up the event loop."""

import anyio
from anyio.lowlevel import RunVar, checkpoint

PASSES = 12
"""Of the event loop, before each turn. They let it accept and answer a connection."""

_queue = RunVar[anyio.Lock]("turns")


async def take_turn(size: int) -> None:
    """For work on `size` bytes. The turn lasts until the caller next waits."""
    if not size:
        return
    if not (queue := _queue.get(None)):
        _queue.set(queue := anyio.Lock(fast_acquire=True))
    async with queue:
        for _ in range(PASSES):
            await checkpoint()
