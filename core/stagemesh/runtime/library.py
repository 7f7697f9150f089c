"""The models of which this node has blobs, and where those lie."""

from collections.abc import Sequence

from stagemesh.backend import Blob, Extent, Manifest, Model
from stagemesh.runtime.store import ModelStore


class Library:
    def __init__(self, store: ModelStore) -> None:
        self.store = store
        self.manifests: dict[str, Manifest] = {}
        """By model id."""
        self.hashes: dict[str, str] = {}
        self._resolved: dict[str, Extent] = {}

    def know(self, model_id: str, manifest: Manifest) -> None:
        self.manifests[model_id] = manifest
        self.hashes[model_id] = manifest.sha256

    def add(self, model_id: str, model: Model) -> None:
        """A model that was resolved here, and so is whole."""
        self.know(model_id, model.manifest)
        self._resolved.update(model.extents)

    def locate(self, blob: Blob) -> Extent | None:
        return self._resolved.get(blob.sha256) or self.store.locate(blob)

    def missing(self, blobs: Sequence[Blob]) -> list[Blob]:
        return list({blob.sha256: blob for blob in blobs if not self.locate(blob)}.values())

    def model(self, manifest: Manifest, layers: range) -> Model:
        located = {blob.sha256: self.locate(blob) for blob in manifest.needed(layers)}
        return Model(manifest, {key: extent for key, extent in located.items() if extent})
