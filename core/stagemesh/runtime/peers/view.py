"""The mesh as this node sees it: who is there, what each says of itself, and when that changes."""

import math
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import NamedTuple

import anyio
import msgspec
from msgspec.structs import asdict, replace

from stagemesh.callers import Role
from stagemesh.config.spelling import match
from stagemesh.presets import Preset, permitted, plain
from stagemesh.runtime.peers.adverts import Advert, Entry, Phase
from stagemesh.runtime.peers.grants import Statement, Terms
from stagemesh.runtime.peers.membership import Membership
from stagemesh.runtime.peers.peer import Peer
from stagemesh.runtime.peers.roles import WORKER_ADVERT
from stagemesh.runtime.peers.roster import Roster, Standing
from stagemesh.runtime.peers.state import State
from stagemesh.runtime.wakeup import Wakeup
from stagemesh.sharing import Wire
from stagemesh.transport import Link

JOIN_SECONDS = 5.0
"""How long a node that has just started looks for the members that it knows of."""

REMEMBERED_SECONDS = 3600.0
"""How long a request for a departed peer's model is told that its node is down."""

RELEASE_SECONDS = GAUGE_SECONDS = 3.0


class Member(NamedTuple):
    peer: Peer
    advert: Advert


class MeshView:
    membership: Membership
    """Set once the node listens. The parts that answer its links are built before that."""

    def __init__(self, state: State, name: str, own: Callable[[], Advert]) -> None:
        self.own = own
        """This node's advert."""
        self.id = state.id
        self._state = state
        self.name = name
        self.draining = False
        """This node is leaving, and takes no more work."""
        self.presets: tuple[Preset, ...] = ()
        """Those that are configured or stored anywhere in the mesh."""
        self._change = Wakeup()
        self._started = anyio.current_time()
        self._last: dict[str, tuple[Advert, float]] = {}
        """Each peer's last advert before it began to leave, and when it did, if it has."""

    @property
    def role(self) -> Role:
        return self._state.role

    @property
    def roster(self) -> Roster:
        """It is another object after each change."""
        return self._state.roster

    def standing(self, peer: str) -> Standing | None:
        """Of a peer that is connected."""
        return self.membership.standing(peer)

    async def publish(self, kind: str, subject: str, body: bytes) -> None:
        """Make it one of every owner's `roster.facts`. Returns once those connected have it."""
        await self.membership.registry.state_that(Statement(kind, subject, body), f"add a {kind}")

    async def withdraw(self, kind: str, subject: str) -> None:
        """For good, whatever is published before or after."""
        says = Statement(kind, subject, None)
        await self.membership.registry.state_that(says, f"revoke a {kind}")

    def members(self) -> dict[str, Member]:
        """The peers that this node can work with, which no client is."""
        return {
            peer.id: Member(peer, advert)
            for peer in self.membership.peers().values()
            if (advert := _decoded(peer.advert, peer.role, peer.name))
        }

    def adverts(self) -> dict[str, Advert]:
        """By node, this one first."""
        return {self.id: self.own()} | {key: m.advert for key, m in sorted(self.members().items())}

    def names(self, adverts: Iterable[Advert] | None = None) -> tuple[Preset, ...]:
        """The aliases that models' settings give, as presets, and then all other presets."""
        if adverts is None:
            adverts = self.own(), *(advert for advert, _ in self._last.values())
        entries = (item for advert in adverts for item in advert.models.items())
        given = dict.fromkeys((alias, key) for key, entry in entries for alias in entry.aliases)
        others = ((name, plain(key, self.presets)) for name, key in given if not match(name, [key]))
        aliases = (replace(own, name=name, modified=0) for name, own in others)
        return (*aliases, *self.presets)

    def told(self, terms: Terms) -> bytes:
        """This node's advert for a peer. A client's has only the models that it may use."""
        own = self.own()
        if terms.role is Role.CLIENT:
            named = {each.model for each in permitted(terms.limits, self.names())}
            allowed = (key for key in own.models if key in named or terms.limits.allows(key))
            models = {key: _unexplained(own.models[key]) for key in allowed}
            own = replace(own, models=models, holds=(), lent={})
        return msgspec.msgpack.encode(own)

    def departed(self) -> dict[str, tuple[Advert, float]]:
        """Of each peer that has left or is leaving: its last advert, and the seconds since."""
        self._observe()
        now = anyio.current_time()
        return {key: (advert, now - at) for key, (advert, at) in self._last.items() if at <= now}

    async def watch(self) -> None:
        """Runs as long as the node."""
        while True:
            await self.membership.changed()
            self._observe()
            self._change.notify()

    def _observe(self) -> None:
        now = anyio.current_time()
        known = (item for item in self._last.items() if item[0] not in self.roster.outcasts)
        recent = (item for item in known if item[1][1] > now - REMEMBERED_SECONDS)
        self._last = {key: (advert, min(at, now)) for key, (advert, at) in recent} | {
            peer.id: (advert, math.inf)
            for peer, advert in self.members().values()
            if not advert.draining
        }

    def joining(self, serves: bool) -> bool:
        """Whether there may be models in the mesh that this node has yet to hear of.

        One that `serves` models of its own is a mesh by itself if it finds nobody.
        """
        met = self.membership.met
        if met is not None and anyio.current_time() > met + JOIN_SECONDS:
            return False
        early = met is not None or anyio.current_time() < self._started + JOIN_SECONDS
        return (early or not serves) and not self.membership.complete

    async def released(self, generation: str) -> None:
        """Wait a moment for adverts to show the memory that a topology held as free."""
        with anyio.move_on_after(RELEASE_SECONDS):
            while any(generation in advert.lent for _, advert in self.members().values()):
                await self.changed()

    async def gauged(self) -> None:
        """Wait a moment for the figures of links that have just come up, between any two nodes."""

        def unmeasured() -> bool:
            members = self.members()
            return any(
                peer.rate is None or (peer.rtts.keys() - peer.rates.keys()) & {self.id, *members}
                for peer, _ in members.values()
            )

        with anyio.move_on_after(GAUGE_SECONDS):
            while unmeasured():
                await self.changed()

    def idle(self) -> bool:
        """No model is answering, or being loaded."""
        return not any(
            entry.phase is Phase.LOADING or (entry.status and entry.status.active_requests)
            for advert in self.adverts().values()
            for entry in advert.models.values()
        )

    async def connect(self, peer: str, purpose: str) -> Link:
        return await self.membership.connect(peer, purpose)

    async def wire(self, link: Link) -> Wire:
        return await self.membership.wire(link)

    def announce(self) -> None:
        """Something about this node has changed."""
        self.membership.announce()
        self._change.notify()

    async def changed(self, within: float = math.inf) -> None:
        """Wait for a change here or at a peer, or for so many seconds."""
        with anyio.move_on_after(within):
            await self._change.wait()

    def notify(self) -> None:
        """Something has changed that peers need not hear of at once."""
        self._change.notify()


def _unexplained(entry: Entry) -> Entry:
    """Reasons may name files, addresses and other models."""
    status = entry.status and replace(entry.status, reason="", speculative_reason="")
    failure = entry.failure and "its node's log has the cause"
    return replace(entry, status=status, failure=failure, claim=None)


@lru_cache(maxsize=256)
def _decoded(encoded: bytes, role: Role, name: str) -> Advert | None:
    try:
        advert = msgspec.msgpack.decode(encoded, type=Advert)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None
    if role is Role.OWNER:
        return advert
    claimed = Advert(**{key: each for key, each in asdict(advert).items() if key in WORKER_ADVERT})
    lent = {key: lease for key, lease in claimed.lent.items() if not lease.first}
    plausible = role is Role.WORKER and _plausible(msgspec.to_builtins(claimed))
    return replace(claimed, name=name, lent=lent) if plausible else None


def _plausible(value: object) -> bool:
    """One figure that is not a number, or is below zero, would spoil every plan."""
    if isinstance(value, dict):
        return all(map(_plausible, value.values()))
    if isinstance(value, list | tuple):
        return len(value) <= 4096 and all(map(_plausible, value))
    return not isinstance(value, int | float) or value == 0 or 1e-9 < value < 1e18
