"""The models of which this node has blobs, and where those lie."""

from collections.abc import Sequence

import anyio

from stagemesh.backend import Blob, Extent, Manifest, Model
from stagemesh.runtime.weights.store import ModelStore


class Shelf:
    """One set of weights."""

    def __init__(self, model: str, manifest: Manifest) -> None:
        self.model = model
        self.manifest = manifest
        self.sha256 = manifest.sha256
        self.fetching = anyio.Lock()


class Library:
    def __init__(self, store: ModelStore) -> None:
        self.store = store
        self.shelves: dict[str, Shelf] = {}
        """By the manifest's hash, since two nodes may give one id to different weights."""
        self._resolved: dict[str, Extent] = {}

    def know(self, model_id: str, manifest: Manifest) -> Shelf:
        shelf = Shelf(model_id, manifest)
        return self.shelves.setdefault(shelf.sha256, shelf)

    def add(self, model_id: str, model: Model) -> Shelf:
        """A model that was resolved here, and so is whole. Its files may have replaced others."""
        paths = {extent.path for extent in model.extents.values()}
        self._resolved = {key: e for key, e in self._resolved.items() if e.path not in paths}
        self._resolved.update(model.extents)
        return self.know(model_id, model.manifest)

    def locate(self, blob: Blob) -> Extent | None:
        return self._resolved.get(blob.sha256) or self.store.locate(blob)

    def missing(self, blobs: Sequence[Blob]) -> list[Blob]:
        return list({blob.sha256: blob for blob in blobs if not self.locate(blob)}.values())

    def model(self, manifest: Manifest, layers: range) -> Model:
        located = {blob.sha256: self.locate(blob) for blob in manifest.needed(layers)}
        return Model(manifest, {key: extent for key, extent in located.items() if extent})
