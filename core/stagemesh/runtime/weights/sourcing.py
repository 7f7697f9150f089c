"""Gets a model's weights to its head: from the mesh if that has them all, else from the source."""

import os
from collections.abc import Iterable
from contextlib import suppress
from functools import partial

import anyio
import structlog
from msgspec.structs import replace

from stagemesh.backend import Backend, Model, Progress
from stagemesh.config.installed import Plugins
from stagemesh.config.settings import NO_PROJECTOR, ModelSettings
from stagemesh.errors import MeshError
from stagemesh.runtime import disk
from stagemesh.runtime.peers.view import MeshView
from stagemesh.runtime.weights import naming, resolving
from stagemesh.runtime.weights.library import Weights
from stagemesh.runtime.weights.naming import Named
from stagemesh.runtime.weights.records import Learnt
from stagemesh.runtime.weights.store import ModelStore
from stagemesh.runtime.weights.transfer import Transfers
from stagemesh.status import ModelStatus

DOUBT_SECONDS = 5.0
"""How long a peer is given to hear that its blobs are in doubt."""

log = structlog.get_logger()


class Sources:
    def __init__(self, plugins: Plugins, mesh: MeshView, transfers: Transfers) -> None:
        self.library = transfers.library
        self.store = transfers.library.store
        self._plugins = plugins
        self._mesh = mesh
        self._transfers = transfers

    async def name(self, typed: str) -> Named:
        return await disk.run(naming.named, typed, self._plugins, self.store, abandon=True)

    async def obtain(
        self,
        named: Named,
        served: Weights | None,
        progress: Progress,
        settings: ModelSettings | None = None,
    ) -> Weights:
        """Afterwards the tokenizer's blobs are on this node, and all the others are in the mesh.

        `served` is what the mesh has been serving under this REF, if anything. Without `settings`
        it gets no side files.
        """
        if not (served or (settings and (settings.strategy.draft_model or settings.mmproj))):
            served = await disk.run(self._learnt, named)
        if served and not served.sha256:
            await disk.run(self.library.distrust, served.manifest.blobs)
        if served and await self._held_by_mesh(served, progress):
            with suppress(MeshError):
                await self._transfers.fetch(served, served.manifest.needed(range(0)), progress)
                return served
        sides = (settings.strategy, settings.mmproj) if settings else (None, NO_PROJECTOR)
        async with disk.within(self.store.adding()):
            record = await resolving.resolve(named, self.store, progress, *sides)
            if (await disk.run(naming.remember, record, self.store)).id == named.id:
                await disk.run(_keep_published, named, self.store)
        await disk.run(self.store.learnt.remove, named.ref)
        return await disk.run(self.library.add, named.id, record)

    async def hash(self, weights: Weights, progress: Progress) -> bool:
        """False if their files have changed or gone."""
        if not weights.sha256:
            await disk.run_long(partial(self.library.hash, weights), progress)
            self._mesh.announce()
        return bool(weights.sha256)

    async def follow(
        self, named: Named, status: ModelStatus, progress: Progress, settings: ModelSettings
    ) -> Weights | None:
        """What to take over from a peer with. Even after a restart, the REF then means them.

        But a file on this machine means what it holds.
        """
        if await disk.run(_is_here, named):
            own = await self.obtain(named, None, progress, settings)
            await self.hash(own, progress)
            return own
        if weights := await self._transfers.learn(status):
            await disk.run(self.store.learnt.put, Learnt(named.id, weights.manifest, named.ref))
        return weights

    async def doubt(self, weights: Weights, peers: Iterable[str]) -> None:
        """Have this node and those peers check their blobs, whatever their stamps say."""
        await self._transfers.doubt(weights.manifest)
        with anyio.move_on_after(DOUBT_SECONDS):
            async with anyio.create_task_group() as tasks:
                for peer in peers:
                    tasks.start_soon(self._transfers.holdings, peer, weights.sha256 or "", True)

    async def without_layers(self, weights: Weights) -> tuple[Backend, Model]:
        """Enough of weights that were obtained to tokenize and to plan."""
        backend = self._plugins.backend_named(weights.manifest.backend)
        return backend, await disk.run(self.library.model, weights.manifest, range(0))

    def _learnt(self, named: Named) -> Weights | None:
        learnt = None if _is_here(named) else self.store.learnt.get(named.ref)
        return self.library.know(named.id, learnt.manifest) if learnt else None

    async def _held_by_mesh(self, weights: Weights, progress: Progress) -> bool:
        missing = {
            b.sha256 for b in await self._transfers.missing(weights.manifest.blobs, progress)
        }
        for peer, advert in self._mesh.members().values():
            if missing and weights.sha256 and weights.sha256 in advert.holds:
                missing -= (await self._transfers.holdings(peer.id, weights.sha256)).blobs
        return not missing


def _keep_published(named: Named, store: ModelStore) -> None:
    """A model that is served without a pull gets the defaults that came with it, too."""
    found = named.backend.published(named.ref, store)
    if found and not (found.preset.changes_nothing or store.presets.get(named.id)):
        store.presets.put(replace(found.preset, name=named.id, model=named.id))
        for note in found.notes:
            log.warning(note, model=named.id)


def _is_here(named: Named) -> bool:
    """A folder's REF may end in a tag."""
    return named.is_path and any(map(os.path.lexists, (named.ref, named.ref.rpartition(":")[0])))
