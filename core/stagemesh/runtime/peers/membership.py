"""Who is in the mesh now, and links to them. Each pair of nodes keeps one control link."""

import secrets
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import aclosing, suppress
from functools import partial

import anyio
import structlog
from anyio.abc import TaskGroup

from stagemesh import __version__
from stagemesh.callers import Role
from stagemesh.errors import LinkError
from stagemesh.runtime.faults import contained, keep_running
from stagemesh.runtime.peers import admission, gauge
from stagemesh.runtime.peers.allowance import Allowance
from stagemesh.runtime.peers.channel import PROTOCOL, Channel
from stagemesh.runtime.peers.contact import Beat, Contact, Greeting, Hello
from stagemesh.runtime.peers.discovery import Discovery
from stagemesh.runtime.peers.grants import Grant, Terms
from stagemesh.runtime.peers.linker import Handler, Linker
from stagemesh.runtime.peers.peer import Peer
from stagemesh.runtime.peers.registry import Registry
from stagemesh.runtime.peers.roles import may_meet
from stagemesh.runtime.peers.roster import Standing
from stagemesh.runtime.peers.state import State
from stagemesh.runtime.peers.switchboard import (
    OPEN_SECONDS,
    Switchboard,
    transport_of,
)
from stagemesh.runtime.peers.versions import OtherVersions, Refused
from stagemesh.runtime.peers.wires import make_wire, sever
from stagemesh.runtime.wakeup import Wakeup
from stagemesh.sharing import Wire
from stagemesh.transport import Link

FLAP_SECONDS = 60.0
"""A peer that was lost twice within this time is flapping."""
SETTLE_SECONDS = 20.0
ADDRESS_SECONDS = 5.0
"""How often a node looks whether its own addresses have changed."""

log = structlog.get_logger()


class Membership:
    def __init__(
        self,
        name: str,
        board: Switchboard,
        allowance: Allowance,
        state: State,
        tasks: TaskGroup,
        advert: Callable[[Terms], bytes],
        handlers: Mapping[str, Handler],
        idle: Callable[[], bool],
    ) -> None:
        self.id = state.id
        self.joined = True
        """It has reached another member at least once, or was told of none."""
        self.met: float | None = None
        """When it first reached another member."""
        self._hello = Hello(name, __version__, PROTOCOL, secrets.token_bytes(8))
        self._board = board
        self._state = state
        self._tasks = tasks
        self._advert = advert
        self._contacts: dict[str, Contact] = {}
        self._others = others = OtherVersions(board, state, self._hello)
        self._gauge = gauge.Gauge(self._contacts, board.wirings, idle, self._gauged)
        own = {gauge.PURPOSE: self._gauge.follow, gauge.WATCH: gauge.be_watched}
        self._linker = Linker(board, {**handlers, **own}, allowance)
        self.allowance = allowance
        self._losses: deque[tuple[str, float]] = deque(maxlen=256)
        self._change = Wakeup()
        self.discovery = Discovery(board, state, tasks, self._contacts, self._meet, others.is_older)
        self.registry = Registry(state, self._contacts, self._enforce)
        self.registry.witness(state.grant, name)
        self.discovery.forget_outcasts()
        tasks.start_soon(keep_running, "keeping the roster failed", self.registry.watch)
        for transport in board.transports:
            tasks.start_soon(keep_running, "listening failed", partial(self._accept, transport))
        tasks.start_soon(keep_running, "listing addresses failed", self._watch_addresses)

    def peers(self) -> Mapping[str, Peer]:
        """Those that are alive now."""
        return {peer: Peer.of(each) for peer, each in self._contacts.items() if each.alive}

    def standing(self, peer: str) -> Standing | None:
        if not (contact := self._contacts.get(peer)):
            return None
        return Standing(
            node=peer,
            name=contact.hello.name,
            role=contact.role,
            limits=contact.grant.offer.terms.limits,
            listed=contact.grant.offer.terms.listed,
        )

    def refused(self) -> dict[str, Refused]:
        """The nodes of another protocol that are still trying."""
        return self._others.refused()

    @property
    def complete(self) -> bool:
        """It has heard from every member that it knows of."""
        heard = all(each.alive for each in self._contacts.values() if each.role is not Role.CLIENT)
        return self.joined and heard and not self.discovery.unreached

    def announce(self) -> None:
        """Send the advert now, rather than with the next heartbeat."""
        for contact in self._contacts.values():
            contact.beat_now()

    async def changed(self) -> None:
        """Wait until a peer comes, goes, settles or sends a different advert."""
        await self._change.wait()

    async def lost(self, peer: str) -> None:
        """Wait until `peer` is no longer alive, or has restarted. Its links end then."""
        if contact := self._contacts.get(peer):
            await contact.ended.wait()

    async def connect(self, peer: str, purpose: str) -> Link:
        """A new link, whose other end is given to that peer's handler for `purpose`."""
        contact = self._contacts.get(peer)
        if not contact:
            raise LinkError(f"node {peer[:8]} is not connected")
        return await self._linker.connect(contact, purpose)

    async def wire(self, link: Link) -> Wire:
        """Both ends call it, and then own the wire. It is severed if the peer is lost."""
        contact = self._contacts.get(link.peer)
        if not contact or link not in contact.links:
            await link.aclose()
            raise LinkError(f"node {link.peer[:8]} is not connected")
        wire = await make_wire(link, self._board.wirings.get(contact.links[link]))
        contact.wires.add(wire.socket)
        if contact.ended.is_set():
            sever(wire.socket)
        return wire

    async def _accept(self, transport: str) -> None:
        while True:
            link = await self._board.transports[transport].accept()
            self._tasks.start_soon(self._answer, link, transport)

    async def _answer(self, link: Link, transport: str) -> None:
        taken = False
        with contained("link failed", peer=link.peer[:8]), suppress(LinkError, TimeoutError):
            with self.allowance.hearing(link, OPEN_SECONDS):
                greeting = await Channel[Greeting](link, Greeting).receive()
                control = greeting == Greeting()
                grant = await admission.examine(link, self.registry) if control else None
            if grant:
                await self._keep_contact(link, grant, transport, None)
            elif contact := self._contacts.get(link.peer):
                await self._linker.take(contact, link, transport, greeting)
                taken = True
        self.allowance.release(link)
        if not taken:
            await link.aclose()

    async def _meet(self, link: Link, address: str) -> None:
        async with aclosing(link):
            with anyio.move_on_after(OPEN_SECONDS) as patience:
                grant = await admission.present(link, self.registry)
            if not patience.cancelled_caught:
                await self._keep_contact(link, grant, transport_of(address), address)

    async def _keep_contact(
        self, link: Link, grant: Grant, transport: str, address: str | None
    ) -> None:
        if grant.id not in self._state.roster.good:
            return
        # Both may dial at once. The lower id speaks second, and only on the link that it keeps.
        decides = self.id < link.peer
        channel = Channel[Hello](link, Hello)
        with anyio.move_on_after(OPEN_SECONDS) as patience:
            if not decides:
                await channel.send(self._hello)
            hello = await channel.receive()
        if patience.cancelled_caught or grant.id not in self._state.roster.good:
            return
        if link.peer == self.id:
            if hello.boot != self._hello.boot:
                log.error("another node has this key; give it an empty --state-dir", it=hello.name)
            return
        if self._others.refuses(link.peer, hello, transport):
            if decides:
                await channel.send(self._hello)
            return
        if earlier := self._contacts.get(link.peer):
            if decides and earlier.hello.boot == hello.boot:
                return
            self._drop(earlier, "it has connected again")
        contact = Contact(link, grant, self._state.role, hello, transport, address)
        self._contacts[link.peer] = contact
        self.registry.witness(grant, hello.name)
        try:
            if decides:
                await channel.send(self._hello)
            compose, hear = partial(self._compose, contact), partial(self._hear, contact)
            self._drop(contact, await contact.run(compose, hear))
        finally:
            self._drop(contact, None)
            for other in list(contact.links):
                await other.aclose()

    def _drop(self, contact: Contact, reason: str | None) -> None:
        if contact.ended.is_set():
            return
        if reason and contact.measured.is_set():
            log.warning("peer lost", peer=contact.hello.name, reason=reason)
            if not contact.overslept:
                self._losses.append((contact.id, anyio.current_time()))
        del self._contacts[contact.id]
        contact.end(reason or "closed")
        contact.measured.set()
        contact.ended.set()
        for opening in contact.openings:
            opening.cancel()
        for wire in contact.wires:
            sever(wire)
        self.registry.receipts.notify()
        self._change.notify()

    def _enforce(self) -> None:
        """The roster has changed."""
        roster = self._state.roster
        for contact in list(self._contacts.values()):
            if contact.grant.id not in roster.good:
                self._drop(contact, "it is no longer a member")
        self.discovery.forget_outcasts()
        self.announce()
        self._change.notify()

    def _compose(self, to: Contact) -> Beat:
        """No node is told of a client, or of one that it would not meet."""
        node = self._state.node
        alive = [
            each
            for each in self._contacts.values()
            if each.alive and each.role is not Role.CLIENT and may_meet(each.role, to.role)
        ]
        members = {each.id: node.members.get(each.id, ()) for each in alive}
        gauged = {each.id: figures for each in alive if (figures := each.figures)}
        return Beat(
            self._advert(to.grant.offer.terms),
            {each.id: each.rtt for each in alive},
            members | {self.id: node.addresses},
            self.registry.news_for(to),
            rates={peer: each.rate for peer, each in gauged.items()},
            wirables=frozenset(peer for peer, each in gauged.items() if each.wirable),
            wifis=frozenset(peer for peer, each in gauged.items() if each.wifi),
        )

    def _gauged(self, contact: Contact) -> None:
        contact.beat_now()
        if all(each.figures or each.role is Role.CLIENT for each in self._contacts.values()):
            self.announce()
        self._change.notify()

    def _hear(self, contact: Contact, beat: Beat) -> None:
        if beat.news:
            self.registry.hear(contact, beat.news)
            if contact.ended.is_set():
                return
        before, contact.heard = contact.heard, beat
        self.registry.receipts.notify()
        if gossip := beat.gossip:
            own = gossip.get(contact.id, ())
            self.discovery.remember(contact.id, own)
            self.discovery.hear_of(gossip if contact.role is Role.OWNER else {contact.id: own})
        if not contact.address and beat.route != contact.route:
            contact.route = beat.route
            self._gauged(contact)
        if contact.address:
            for call in beat.calls.items():
                if self._linker.lets_open(contact, call[1]):
                    self._tasks.start_soon(self._linker.call_back, contact, contact.address, *call)
        if contact.alive and not contact.measured.is_set():
            self._welcome(contact)
        elif contact.alive and (beat.advert, beat.rates) != (before.advert, before.rates):
            self._change.notify()

    def _welcome(self, contact: Contact) -> None:
        log.info("peer joined", peer=contact.hello.name, transport=contact.transport)
        recent = anyio.current_time() - FLAP_SECONDS
        contact.settled = sum(peer == contact.id and at > recent for peer, at in self._losses) < 2
        if not contact.settled:
            self._tasks.start_soon(self._settle, contact)
        contact.measured.set()
        self._change.notify()
        if contact.role is Role.CLIENT:
            return
        if contact.address and contact.own is not Role.CLIENT:
            addresses = partial(self.discovery.addresses, contact.id)
            self._tasks.start_soon(self._gauge.lead, contact, self._linker, addresses)
        self.joined, self._state.on_trial = True, False
        self._state.remember(shut_out=False)
        self.met = anyio.current_time() if self.met is None else self.met
        self.announce()

    async def _settle(self, contact: Contact) -> None:
        await anyio.sleep(SETTLE_SECONDS)
        if contact.alive:
            contact.settled = True
            self._change.notify()

    async def _watch_addresses(self) -> None:
        while True:
            await anyio.sleep(ADDRESS_SECONDS)
            self._state.remember(addresses=self._board.addresses())
