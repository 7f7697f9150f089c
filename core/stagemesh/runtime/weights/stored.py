"""The models and presets that are in the store. Other processes add and remove them."""

import math
from collections.abc import Callable
from pathlib import Path

import anyio

from stagemesh.config.settings import NO_PROJECTOR, ModelSettings
from stagemesh.placement.fit import choices
from stagemesh.presets import Preset
from stagemesh.runtime import disk
from stagemesh.runtime.peers.adverts import Entry, Why
from stagemesh.runtime.weights.records import Record, paths_of
from stagemesh.runtime.weights.stamps import Stamp, stamp
from stagemesh.runtime.weights.store import ModelStore
from stagemesh.status import StoredStatus

LOOK_SECONDS = 1.0
"""Between two looks at the store, and the longest that anyone waits for one."""


class StoredModels:
    def __init__(self, store: ModelStore, defaults: ModelSettings) -> None:
        self._projectors, self._ctx_size = defaults.mmproj != NO_PROJECTOR, defaults.ctx_size
        self._stored_presets = store.presets
        self._presets: tuple[Stamp | None, tuple[Preset, ...]] = None, ()
        self._records = store.records
        self._seen: Stamp | None = None
        self._models: list[tuple[str, Entry, list[Path]]] = []
        self._asked, self._looked = anyio.Event(), anyio.Event()
        self._since = math.inf
        self.entries, self.presets = self._read()
        """The models by id, and the presets with those that were removed, as of the last look."""

    async def run(self, changed: Callable[[], None]) -> None:
        while True:
            looked, self._looked, self._asked = self._looked, anyio.Event(), anyio.Event()
            self._since = anyio.current_time()
            before = self.entries, self.presets
            self.entries, self.presets = await disk.run(self._read, abandon=True)
            self._since = math.inf
            looked.set()
            if (self.entries, self.presets) != before:
                changed()
            with anyio.move_on_after(LOOK_SECONDS):
                await self._asked.wait()

    async def refresh(self) -> None:
        """Afterwards `entries` has all that was stored before, unless the disk has stalled."""
        self._asked.set()
        with anyio.CancelScope(deadline=min(self._since, anyio.current_time()) + LOOK_SECONDS):
            await self._looked.wait()

    def _read(self) -> tuple[dict[str, Entry], tuple[Preset, ...]]:
        if (now := stamp(self._stored_presets.folder)) != self._presets[0]:
            self._presets = now, tuple(self._stored_presets.with_removed())
        if (now := stamp(self._records.folder)) != self._seen:
            self._models = [(r.id, self._entry(r), paths_of(r.model)) for r in self._records]
            self._seen = now
        entries = {
            key: entry if all(map(stamp, paths)) else Entry(Why.MISSING)
            for key, entry, paths in self._models
        }
        return entries, self._presets[1]

    def _entry(self, record: Record) -> Entry:
        manifest, own = record.model.manifest, record.model.manifest.bare_sha256
        sees = self._projectors and bool(manifest.projector) and "mmproj" in record.model.side_files
        stored = StoredStatus(
            architecture=manifest.architecture,
            weight_bytes=manifest.size,
            purpose=manifest.purpose,
            takes_images=sees,
            ctx_size=choices(manifest, self._ctx_size, None)[0][0],
        )
        return Entry(Why.STORED, stored=stored, stored_sha256=own if isinstance(own, str) else None)
