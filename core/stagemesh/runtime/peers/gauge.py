"""Chooses the fastest of a peer's addresses, and keeps the figures of that route up to date.

The node that dialled the control link leads, since it dials every other. Both ends measure, in
turns, or replies would queue up.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AsyncExitStack, aclosing, suppress

import anyio
import structlog
from anyio.abc import TaskGroup
from msgspec import Struct

from stagemesh.errors import LinkError
from stagemesh.runtime.faults import contained
from stagemesh.runtime.peers.channel import Channel
from stagemesh.runtime.peers.contact import HEARTBEAT, SILENT_BEATS, Contact
from stagemesh.runtime.peers.linker import Linker
from stagemesh.runtime.peers.measuring import NEAR_SECONDS, Figures, LinkProbe, bandwidth, jittery
from stagemesh.runtime.peers.switchboard import OPEN_SECONDS
from stagemesh.transport import Link, Probe, Wiring

PURPOSE, WATCH = "gauge", "watch"
MOST_SECONDS = 20.0
MOST_ROUTES = 8
RIVAL_SECONDS, RIVAL_TRIPS = 0.3, 6
"""An address that takes longer to answer is not the faster one."""
TURN_SECONDS = 2.0
"""How long a node waits for its turn. Links that are measured together share an interface."""

SOON_SECONDS, NEAR_AGAIN_SECONDS, FAR_AGAIN_SECONDS = 15.0, 300.0, 6 * 3600.0
"""Until the next measurement: of a figure in doubt, of a wired LAN, and of any other link."""

log = structlog.get_logger()


class Trial(Struct, frozen=True):
    """Each end's one message before the timing starts."""

    address: str
    wireless: bool


class Gauge:
    def __init__(
        self,
        contacts: Mapping[str, Contact],
        wirings: Mapping[str, Wiring],
        idle: Callable[[], bool],
        changed: Callable[[Contact], None],
    ) -> None:
        self._contacts = contacts
        self._wirings = wirings
        self._idle = idle
        self._changed = changed
        self._leading, self._following = anyio.Semaphore(1), anyio.Semaphore(1)

    async def lead(
        self, contact: Contact, linker: Linker, addresses: Callable[[], Sequence[str]]
    ) -> None:
        """Runs as long as the contact."""
        with contained("measuring a link failed", peer=contact.hello.name):
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._keep_measuring, contact, linker, addresses, tasks)
                await contact.ended.wait()
                tasks.cancel_scope.cancel()

    async def _keep_measuring(
        self,
        contact: Contact,
        linker: Linker,
        addresses: Callable[[], Sequence[str]],
        tasks: TaskGroup,
    ) -> None:
        watched = {contact.address}
        while True:
            before, tried, doubt = contact.latest, addresses(), True
            with suppress(LinkError):
                await self._compare(contact, linker, tried)
                now = contact.latest
                doubt = not (before and now) or before.beats(now) or now.beats(before)
            if contact.address not in watched:
                watched.add(contact.address)
                tasks.start_soon(self._watch, contact, linker)
            soon, near = SOON_SECONDS, contact.rtt < NEAR_SECONDS
            if not contact.figures or (doubt and near):
                due = anyio.current_time() + soon
            else:
                due = anyio.current_time() + (NEAR_AGAIN_SECONDS if near else FAR_AGAIN_SECONDS)
            while True:
                await anyio.sleep(soon)
                news = contact.outdated or not set(addresses()) <= set(tried)
                if (news or anyio.current_time() >= due) and self._idle():
                    break
                soon = 2 * SOON_SECONDS

    async def _compare(self, contact: Contact, linker: Linker, addresses: Sequence[str]) -> None:
        """Measure the route in use, and each other that answers and could be faster."""
        assert contact.address
        route, links = contact.address, dict[str, Link]()

        async def dial(address: str, seconds: float) -> None:
            with suppress(LinkError), anyio.move_on_after(seconds):
                links[address] = await linker.connect(contact, PURPOSE, address)
                stack.push_async_callback(links[address].aclose)

        async with AsyncExitStack() as stack:
            await _take_turn(stack, self._leading)
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(dial, route, OPEN_SECONDS)
                for address in [each for each in addresses if each != route][: MOST_ROUTES - 1]:
                    tasks.start_soon(dial, address, RIVAL_SECONDS + RIVAL_TRIPS * contact.rtt)
            if route not in links:
                raise LinkError(f"no link opened to {route}")
            best = await self._try(contact, links.pop(route), route, None)
            for address, link in links.items():
                with suppress(LinkError):
                    if (found := await self._try(contact, link, address, best)).beats(best):
                        route, best = address, found
        if route != contact.address:
            log.info("faster route found", peer=contact.hello.name, at=route)
        contact.address = contact.route = route
        self._changed(contact)

    async def _try(
        self, contact: Contact, link: Link, address: str, rival: Figures | None
    ) -> Figures:
        channel, wiring = Channel[Trial](link, Trial), self._wirings.get(contact.links[link])
        with anyio.move_on_after(MOST_SECONDS):
            wireless = bool(wiring and await wiring.wireless(link))
            await channel.send(Trial(address, wireless))
            wireless |= (await channel.receive()).wireless
            async with aclosing(wiring.probe(link) if wiring else LinkProbe(link)) as probe:
                found = await self._measure(contact, probe, wireless, bool(wiring), rival)
                await probe.finish()
                await probe.answer()
                return contact.note(address, found)
        raise LinkError(f"{address} was not measured in {MOST_SECONDS:g} s")

    async def follow(self, link: Link) -> None:
        contact, channel = self._contacts[link.peer], Channel[Trial](link, Trial)
        wiring = self._wirings.get(contact.links[link])
        with anyio.move_on_after(MOST_ROUTES * MOST_SECONDS):
            trial = await channel.receive()
            async with AsyncExitStack() as stack:
                await _take_turn(stack, self._following)
                wireless = bool(wiring and await wiring.wireless(link))
                await channel.send(Trial(trial.address, wireless))
                probe = wiring.probe(link) if wiring else LinkProbe(link)
                stack.push_async_callback(probe.aclose)
                await probe.answer()
                found = await self._measure(
                    contact, probe, wireless or trial.wireless, bool(wiring)
                )
                contact.note(trial.address, found)
                await probe.finish()
                if trial.address == contact.route:
                    self._changed(contact)

    async def _measure(
        self,
        contact: Contact,
        probe: Probe,
        wireless: bool,
        wirable: bool,
        rival: Figures | None = None,
    ) -> Figures:
        trips = await probe.trips()
        rtt = min(trips)
        if rival and rtt > max(NEAR_SECONDS, 0.8 * rival.rtt):
            raise LinkError("it is no nearer, so its bandwidth is not worth the traffic")
        rate = await bandwidth(probe, rtt, lambda: not contact.figures or self._idle())
        return Figures(rtt, rate, wireless or jittery(trips), wirable)

    async def _watch(self, contact: Contact, linker: Linker) -> None:
        """Heartbeats keep to the first route. If this one failed, its links would wait for ever."""
        with suppress(LinkError, TimeoutError):
            async with aclosing(await linker.connect(contact, WATCH)) as link:
                while True:
                    with anyio.fail_after(SILENT_BEATS * HEARTBEAT):
                        await LinkProbe(link).burst(0)
                    await anyio.sleep(HEARTBEAT)
        contact.end("the fastest route to it has failed")


async def be_watched(link: Link) -> None:
    await LinkProbe(link).answer()


async def _take_turn(stack: AsyncExitStack, turns: anyio.Semaphore) -> None:
    with anyio.move_on_after(TURN_SECONDS):
        await turns.acquire()
        stack.callback(turns.release)
