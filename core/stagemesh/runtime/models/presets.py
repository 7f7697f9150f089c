"""Keeps `MeshView.presets`: this node's own, and those that it has from the owners.

An advert only says when its node's presets have changed. Every owner then copies the stored ones
to its own store, where the later of two wins, so they outlast the node that they were made at.
"""

import hashlib
from collections.abc import Sequence
from contextlib import aclosing

import anyio
import msgspec
import structlog
from msgspec import Struct

from stagemesh.callers import Role
from stagemesh.errors import LinkError, UsageError
from stagemesh.presets import Preset, permitted
from stagemesh.runtime import disk
from stagemesh.runtime.peers.adverts import Edition
from stagemesh.runtime.peers.channel import Channel
from stagemesh.runtime.peers.registry import SPREAD_SECONDS
from stagemesh.runtime.peers.view import MeshView
from stagemesh.runtime.weights.presets import StoredPresets
from stagemesh.runtime.weights.stored import StoredModels
from stagemesh.transport import Link

PURPOSE = "presets"
RETRY_SECONDS = 5.0

log = structlog.get_logger()


class Held(Struct, frozen=True):
    """One node's presets."""

    edition: Edition = Edition()
    configured: tuple[Preset, ...] = ()
    stored: tuple[Preset, ...] = ()
    """With those that have been removed."""


class Presets:
    def __init__(
        self,
        mesh: MeshView,
        store: StoredPresets,
        looking: StoredModels,
        configured: tuple[Preset, ...],
    ) -> None:
        self.own = Held(Edition(_digest(configured)), configured)
        self._mesh, self._store, self._looking = mesh, store, looking
        self._heard: dict[str, Held] = {}
        self._asking: set[str] = set()
        self._read_own()
        mesh.presets = _live(self.own.configured, self.own.stored)

    def update(self) -> None:
        """After a look at the store, or a change among the peers."""
        mesh = self._mesh
        self._read_own()
        present, departed = mesh.members(), mesh.departed()
        self._heard = {k: v for k, v in self._heard.items() if k in present or k in departed}
        heard = [self._heard[key] for key in sorted(self._heard)]
        stored = [self.own.stored]
        if mesh.role is Role.CLIENT:  # an owner that has gone may have missed a removal
            current = [held for key, held in self._heard.items() if key in present]
            stored = [held.stored for held in current or heard]
        presets = _live(*(held.configured for held in (self.own, *heard)), *stored)
        if presets != mesh.presets:
            mesh.presets = presets
            mesh.announce()

    async def run(self) -> None:
        async with anyio.create_task_group() as tasks:
            while True:
                for peer in self._with_news() - self._asking:
                    self._asking.add(peer)
                    tasks.start_soon(self._ask, peer)
                if self._heard:
                    self.update()
                await self._mesh.changed()

    async def refresh(self) -> None:
        """Afterwards this node has what was stored, here or at a peer, unless one has stalled."""
        await self._looking.refresh()
        with anyio.move_on_after(SPREAD_SECONDS):
            while self._with_news():
                await self._mesh.changed()

    async def spread(self) -> None:
        """Wait a moment for the other owners to have what this node has stored."""
        await self.refresh()
        with anyio.move_on_after(SPREAD_SECONDS):
            while any(each.stored != self.own.edition.stored for each in self._owners().values()):
                await self._mesh.changed()

    async def give(self, link: Link) -> None:
        """A client gets only those that it may use."""
        if not (standing := self._mesh.standing(link.peer)):
            return
        held = self.own
        if standing.role is not Role.OWNER:
            allowed = permitted(standing.limits, self._mesh.names())
            parts = held.configured, held.stored
            shown = (tuple(each.bare() for each in part if each in allowed) for part in parts)
            held = Held(held.edition, *shown)
        await Channel(link, Held).send(held)

    async def _ask(self, peer: str) -> None:
        try:
            async with aclosing(await self._mesh.connect(peer, PURPOSE)) as link:
                held = await Channel[Held](link, Held).receive()
            if self._mesh.role is Role.OWNER:
                for preset in (each for each in held.stored if each not in self.own.stored):
                    await disk.run(self._store.merge, preset)
                await self._looking.refresh()
            self._heard[peer] = held
            self.update()
        except (LinkError, UsageError, OSError) as error:
            say = log.debug if isinstance(error, LinkError) else log.warning
            say("a peer's presets were not copied", reason=str(error))
            await anyio.sleep(RETRY_SECONDS)
        finally:
            self._asking.remove(peer)
            self._mesh.notify()

    def _read_own(self) -> None:
        if self._mesh.role is Role.OWNER and (stored := self._looking.presets) != self.own.stored:
            edition = Edition(self.own.edition.configured, _digest(stored))
            self.own = Held(edition, self.own.configured, stored)

    def _owners(self) -> dict[str, Edition]:
        members = self._mesh.members().items()
        return {key: advert.presets for key, (peer, advert) in members if peer.role is Role.OWNER}

    def _with_news(self) -> set[str]:
        owners = {} if self._mesh.role is Role.WORKER else self._owners()
        return {key for key, now in owners.items() if now != self._heard.get(key, Held()).edition}


def _live(*parts: Sequence[Preset]) -> tuple[Preset, ...]:
    """The first of each name."""
    found: dict[str, Preset] = {}
    for preset in (each for part in parts for each in part if each.model):
        found.setdefault(preset.name.casefold(), preset)
    return tuple(found.values())


def _digest(presets: Sequence[Preset]) -> bytes:
    return hashlib.sha256(msgspec.json.encode(presets)).digest()[:16] if presets else b""
