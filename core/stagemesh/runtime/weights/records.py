"""What the store remembers of models. All of it blocks."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Generic, TypeVar

import msgspec
import structlog
from msgspec import Struct
from msgspec.structs import replace

from stagemesh.backend import Blob, Manifest, Model, Progress, StandIn
from stagemesh.errors import UsageError
from stagemesh.runtime.weights.hashing import true_hashes, with_hashes
from stagemesh.runtime.weights.stamps import Stamp, stamp
from stagemesh.runtime.weights.unfinished import NAMED, StoreFullError, Unfinished, file_name

_OLD_DRAFTER = re.compile(rb'"mtp":true(?:,"drafter":"(\w*)")?')
"""How version 0.1 wrote `Manifest.attached`."""

log = structlog.get_logger()


class Record(Struct, frozen=True):
    """A model that was resolved here."""

    id: str
    ref: str
    """As `Backend.locate` spells it."""
    model: Model
    stamps: dict[str, Stamp] = {}
    """Its files', by path, when it was."""
    stand_in: StandIn | None = None
    """What named its weights before they were hashed."""

    @property
    def key(self) -> str:
        return self.id

    @property
    def present(self) -> bool:
        return all(path.exists() for path in paths_of(self.model))

    def changed(self) -> list[str]:
        return [path for path, then in self.stamps.items() if stamp(path) != then]

    def hashed(self, progress: Progress) -> "Record":
        if self.model.manifest.hashed:
            return self
        model = with_hashes(self.model, true_hashes(self.model, progress))
        for path in self.changed():
            raise UsageError(f"{path} changed while it was hashed. Try again once it is whole.")
        return replace(self, model=model)

    def migrated(self, path: Path) -> "Record":
        """Version 0.1 kept a REF as it was typed, and at first no stamps."""
        record = self
        if not record.stamps:  # but it wrote the record at every use
            written = path.stat().st_mtime_ns
            stamps = {str(each): stamp(each) for each in paths_of(record.model)}
            older = {each: now for each, now in stamps.items() if now and now.changed_ns <= written}
            record = replace(record, stamps=older)
        # Its one backend kept a file under each REF that was no path. A relative path has lost its
        # working folder, so it now means the files that it led to then.
        fetched = (
            "://" in record.ref or (path.parent.parent / "files" / file_name(record.ref)).exists()
        )
        relative = not (record.stand_in or fetched or Path(record.ref).is_absolute())
        if relative and record.model.manifest.backend == "llama":
            return replace(record, ref=str(own_files(record.model)[0]))
        return record


class Learnt(Struct, frozen=True):
    """The manifest of a model that a peer served, and of which blobs were fetched."""

    id: str
    manifest: Manifest
    ref: str = ""
    """Under which this node was asked for the model too, if it was."""
    slices: tuple[Blob, ...] = ()
    """Those of its blobs' slices that were fetched."""

    @property
    def key(self) -> str:
        return self.ref or str(self.manifest.sha256)

    @property
    def blobs(self) -> tuple[Blob, ...]:
        return self.manifest.blobs + self.slices

    def migrated(self, path: Path) -> "Learnt":
        return self


class Sliced(Struct, frozen=True):
    """The hashes of slices of a model's blobs, which are slow to find again."""

    id: str
    key: str
    """Its manifest's `bare_sha256`."""
    hashes: dict[str, str]

    def migrated(self, path: Path) -> "Sliced":
        return self


Entry = TypeVar("Entry", Record, Learnt, Sliced)


class Entries(Generic[Entry]):
    """A folder with a JSON file for each."""

    def __init__(self, folder: Path, kind: type[Entry], unfinished: Unfinished) -> None:
        self.folder = folder
        self._kind: type[Entry] = kind
        self._unfinished = unfinished

    def __iter__(self) -> Iterator[Entry]:
        found = filter(None, map(self._read, self.folder.glob(NAMED)))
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
            stored = _OLD_DRAFTER.sub(_attached, path.read_bytes())
            return msgspec.json.decode(stored, type=self._kind).migrated(path)
        return None


def _attached(old: re.Match[bytes]) -> bytes:
    return b'"attached":"%b"' % (old[1] or b"mtp")


def paths_of(model: Model) -> list[Path]:
    return sorted({Path(extent.path) for extent in model.extents.values()})


def own_files(model: Model) -> list[Path]:
    """Those that hold its layers, less any side file."""
    manifest = model.manifest
    sides = manifest.ATTACHED, manifest.PROJECTOR
    own = (blob for blob in manifest.blobs if blob.layers and not blob.name.startswith(sides))
    return sorted({Path(model.extents[blob.sha256].path) for blob in own})
