"""Measures the bytes a second that a link carries, by bursts that double until one is slow."""

from collections.abc import Mapping
from contextlib import aclosing, suppress

import anyio

from stagemesh.errors import LinkError
from stagemesh.runtime.faults import contained
from stagemesh.runtime.peers.contact import QUICK_BEATS, Contact
from stagemesh.runtime.peers.linker import Linker
from stagemesh.transport import Link

PURPOSE = "gauge"
MOST_SECONDS = 20.0

LEAST_BURST, MOST_BURST = 16 << 10, 4 << 20

ENOUGH_SECONDS, ENOUGH_TRIPS = 0.01, 3
"""Beyond its round trip. A burst that outgrows TCP's window waits for a trip or two on any link."""

_FASTEST = 1e10
_DONE = b"."


class Gauge:
    """Sets each contact's `rate`. The directions take turns, or replies would queue up."""

    def __init__(self, contacts: Mapping[str, Contact]) -> None:
        self._contacts = contacts
        self._leading = anyio.Lock()

    async def lead(self, contact: Contact, linker: Linker) -> None:
        await anyio.sleep(2 * QUICK_BEATS * contact.rtt)  # the first round trips are being timed
        with contained("measuring a link failed", peer=contact.hello.name), suppress(LinkError):
            async with self._leading:
                if not contact.alive:
                    return
                with anyio.move_on_after(MOST_SECONDS):
                    async with aclosing(await linker.connect(contact, PURPOSE)) as link:
                        contact.rate = await measure(link, contact.rtt)
                        await answer(link)

    async def follow(self, link: Link) -> None:
        with anyio.move_on_after(MOST_SECONDS):
            await answer(link)
            if contact := self._contacts.get(link.peer):
                contact.rate = await measure(link, contact.rtt)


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
