"""Gets a model's weights to its head: from the mesh if that has them all, else from the source."""

from contextlib import suppress

from stagemesh.backend import Backend, Model, Progress
from stagemesh.config.installed import Plugins
from stagemesh.errors import MeshError
from stagemesh.runtime.peers.view import MeshView
from stagemesh.runtime.weights.library import Weights
from stagemesh.runtime.weights.transfer import Transfers


class Sources:
    def __init__(self, plugins: Plugins, mesh: MeshView, transfers: Transfers) -> None:
        self.model_id = plugins.model_id
        self.learn = transfers.learn
        self._plugins = plugins
        self._mesh = mesh
        self._transfers = transfers
        self._library = transfers.library

    async def obtain(self, ref: str, served: Weights | None, progress: Progress) -> Weights:
        """Afterwards the tokenizer's blobs are on this node, and all the others are in the mesh.

        `served` is what the mesh has been serving under this REF, if anything.
        """
        if served and await self._held_by_mesh(served):
            with suppress(MeshError):
                await self._transfers.fetch(served, served.manifest.needed(range(0)), progress)
                return served
        _, model = await self.resolve(ref, progress)
        return self._library.add(self.model_id(ref), model)

    async def resolve(self, ref: str, progress: Progress) -> tuple[Backend, Model]:
        """The whole model, from its source or the store. Peers are not told of it."""
        backend, store = self._plugins.backend_for(ref), self._library.store
        model = await backend.resolve(ref, store, progress)
        store.remember(self.model_id(ref), ref, model)
        return backend, model

    def without_layers(self, weights: Weights) -> tuple[Backend, Model]:
        """Enough of weights that were obtained to tokenize and to plan."""
        manifest = weights.manifest
        return self._plugins.backend_named(manifest.backend), self._library.model(
            manifest, range(0)
        )

    async def _held_by_mesh(self, weights: Weights) -> bool:
        missing = {blob.sha256 for blob in self._library.missing(weights.manifest.blobs)}
        for peer, advert in self._mesh.members().values():
            if missing and weights.sha256 in advert.holds:
                missing -= (await self._transfers.holdings(peer.id, weights.sha256)).blobs
        return not missing
