"""The models that are whole in the store. Other processes add and remove them."""

from pathlib import Path

from stagemesh.backend import Model
from stagemesh.runtime.weights.records import paths_of
from stagemesh.runtime.weights.stamps import Stamp, stamp
from stagemesh.runtime.weights.store import ModelStore
from stagemesh.status import StoredStatus


class StoredModels:
    """It is asked with every heartbeat, so it reads the records only when they have changed."""

    def __init__(self, store: ModelStore, projectors: bool = True) -> None:
        self.details: dict[str, StoredStatus] = {}
        """By id, as of the last call."""
        self._projectors = projectors
        self._records = store.records
        self._seen: Stamp | None = None
        self._models: list[tuple[str, str, list[Path]]] = []

    def __call__(self) -> dict[str, str]:
        """Each one's REF, by its id."""
        if (now := stamp(self._records.folder)) != self._seen:
            self._seen, records = now, list(self._records)
            self._models = [(each.id, each.ref, paths_of(each.model)) for each in records]
            self.details = {each.id: self._describe(each.model) for each in records}
        return {key: ref for key, ref, paths in self._models if all(map(Path.exists, paths))}

    def _describe(self, model: Model) -> StoredStatus:
        manifest = model.manifest
        sees = self._projectors and bool(manifest.projector) and "mmproj" in model.side_files
        return StoredStatus(
            architecture=manifest.architecture,
            weight_bytes=manifest.size,
            purpose=manifest.purpose,
            takes_images=sees,
        )
