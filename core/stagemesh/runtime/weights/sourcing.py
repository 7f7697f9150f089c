"""Gets a model's weights to its head: from the mesh if that has them all, else from the source."""

import os
from collections.abc import Iterable
from contextlib import suppress

import anyio

from stagemesh.backend import Backend, Model, Progress
from stagemesh.config.installed import Plugins
from stagemesh.config.settings import NO_PROJECTOR, ModelSettings, Strategy
from stagemesh.errors import MeshError
from stagemesh.runtime.peers.view import MeshView
from stagemesh.runtime.weights import resolving
from stagemesh.runtime.weights.library import Weights
from stagemesh.runtime.weights.records import Learnt, Record
from stagemesh.runtime.weights.transfer import Transfers
from stagemesh.status import ModelStatus

DOUBT_SECONDS = 5.0
"""How long a peer is given to hear that its blobs are in doubt."""


class Sources:
    def __init__(self, plugins: Plugins, mesh: MeshView, transfers: Transfers) -> None:
        self.model_id = plugins.model_id
        self.library = transfers.library
        self._plugins = plugins
        self._mesh = mesh
        self._transfers = transfers
        self._store = transfers.library.store
        self._saved: dict[str, str] = {}
        """The hash of the manifest that was last saved for each REF."""

    async def obtain(
        self,
        ref: str,
        served: Weights | None,
        progress: Progress,
        settings: ModelSettings | None = None,
    ) -> Weights:
        """Afterwards the tokenizer's blobs are on this node, and all the others are in the mesh.

        `served` is what the mesh has been serving under this REF, if anything. Without `settings`
        it gets no side files.
        """
        named = settings and (settings.strategy.draft_model or settings.mmproj)
        if served := served or (None if named else self._learnt(ref)):
            await self.library.check(served.manifest.blobs, progress)
        if served and await self._held_by_mesh(served):
            with suppress(MeshError):
                await self._transfers.fetch(served, served.manifest.needed(range(0)), progress)
                return served
        sides = (settings.strategy, settings.mmproj) if settings else (None, NO_PROJECTOR)
        record = await self.resolve(ref, progress, *sides)
        self._store.learnt.remove(ref)
        self._saved.pop(ref, None)
        return self.library.add(record)

    async def resolve(
        self, ref: str, progress: Progress, strategy: Strategy | None, mmproj: str | None
    ) -> Record:
        """The whole model and its side files, from its source or the store."""
        backend = self._plugins.backend_for(ref)
        return await resolving.resolve(backend, ref, self._store, progress, strategy, mmproj)

    async def learn(self, head: str, status: ModelStatus, ref: str = "") -> Weights | None:
        """The weights that a peer is serving. Even after a restart, `ref` then means them."""
        weights = await self._transfers.learn(head, status)
        if weights and ref and self._saved.get(ref) != weights.sha256:
            self._saved[ref] = weights.sha256
            self._store.learnt.put(Learnt(weights.model, weights.manifest, ref))
        return weights

    async def doubt(self, weights: Weights, peers: Iterable[str]) -> None:
        """Have this node and those peers check their blobs, whatever their stamps say."""
        self.library.doubt(weights.manifest.blobs)
        with anyio.move_on_after(DOUBT_SECONDS):
            async with anyio.create_task_group() as tasks:
                for peer in peers:
                    tasks.start_soon(self._transfers.holdings, peer, weights.sha256, True)

    def without_layers(self, weights: Weights) -> tuple[Backend, Model]:
        """Enough of weights that were obtained to tokenize and to plan."""
        backend = self._plugins.backend_named(weights.manifest.backend)
        return backend, self.library.model(weights.manifest, range(0))

    def _learnt(self, ref: str) -> Weights | None:
        """A file on this machine means what it holds now."""
        learnt = None if os.path.lexists(ref) else self._store.learnt.get(ref)
        return self.library.know(learnt.id, learnt.manifest) if learnt else None

    async def _held_by_mesh(self, weights: Weights) -> bool:
        missing = {blob.sha256 for blob in self.library.missing(weights.manifest.blobs)}
        for peer, advert in self._mesh.members().values():
            if missing and weights.sha256 in advert.holds:
                missing -= (await self._transfers.holdings(peer.id, weights.sha256)).blobs
        return not missing
