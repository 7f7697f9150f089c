"""The store's presets. All of it blocks."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import msgspec
import structlog
from msgspec.structs import replace

from stagemesh.errors import UsageError
from stagemesh.presets import Preset
from stagemesh.runtime import records
from stagemesh.runtime.weights.unfinished import NAMED, Unfinished, file_name

log = structlog.get_logger()


class PresetRecord(records.Versioned, frozen=True, kw_only=True):
    preset: Preset


class StoredPresets:
    """A file for each name, in any letter case.

    One that is removed leaves its name with no model, so that a peer's copy cannot bring it back.
    """

    def __init__(self, folder: Path, unfinished: Unfinished) -> None:
        self.folder = folder
        self._unfinished = unfinished

    def __iter__(self) -> Iterator[Preset]:
        return (each for each in self.with_removed() if each.model)

    def with_removed(self) -> list[Preset]:
        found = []
        for path in self.folder.glob(NAMED):
            try:
                found.append(_read(path))
            except UsageError as error:
                log.warning("a preset is left out", reason=str(error))
        return sorted(filter(None, found), key=lambda each: each.name.casefold())

    def get(self, name: str) -> Preset | None:
        found = self._last(name)
        return found if found and found.model else None

    def put(self, preset: Preset) -> Preset:
        """It is later than the one that it replaces, whatever the clocks say."""

        def later(last: Preset | None) -> Preset:
            if last and last.name == preset.name and last.does_as(preset):
                return last
            after = math.nextafter(last.modified, math.inf) if last else 0.0
            return replace(preset, modified=max(time.time(), after))

        return self._change(preset.name, later)

    def remove(self, name: str) -> None:
        if self.get(name):
            self.put(Preset(name=name, model=""))

    def merge(self, preset: Preset) -> None:
        """Keep a peer's, if it is the later."""
        self._change(preset.name, lambda last: max(last or preset, preset, key=_age))

    def _last(self, name: str) -> Preset | None:
        with suppress(UsageError):  # a damaged one has been reported, and may be replaced
            return _read(self._path(name))
        return None

    def _change(self, name: str, change: Callable[[Preset | None], Preset]) -> Preset:
        with self._unfinished.writing(self._path(name)) as (_, file):  # which locks others out
            self.folder.mkdir(exist_ok=True)
            if (preset := change(last := self._last(name))) != last:
                file.write(msgspec.json.format(msgspec.json.encode(PresetRecord(preset=preset))))
        return preset

    def _path(self, name: str) -> Path:
        return self.folder / file_name(name.casefold())


def _age(preset: Preset) -> tuple[float, str]:
    return preset.modified, repr(preset)


def _read(path: Path) -> Preset | None:
    record = records.read(path, PresetRecord, "Create that preset again.")
    return record.preset if record else None
