"""What one way to a peer is like: its round trip, its bandwidth, and whether it is wireless."""

from collections.abc import Callable, Sequence
from statistics import median

import anyio
from msgspec import Struct

from stagemesh.errors import LinkError
from stagemesh.transport import Link, Probe

LEAST_BURST, MOST_BURST = 16 << 10, 4 << 20
ENOUGH_SECONDS, ENOUGH_TRIPS = 0.01, 3
"""Beyond its round trip. A burst that outgrows TCP's window waits for a trip or two on any link."""
TRIES, HICCUP_SECONDS = 4, 0.05
"""A burst that is only this slow may have waited for a processor, so it is tried again."""

NEAR_SECONDS = 0.002
"""A longer round trip is not a wired LAN's, so its traffic may be scarce or paid for."""
RADIO_SECONDS, RADIO_JITTER, JITTER_TRIPS = 0.0008, 0.0005, 16
TYPICAL_BYTES = 64 << 10

_FASTEST = 1e10
_FINISHED = b"."


class Figures(Struct, frozen=True):
    rtt: float
    """The least of many, in seconds."""
    rate: float
    """Bytes a second from this node."""
    wifi: bool
    wirable: bool

    def beats(self, other: "Figures") -> bool:
        """Clearly, so that noise changes no route and wakes no planner."""
        wired = [each.wirable and not each.wifi for each in (self, other)]
        ours, theirs = (each.rtt + TYPICAL_BYTES / each.rate for each in (self, other))
        return ours < (0.8 if wired[0] == wired[1] else 2 if wired[0] else 0.25) * theirs

    def best(self, before: "Figures") -> "Figures":
        """Whatever else a machine is doing can only make its link seem worse."""
        rtt, rate = min(self.rtt, before.rtt), max(self.rate, before.rate)
        return Figures(rtt, rate, self.wifi and before.wifi, self.wirable)


def jittery(trips: Sequence[float]) -> bool:
    """A busy processor delays most trips too, but on a wire it lets one through quickly."""
    least = min(trips)
    spread = median(trips) - least > max(RADIO_JITTER, least / 4)
    return len(trips) >= JITTER_TRIPS and least > RADIO_SECONDS and spread


async def bandwidth(probe: Probe, rtt: float, wanted: Callable[[], bool]) -> float:
    """In bytes a second, by bursts that grow until one is slow."""
    size, best, enough = LEAST_BURST, 1.0, max(ENOUGH_SECONDS, ENOUGH_TRIPS * rtt)
    while True:
        times: list[float] = []
        for _ in range(TRIES):
            if not wanted():
                raise LinkError("the link is needed for an answer")
            times.append(await probe.burst(size))
            steady = len(times) > 1 and max(times) <= 1.1 * min(times)
            if steady or not enough < min(times) - rtt < HICCUP_SECONDS:
                break
        sending = max(min(times) - rtt, size / _FASTEST)
        # Much of a short burst's time is its round trip, so it shows only a lower bound.
        best = max(best, size / max(min(times), sending))
        if sending > enough or size == MOST_BURST:
            return max(best, size / sending)
        size = min(MOST_BURST, size * (4 if 4 * sending < enough else 2))


class LinkProbe:
    """For a transport that has no probe of its own. The time of its cipher is counted too."""

    def __init__(self, link: Link) -> None:
        self._link = link

    async def trips(self) -> Sequence[float]:
        return [await self.burst(0) for _ in range(3)]

    async def burst(self, size: int) -> float:
        message, start = bytes(size), anyio.current_time()
        await self._link.send(message)
        await self._link.receive()
        return anyio.current_time() - start

    async def finish(self) -> None:
        await self._link.send(_FINISHED)

    async def answer(self) -> None:
        while await self._link.receive() != _FINISHED:
            await self._link.send(b"!")

    async def aclose(self) -> None:
        await self._link.aclose()
