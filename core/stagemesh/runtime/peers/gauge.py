"""Measures the bytes a second that a link carries, by bursts that double until one is slow."""

import anyio

from stagemesh.transport import Link

PURPOSE = "gauge"

LEAST_BURST, MOST_BURST = 16 << 10, 4 << 20

ENOUGH_SECONDS, ENOUGH_TRIPS = 0.01, 3
"""Beyond its round trip. A burst that outgrows TCP's window waits for a trip or two on any link."""

_FASTEST = 1e10
_DONE = b"."


async def measure(link: Link, rtt: float) -> float:
    await link.send(b"?")  # the other end may not be reading yet
    await link.receive()
    size, best = LEAST_BURST, 0.0
    while True:
        start = anyio.current_time()
        await link.send(bytes(size))
        await link.receive()
        seconds = anyio.current_time() - start
        sending = max(seconds - rtt, size / _FASTEST)
        # The round trip is only roughly known, so a short burst shows only a lower bound.
        best = max(best, size / seconds if seconds else 0)
        if sending > max(ENOUGH_SECONDS, ENOUGH_TRIPS * rtt) or size == MOST_BURST:
            await link.send(_DONE)
            return max(best, size / sending, 1)
        size *= 2


async def answer(link: Link) -> None:
    """Returns when the other end has its figure."""
    while await link.receive() != _DONE:
        await link.send(b"!")
