"""Who is in the mesh now, and links to them. Each pair of nodes keeps one control link."""

import secrets
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, contextmanager, suppress
from functools import partial
from typing import NamedTuple

import anyio
import structlog
from anyio.abc import TaskGroup
from msgspec import Struct

from stagemesh import __version__
from stagemesh.config.settings import NodeSettings
from stagemesh.errors import LinkError
from stagemesh.runtime.faults import contained, keep_running
from stagemesh.runtime.peers import gauge
from stagemesh.runtime.peers.channel import PROTOCOL, Channel
from stagemesh.runtime.peers.contact import Beat, Contact, Gossip, Greeting, Hello
from stagemesh.runtime.peers.discovery import Discovery, following
from stagemesh.runtime.peers.linker import Handler, Linker
from stagemesh.runtime.peers.state import State
from stagemesh.runtime.peers.switchboard import (
    OPEN_SECONDS,
    Switchboard,
    choose_transports,
    transport_of,
)
from stagemesh.runtime.peers.token import Token, parse_token
from stagemesh.runtime.peers.wires import make_wire, sever
from stagemesh.runtime.wakeup import Wakeup
from stagemesh.sharing import Wire
from stagemesh.transport import Link, TransportSpec

FLAP_SECONDS = 60.0
"""A peer that was lost twice within this time is flapping."""
SETTLE_SECONDS = REFUSED_SECONDS = 20.0
ADDRESS_SECONDS = 5.0
"""How often a node looks whether its own addresses have changed."""

log = structlog.get_logger()


class Peer(Struct, frozen=True):
    id: str
    name: str
    version: str
    transport: str
    rtt: float
    """In seconds: the wire's own once `rate` is known, and until then the heartbeats'."""
    rtts: Mapping[str, float]
    """Its own, to other peers."""
    settled: bool
    """False until a peer that comes and goes has stayed up a while."""
    advert: bytes
    rate: float | None = None
    """Bytes a second from this node to it, once measured."""
    rates: Mapping[str, float] = {}
    """Its own, to other peers."""
    wirable: bool = False
    """Whether a link to it can become a wire."""
    wirables: frozenset[str] = frozenset()
    wifi: bool = False
    """Whether the way to it has a wireless hop."""
    wifis: frozenset[str] = frozenset()


class Refused(NamedTuple):
    hello: Hello
    transport: str
    at: float


class Membership:
    def __init__(
        self,
        name: str,
        board: Switchboard,
        state: State,
        tasks: TaskGroup,
        advert: Callable[[], bytes],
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
        self._refused: dict[str, Refused] = {}
        self._gauge = gauge.Gauge(self._contacts, board.wirings, idle, self._gauged)
        own = {gauge.PURPOSE: self._gauge.follow, gauge.WATCH: gauge.be_watched}
        self._linker = Linker(board, {**handlers, **own})
        self._losses: deque[tuple[str, float]] = deque(maxlen=256)
        self._change = Wakeup()
        self.discovery = Discovery(board, state, tasks, self._contacts, self._meet)
        for transport in board.transports:
            tasks.start_soon(keep_running, "listening failed", partial(self._accept, transport))
        tasks.start_soon(keep_running, "listing addresses failed", self._watch_addresses)

    def peers(self) -> Mapping[str, Peer]:
        """Those that are alive now."""
        return {peer: _describe(each) for peer, each in self._contacts.items() if each.alive}

    def refused(self) -> dict[str, Refused]:
        """The nodes of another protocol that are still trying."""
        since = anyio.current_time() - REFUSED_SECONDS
        return {peer: each for peer, each in self._refused.items() if each.at > since}

    @property
    def complete(self) -> bool:
        """It has heard from every member that it knows of."""
        heard = all(contact.alive for contact in self._contacts.values())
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
        with contained("link failed", peer=link.peer[:8]), suppress(LinkError, TimeoutError):
            with anyio.fail_after(OPEN_SECONDS):
                greeting = await Channel[Greeting](link, Greeting).receive()
            if greeting == Greeting():
                await self._keep_contact(link, transport, None)
            elif contact := self._contacts.get(link.peer):
                await self._linker.take(contact, link, transport, greeting)
                return
        await link.aclose()

    async def _meet(self, link: Link, address: str) -> None:
        async with aclosing(link):
            await Channel(link, Greeting).send(Greeting())
            await self._keep_contact(link, transport_of(address), address)

    async def _keep_contact(self, link: Link, transport: str, address: str | None) -> None:
        # Both may dial at once. The lower id speaks second, and only on the link that it keeps.
        decides = self.id < link.peer
        channel = Channel[Hello](link, Hello)
        with anyio.move_on_after(OPEN_SECONDS) as patience:
            if not decides:
                await channel.send(self._hello)
            hello = await channel.receive()
        if patience.cancelled_caught:
            return
        if link.peer == self.id:
            if hello.boot != self._hello.boot:
                log.error("another node has this key; give it an empty --state-dir", it=hello.name)
            return
        if hello.problem:
            self._refuse(link.peer, hello, transport)
            if decides:
                await channel.send(self._hello)
            return
        self._refused.pop(link.peer, None)
        if earlier := self._contacts.get(link.peer):
            if decides and earlier.hello.boot == hello.boot:
                return
            self._drop(earlier, "it has connected again")
        contact = self._contacts[link.peer] = Contact(link, hello, transport, address)
        try:
            if decides:
                await channel.send(self._hello)
            self._drop(contact, await contact.run(self._compose, partial(self._hear, contact)))
        finally:
            self._drop(contact, None)
            for other in list(contact.links):
                await other.aclose()

    def _refuse(self, peer: str, hello: Hello, transport: str) -> None:
        if peer not in (recent := self.refused()):
            log.warning("peer refused", reason=hello.problem)
        self._refused = recent | {peer: Refused(hello, transport, anyio.current_time())}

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
        self._change.notify()

    def _compose(self) -> Beat:
        alive = [each for each in self._contacts.values() if each.alive]
        members = {each.id: self._state.node.members.get(each.id, ()) for each in alive}
        gossip = Gossip(self._state.mesh, members | {self.id: self._state.node.addresses})
        gauged = {each.id: figures for each in alive if (figures := each.figures)}
        return Beat(
            self._advert(),
            {each.id: each.rtt for each in alive},
            gossip,
            rates={peer: each.rate for peer, each in gauged.items()},
            wirables=frozenset(peer for peer, each in gauged.items() if each.wirable),
            wifis=frozenset(peer for peer, each in gauged.items() if each.wifi),
        )

    def _gauged(self, contact: Contact) -> None:
        contact.beat_now()
        if all(each.figures for each in self._contacts.values()):
            self.announce()
        self._change.notify()

    def _hear(self, contact: Contact, beat: Beat) -> None:
        before, contact.heard = contact.heard, beat
        if gossip := beat.gossip:
            mesh = self._state.mesh
            if gossip.mesh.id == mesh.id and gossip.mesh > mesh:
                log.info("mesh secret rotated", by=contact.hello.name)
                self._state.adopt(gossip.mesh)
                self.announce()
            self.discovery.remember(contact.id, gossip.members.get(contact.id, ()))
            self.discovery.hear_of(gossip.members)
        if not contact.address and beat.route != contact.route:
            contact.route = beat.route
            self._gauged(contact)
        if contact.address:
            for call in beat.calls.items():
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
        if contact.address:
            addresses = partial(self.discovery.addresses, contact.id)
            self._tasks.start_soon(self._gauge.lead, contact, self._linker, addresses)
        self.joined = True
        self.met = anyio.current_time() if self.met is None else self.met
        self._change.notify()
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


def _describe(contact: Contact) -> Peer:
    figures = contact.figures
    return Peer(
        id=contact.id,
        name=contact.hello.name,
        version=contact.hello.version,
        transport=transport_of(contact.route) if figures else contact.transport,
        rtt=contact.rtt,
        rtts=contact.heard.rtts,
        settled=contact.settled,
        advert=contact.heard.advert,
        rate=figures.rate if figures else None,
        rates=contact.heard.rates,
        wirable=bool(figures and figures.wirable),
        wirables=contact.heard.wirables,
        wifi=bool(figures and figures.wifi),
        wifis=contact.heard.wifis,
    )


@asynccontextmanager
async def open_membership(
    settings: NodeSettings,
    transports: Mapping[str, TransportSpec],
    state: State,
    advert: Callable[[], bytes],
    handlers: Mapping[str, Handler],
    idle: Callable[[], bool] = lambda: True,
) -> AsyncIterator[Membership]:
    """Listen, join and stay joined until the block ends. A wrong token raises `UsageError`."""
    token = Token(state.mesh) if settings.join is None else parse_token(settings.join)
    with following(token, state, settings.join is not None), _ungrouped():
        usual = token.transports or (tuple(state.node.ports) if state.node.members else ())
        specs = choose_transports(settings, usual, transports)
        async with AsyncExitStack() as stack:
            board = await Switchboard.open(stack, specs, settings, state)
            tasks = await stack.enter_async_context(anyio.create_task_group())
            membership = Membership(settings.name, board, state, tasks, advert, handlers, idle)
            membership.joined = not membership.discovery.start(token, settings)
            with state.in_the_background():
                yield membership
            tasks.cancel_scope.cancel()


@contextmanager
def _ungrouped() -> Iterator[None]:
    """Let a lone error out of nested task groups as itself."""
    try:
        yield
    except ExceptionGroup as group:
        error: Exception = group
        while isinstance(error, ExceptionGroup) and len(error.exceptions) == 1:
            error = error.exceptions[0]
        raise error from error.__cause__
