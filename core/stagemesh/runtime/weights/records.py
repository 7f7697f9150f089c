"""What the store remembers of models. All of it can be found out again."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Generic, TypeVar

import msgspec
import structlog
from msgspec import Struct
from msgspec.structs import replace

from stagemesh.backend import Manifest, Model
from stagemesh.runtime.weights.stamps import Stamp, stamp
from stagemesh.runtime.weights.writing import StoreFullError, Unfinished, file_name

log = structlog.get_logger()


class Record(Struct, frozen=True):
    """A model that was resolved here."""

    id: str
    ref: str
    model: Model
    stamps: dict[str, Stamp] = {}
    """Its files', by path, when it was."""

    @property
    def key(self) -> str:
        return self.id

    @property
    def present(self) -> bool:
        return all(path.exists() for path in paths_of(self.model))

    def changed(self) -> list[str]:
        return [path for path, then in self.stamps.items() if stamp(path) != then]


class Learnt(Struct, frozen=True):
    """The manifest of a model that a peer served, and of which blobs were fetched."""

    id: str
    manifest: Manifest
    ref: str = ""
    """Under which this node was asked for the model too, if it was."""

    @property
    def key(self) -> str:
        return self.ref or self.manifest.sha256


Entry = TypeVar("Entry", Record, Learnt)


class Entries(Generic[Entry]):
    """A folder with a JSON file for each."""

    def __init__(self, folder: Path, kind: type[Entry], unfinished: Unfinished) -> None:
        self.folder = folder
        self._kind: type[Entry] = kind
        self._unfinished = unfinished

    def __iter__(self) -> Iterator[Entry]:
        found = filter(None, map(self._read, self.folder.glob("*")))
        return iter(sorted(found, key=lambda entry: entry.id))

    def get(self, key: str) -> Entry | None:
        return self._read(self.folder / file_name(key))

    def put(self, entry: Entry) -> Entry:
        """A full disk is no reason not to serve a model."""
        path, encoded = self.folder / file_name(entry.key), msgspec.json.encode(entry)
        with suppress(FileNotFoundError):
            if path.read_bytes() == encoded:
                return entry
        try:
            with self._unfinished.writing(path, wait=False) as (_, file):
                self.folder.mkdir(exist_ok=True)
                file.write(encoded)
        except StoreFullError as error:
            log.warning("model not recorded", model=entry.id, reason=str(error))
        return entry

    def remove(self, key: str) -> None:
        (self.folder / file_name(key)).unlink(missing_ok=True)

    def _read(self, path: Path) -> Entry | None:
        # One that is damaged or gone is written again when its model is next used.
        with suppress(FileNotFoundError, msgspec.DecodeError, UnicodeDecodeError):
            entry = msgspec.json.decode(path.read_bytes(), type=self._kind)
            if isinstance(entry, Record) and not entry.stamps:
                return replace(entry, stamps=_older_than(path, entry.model))
            return entry
        return None


def paths_of(model: Model) -> list[Path]:
    return sorted({Path(extent.path) for extent in model.extents.values()})


def _older_than(record: Path, model: Model) -> dict[str, Stamp]:
    """Version 0.1 kept no stamps, but wrote the record at every use."""
    written = record.stat().st_mtime_ns
    stamps = {str(path): stamp(path) for path in paths_of(model)}
    return {path: now for path, now in stamps.items() if now and now.changed_ns <= written}
