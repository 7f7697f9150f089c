"""The models that are whole in the store. Other processes add and remove them."""

from pathlib import Path

from stagemesh.runtime.weights.records import paths_of
from stagemesh.runtime.weights.stamps import Stamp, stamp
from stagemesh.runtime.weights.store import ModelStore


class StoredModels:
    """It is asked with every heartbeat, so it reads the records only when they have changed."""

    def __init__(self, store: ModelStore) -> None:
        self.seeing: set[str] = set()
        """The ids of those that have a projector of their own, as of the last call."""
        self._records = store.records
        self._seen: Stamp | None = None
        self._models: list[tuple[str, str, list[Path]]] = []

    def __call__(self) -> dict[str, str]:
        """Each one's REF, by its id."""
        if (now := stamp(self._records.folder)) != self._seen:
            self._seen, records = now, list(self._records)
            self._models = [(each.id, each.ref, paths_of(each.model)) for each in records]
            self.seeing = {
                each.id
                for each in records
                if each.model.manifest.projector and "mmproj" in each.model.side_files
            }
        return {key: ref for key, ref, paths in self._models if all(map(Path.exists, paths))}
