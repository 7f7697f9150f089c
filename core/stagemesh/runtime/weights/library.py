"""The models of which this node has blobs, and where those lie."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import anyio

from stagemesh.backend import Blob, Extent, Manifest, Model
from stagemesh.runtime.weights.store import ModelStore


class Weights:
    """One model's weights, wherever in the mesh its blobs are."""

    def __init__(self, model: str, manifest: Manifest) -> None:
        self.model = model
        self.manifest = manifest
        self.sha256 = manifest.sha256
        self.fetching = anyio.Lock()


class Library:
    def __init__(self, store: ModelStore) -> None:
        self.store = store
        self.known: dict[str, Weights] = {}
        """By the manifest's hash, since two nodes may give one id to different weights."""
        self.in_use: Counter[str] = Counter()
        """The hashes of the blobs of stages that are loading or running. They are not evicted."""
        self._resolved: dict[str, Extent] = {}

    @contextmanager
    def using(self, blobs: Sequence[Blob]) -> Iterator[None]:
        hashes = Counter(blob.sha256 for blob in blobs)
        self.in_use += hashes
        try:
            yield
        finally:
            self.in_use -= hashes

    def know(self, model_id: str, manifest: Manifest) -> Weights:
        weights = Weights(model_id, manifest)
        return self.known.setdefault(weights.sha256, weights)

    def add(self, model_id: str, model: Model) -> Weights:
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
