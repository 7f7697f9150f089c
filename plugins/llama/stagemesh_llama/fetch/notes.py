"""What the store remembers of a REF that was fetched, so that it keeps meaning the same weights."""

import hashlib
import os
import re
from contextlib import suppress
from pathlib import Path

import msgspec
import structlog
from msgspec import Struct
from msgspec.structs import replace

from stagemesh import Progress, Store
from stagemesh_llama.fetch import importer
from stagemesh_llama.fetch.naming import Hub, label, parse

SHA256 = re.compile("[0-9a-f]{64}")
MANIFEST = "manifest"
_IN_THE_CACHE = re.compile(r".*/models--[^/]+/snapshots/(?P<commit>[^/]+)/(?P<name>.+)")
_PIECE = 1 << 20

log = structlog.get_logger()


class File(Struct, frozen=True, omit_defaults=True):
    path: str
    key: str = ""
    """If it is one of the store's, which checks those itself."""
    sha256: str = ""
    """If it is in the hub's cache, and the hash is known."""
    stamp: str = ""
    """When it last had that hash."""

    def checked(self, store: Store, progress: Progress) -> "File | None":
        """None if it is gone or damaged. It is read only if it may have changed."""
        if self.key:
            return replace(self, path=str(found)) if (found := store.find(self.key)) else None
        path = Path(self.path)
        if not path.exists():
            return None
        stat, hasher = path.stat(), hashlib.sha256()
        if not self.sha256 or self.stamp == _stamp(stat):
            return self
        with path.open("rb") as file:
            while piece := file.read(_PIECE):
                hasher.update(piece)
                progress(f"Checking {path.name}", file.tell(), stat.st_size)
        if hasher.hexdigest() != self.sha256:
            log.warning("a file in the hub's cache is damaged, and is not used", path=self.path)
            return None
        return replace(self, stamp=_stamp(stat))


class Note(Struct, frozen=True, omit_defaults=True):
    files: dict[str, File]
    """The model's, in shard order. If they are a repository's, by their names there."""
    commit: str | None = None
    side_files: dict[str, str] = {}
    imported: int = 0
    """The importer's revision, if that made the model."""
    sources: dict[str, File] = {}
    """The repository's files that it was imported from, or a registry's `MANIFEST` and blobs."""
    partial: bool = False
    """The hub could not be reached, so the repository may have more files than were seen."""

    @property
    def paths(self) -> list[Path]:
        return [Path(file.path) for file in self.files.values()]

    @property
    def outdated(self) -> bool:
        return 0 < self.imported < importer.REVISION

    def checked(self, store: Store, progress: Progress) -> "Note | None":
        """None unless all of the model's files are whole."""
        whole = {name: now for name, f in self.files.items() if (now := f.checked(store, progress))}
        return replace(self, files=whole) if len(whole) == len(self.files) else None


def linked_hash(path: Path) -> str | None:
    """The SHA-256 of a file in the hub's cache, which is the name of what it links to.

    That may be a link too, to a file that repositories share, and whose name is another hash.
    """
    name = path.readlink().name if path.is_symlink() else ""
    return name if SHA256.fullmatch(name) else None


def stored(ref: str, store: Store) -> list[Path]:
    """The files that hold a REF's note, the newest first."""
    keys = dict.fromkeys((_key(ref), ref, _side_key(ref)))
    return list(filter(None, map(store.find, keys)))


def read(ref: str, store: Store) -> Note | None:
    if path := store.find(_key(ref)) or store.find(ref):
        with suppress(msgspec.DecodeError):
            note: Note | list[str] = msgspec.json.decode(path.read_bytes(), type=Note | list[str])
            return note if isinstance(note, Note) else _from_0_1(ref, note, path, store)
    return None


def write(ref: str, note: Note, store: Store) -> None:
    if not store.find(_key(ref)) or note != read(ref, store):
        with store.make(_key(ref)) as path:
            path.write_bytes(msgspec.json.encode(note))
        for superseded in stored(ref, store)[1:]:
            superseded.unlink(missing_ok=True)


def _key(ref: str) -> str:
    """A key's end shows in its file's name."""
    shown = label(ref)
    return ref if shown == ref else f"{hashlib.sha256(os.fsencode(ref)).hexdigest()} {shown}"


def _side_key(ref: str) -> str:
    return f"side files of {ref}"


def _from_0_1(ref: str, paths: list[str], note: Path, store: Store) -> Note:
    """Version 0.1 kept only the paths, and the side files apart."""
    kept = store.find(_side_key(ref))
    sides = msgspec.json.decode(kept.read_bytes(), type=dict[str, str]) if kept else {}
    files, commit = {}, None
    for path in paths:
        if not (cached := _IN_THE_CACHE.fullmatch(path)):
            files[path] = File(path)
            continue
        stat = Path(path).stat() if Path(path).exists() else None
        stamp = _stamp(stat) if stat and stat.st_ctime_ns <= note.stat().st_mtime_ns else ""
        files[cached["name"]] = File(path, sha256=linked_hash(Path(path)) or "", stamp=stamp)
        commit = cached["commit"]
    if commit:  # those that are still to be fetched must be of the model's commit
        pinned = {kind: f"{side.partition('@')[0]}@{commit}" for kind, side in sides.items()}
        sides = {kind: side if store.find(side) else pinned[kind] for kind, side in sides.items()}
    imported = not commit and isinstance(parse(ref, lambda _: False), Hub)
    return Note(files, commit, sides, int(imported))


def _stamp(stat: os.stat_result) -> str:
    return f"{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"
