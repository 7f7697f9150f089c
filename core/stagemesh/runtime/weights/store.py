"""The model store: a folder of opaque files that several processes may share.

version       the layout's version
files/        what backends have made, by key
peers/        other nodes' blobs and slices of them, by hash; the least recently used are evicted
seals/        for each of those two's files, its hash and its stamp when it had that hash
models/       one record for each model that was resolved here
presets/      one record for each preset
manifests/    those of the models that peers' blobs belong to
slices/       for each model that was shared out from here, the hashes of its slices
unfinished/   files being written

A store may lack `seals/`, `presets/`, `manifests/` and `slices/`, and a reader may ignore them.
"""

import hashlib
import os
import re
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence, Set
from contextlib import AbstractContextManager, contextmanager, suppress
from io import BufferedRandom
from pathlib import Path

import structlog

from stagemesh.backend import Blob, Extent
from stagemesh.errors import MeshError, UsageError
from stagemesh.runtime.weights.hashing import digest
from stagemesh.runtime.weights.presets import StoredPresets
from stagemesh.runtime.weights.records import Entries, Learnt, Record, Sliced, own_files, paths_of
from stagemesh.runtime.weights.stamps import Seal, Seals, stamp
from stagemesh.runtime.weights.unfinished import HASHED, NAMED, Unfinished, file_name
from stagemesh.runtime.writing import if_unshared, sharing
from stagemesh.system import uncache

__all__ = ["ModelStore", "paths_of"]

VERSION = 1
IDLE_PEER_BYTES = 32 << 30
"""With no limit given, how much is kept of the peers' blobs that no stage is using."""

log = structlog.get_logger()


class NoRoomError(MeshError):
    pass


class Receiver:
    """Takes a blob's bytes in order, from `offset` on."""

    def __init__(self, blob: Blob, file: BufferedRandom) -> None:
        self._blob = blob
        self._file = file
        self._hash = hashlib.file_digest(file, "sha256")
        self.offset = file.tell()

    def write(self, data: bytes | memoryview) -> None:
        if self.offset + len(data) > self._blob.size:
            raise MeshError(f"{self._blob.name} is longer than its {self._blob.size} bytes.")
        self._file.write(data)
        self._hash.update(data)
        self.offset += len(data)

    def uncache(self) -> None:
        self._file.flush()
        os.fsync(self._file.fileno())
        uncache(self._file.fileno())

    @property
    def intact(self) -> bool:
        return self.offset == self._blob.size and self._hash.hexdigest() == self._blob.sha256


class ModelStore:
    def __init__(self, folder: Path, peer_limit: int | None = None) -> None:
        self.folder = folder.absolute()
        self._peer_limit = peer_limit
        self._files = self.folder / "files"
        self._peers = self.folder / "peers"
        self._unfinished = Unfinished(self.folder / "unfinished")
        self.seals = Seals(self.folder / "seals")
        self.records = Entries(self.folder / "models", Record, self._unfinished)
        self.presets = StoredPresets(self.folder / "presets", self._unfinished)
        self.learnt = Entries(self.folder / "manifests", Learnt, self._unfinished)
        self.sliced = Entries(self.folder / "slices", Sliced, self._unfinished)
        try:
            self._open()
        except OSError as error:
            raise UsageError(
                f"The model store {folder} cannot be used: {error.strerror}. "
                "Name another folder with --cache-dir."
            ) from error

    def find(self, key: str) -> Path | None:
        path = self._files / file_name(key)
        return path if self.intact(path) else None

    @contextmanager
    def make(self, key: str, *, resume: bool = False) -> Iterator[Path]:
        target = self._files / file_name(key)
        with self._unfinished.writing(target, resume=resume, publish=self._publish) as (path, _):
            yield path

    def intact(self, path: Path) -> bool:
        """Whether a made file is there. If it may have changed it is read, and goes if it has."""
        seal, before = self.seals.get(path), stamp(path)
        if not (seal and before) or seal.stamp == before:
            return before is not None
        if digest(Extent(str(path)), before.size) == seal.sha256:
            self.seals.put(path, Seal(seal.sha256, before))
        elif self.seals.get(path) == seal:  # or another process has just made it anew
            self.discard_damaged(path)
        return path.exists()

    def discard_damaged(self, path: Path) -> None:
        log.warning("a stored file is damaged, and will be fetched again", path=str(path))
        self.discard(path)

    def discard(self, path: Path) -> None:
        # A process that has mapped the file keeps its pages.
        path.unlink(missing_ok=True)
        self.seals.drop(path)

    def owns(self, path: Path | str) -> bool:
        return Path(path).match(NAMED) and Path(path).parent.resolve() == self._files.resolve()

    def sealed(self) -> list[tuple[Path, str]]:
        """Every file whose hash is known, with that hash."""
        made = [
            (path, seal.sha256) for path in self._files.iterdir() if (seal := self.seals.get(path))
        ]
        return sorted([*made, *((self._peers / name, name) for name in self.peer_hashes())])

    def peer_hashes(self) -> set[str]:
        return {path.name for path in self._peers.glob(HASHED)}

    def locate(self, blob: Blob) -> Extent | None:
        """A peer's blob that was kept here, whether or not its seal holds."""
        path = self._peer_path(blob)
        return Extent(str(path)) if path.exists() else None

    def received(self, blob: Blob) -> int:
        """How much of a blob an interrupted transfer has left."""
        found = stamp(self._unfinished.folder / f"{self._peer_path(blob).name}.resume")
        return found.size if found else 0

    @contextmanager
    def receive(self, blob: Blob) -> Iterator[Receiver]:
        """Keep a peer's blob. If the block is interrupted, the next one goes on from there."""
        target = self._peer_path(blob)
        with self._unfinished.writing(target, resume=True, wait=False) as (path, file):
            receiver = Receiver(blob, file)
            yield receiver
            if not receiver.intact:
                path.unlink()
                raise MeshError(f"{blob.name} arrived damaged: its size or SHA-256 is wrong.")
        self.seals.put(target, Seal(blob.sha256, stamp(target)))

    def make_room(self, wanted: Sequence[Blob], keep: Collection[str], reserve: int = 0) -> None:
        """Evict peers' blobs, but none whose hash is in `keep`, until `wanted` will fit.

        They must leave `reserve` bytes of the disk free.
        """
        sizes = {blob.sha256: blob.size for blob in wanted}
        held = self._held()
        coming = sum(sizes.values()) - sum(s.st_size for p, s in held if p.stem in sizes)
        spare = [(p, s.st_size) for p, s in held if p.stem not in sizes and p.stem not in keep]
        evictable = sum(size for _, size in spare)

        excess = coming + reserve - shutil.disk_usage(self.folder).free
        if excess > evictable:
            raise NoRoomError(
                f"The disk of {self.folder} is {_megabytes(excess - evictable)} short for these "
                "layers. Free some space, or name another folder with --cache-dir."
            )
        if self._peer_limit is None:
            excess = max(excess, evictable - IDLE_PEER_BYTES)
        else:
            total = coming + sum(stat.st_size for _, stat in held)
            if total - evictable > self._peer_limit:
                raise NoRoomError(
                    f"This node would keep {_megabytes(total - evictable)} of its peers' weights, "
                    f"but --max-peer-cache allows {_megabytes(self._peer_limit)}. Raise it."
                )
            excess = max(excess, total - self._peer_limit)
        for path, size in spare:
            if excess > 0:
                self.discard(path)
                excess -= size

    def peer_bytes(self) -> int:
        return sum(stat.st_size for _, stat in self._held())

    def size(self) -> int:
        paths = *self.made(), *self._peers.glob(HASHED), *self._unfinished.folder.iterdir()
        return sum(found.size for found in map(stamp, paths) if found)

    def made(self) -> list[Path]:
        return list(self._files.glob(NAMED))

    def discard_peers(self, hashes: Iterable[str]) -> None:
        for name in self.peer_hashes().intersection(hashes):
            self.discard(self._peers / name)

    def drop_unfinished(self, *, peers_only: bool) -> None:
        """What interrupted downloads and transfers have left."""
        self._unfinished.sweep(0, (HASHED,) if peers_only else (NAMED, HASHED))

    def adding(self) -> AbstractContextManager[None]:
        """While a model is being fetched, since no record names its files yet."""
        return sharing(self._files)

    def unless_adding(self) -> AbstractContextManager[bool]:
        return if_unshared(self._files)

    def lending(self) -> AbstractContextManager[None]:
        """While a stage needs peers' blobs."""
        return sharing(self._peers)

    def unless_lending(self) -> AbstractContextManager[bool]:
        return if_unshared(self._peers)

    def keep(self, record: Record) -> Record:
        """Record a model. An import of it that has been made anew is deleted."""
        earlier = self.records.get(record.id)
        self.records.put(record)
        if earlier and (stale := {*own_files(earlier.model)} - {*paths_of(record.model)}):
            self.discard_unused(stale, lambda _: ())
        return record

    def forget(
        self,
        record: Record,
        files: Callable[[str], Iterable[Path]] = lambda ref: (),
        keep: Set[Path] = frozenset(),
    ) -> list[Path]:
        """Remove a model, and return those of its files that are not the store's to delete.

        `files` gives all else that is kept for a REF.
        """
        paths = {*paths_of(record.model), *files(record.ref)}
        self.records.remove(record.id)
        self.learnt.remove(record.ref)
        self.discard_unused(paths - keep, files)
        self.sweep_slice_hashes()
        return sorted(path for path in paths if not self.owns(path))

    def sweep_slice_hashes(self) -> None:
        """Drop those of models that the store no longer knows."""
        if stale := {each.key for each in self.sliced}:
            stale -= {record.model.manifest.bare_sha256 for record in self.records}
            stale -= {each.manifest.bare_sha256 for each in self.learnt}
        for key in stale:
            self.sliced.remove(key)

    def discard_unused(self, paths: set[Path], files: Callable[[str], Iterable[Path]]) -> None:
        used = {path for r in self.records for path in (*paths_of(r.model), *files(r.ref))}
        for path in filter(self.owns, paths - used):
            self.discard(path)

    def _publish(self, path: Path, target: Path) -> None:
        sha256 = digest(Extent(str(path)), path.stat().st_size)
        self.seals.drop(target)
        path.replace(target)
        self.seals.put(target, Seal(sha256, stamp(target)))

    def _open(self) -> None:
        marker = self.folder / "version"
        if marker.exists() and (found := marker.read_bytes().strip()) != b"%d" % VERSION:
            raise UsageError(
                f"The model store {self.folder} has layout {found[:20].decode(errors='replace')}, "
                f"and this stagemesh reads layout {VERSION}. Upgrade, or use another --cache-dir."
            )
        if not self.folder.exists():
            self.folder.mkdir(0o700, parents=True, exist_ok=True)  # a REF may hold a password
        for folder in (self._files, self._peers, self.records.folder, self._unfinished.folder):
            folder.mkdir(parents=True, exist_ok=True)
        if not marker.exists():
            with self._unfinished.writing(marker) as (_, file):
                file.write(b"%d\n" % VERSION)
        self._unfinished.sweep()

    def _peer_path(self, blob: Blob) -> Path:
        if not re.fullmatch("[0-9a-f]{64}", blob.sha256):
            raise MeshError(f"The hash of {blob.name!r} is not a SHA-256.")
        return self._peers / blob.sha256

    def _held(self) -> list[tuple[Path, os.stat_result]]:
        """Peers' blobs, whole or not, the least recently used first."""
        held = []
        for path in (*self._peers.glob(HASHED), *self._unfinished.folder.glob(f"{HASHED}.resume")):
            with suppress(FileNotFoundError):
                held.append((path, path.stat()))
        return sorted(held, key=lambda entry: self.seals.used_ns(entry[0]) or entry[1].st_mtime_ns)


def _megabytes(size: int) -> str:
    return f"{size / 1e6:,.1f} MB"
