"""The model store: a folder of opaque files that several processes may share.

version       the layout's version
files/        what backends have made, by key
peers/        other nodes' blobs, by hash; the least recently used are evicted
models/       one record for each model that was resolved here
unfinished/   files being written, each locked by its writer and renamed once it is whole
"""

import errno
import fcntl
import hashlib
import os
import re
import shutil
import time
import uuid
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from io import BufferedRandom
from pathlib import Path

import msgspec
from msgspec import Struct

from stagemesh.backend import Blob, Extent, Model
from stagemesh.errors import MeshError, UsageError

VERSION = 1
RESUME_SECONDS = 7 * 24 * 3600
"""How long an interrupted download or transfer is kept, to be continued."""
IDLE_PEER_BYTES = 32 << 30
"""With no limit given, how much is kept of the peers' blobs that no stage is using."""


class Record(Struct, frozen=True):
    id: str
    ref: str
    model: Model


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

    @property
    def intact(self) -> bool:
        return self.offset == self._blob.size and self._hash.hexdigest() == self._blob.sha256


class ModelStore:
    def __init__(self, folder: Path, peer_limit: int | None = None) -> None:
        self.folder = folder.absolute()
        self._peer_limit = peer_limit
        self._files = self.folder / "files"
        self._peers = self.folder / "peers"
        self._models = self.folder / "models"
        self._unfinished = self.folder / "unfinished"
        try:
            self._open()
        except OSError as error:
            raise UsageError(
                f"The model store {folder} cannot be used: {error.strerror}. "
                "Name another folder with --cache-dir."
            ) from error

    def find(self, key: str) -> Path | None:
        path = self._files / _file_name(key)
        return path if path.exists() else None

    @contextmanager
    def make(self, key: str, *, resume: bool = False) -> Iterator[Path]:
        with self._writing(self._files / _file_name(key), resume=resume) as (path, _):
            yield path

    def locate(self, blob: Blob) -> Extent | None:
        """A peer's blob that was kept here. Asking for it counts as using it."""
        path = self._peer_path(blob)
        with suppress(FileNotFoundError):
            if path.stat().st_size == blob.size:
                os.utime(path)
                return Extent(str(path))
        return None

    def received(self, blob: Blob) -> int:
        """How much of a blob an interrupted transfer has left."""
        with suppress(FileNotFoundError):
            return (self._unfinished / f"{self._peer_path(blob).name}.resume").stat().st_size
        return 0

    @contextmanager
    def receive(self, blob: Blob) -> Iterator[Receiver]:
        """Keep a peer's blob. If the block is interrupted, the next one goes on from there."""
        with self._writing(self._peer_path(blob), resume=True, wait=False) as (path, file):
            receiver = Receiver(blob, file)
            yield receiver
            if not receiver.intact:
                path.unlink()
                raise MeshError(f"{blob.name} arrived damaged: its size or SHA-256 is wrong.")

    def make_room(self, wanted: Sequence[Blob], keep: Collection[str]) -> None:
        """Evict peers' blobs, but none whose hash is in `keep`, until `wanted` will fit."""
        sizes = {blob.sha256: blob.size for blob in wanted}
        held = self._held()
        coming = sum(sizes.values()) - sum(s.st_size for p, s in held if p.stem in sizes)
        spare = [(p, s.st_size) for p, s in held if p.stem not in sizes and p.stem not in keep]
        evictable = sum(size for _, size in spare)

        excess = coming - shutil.disk_usage(self.folder).free
        if excess > evictable:
            raise MeshError(
                f"The disk of {self.folder} is {_megabytes(excess - evictable)} short for these "
                "layers. Free some space, or name another folder with --cache-dir."
            )
        if self._peer_limit is None:
            excess = max(excess, evictable - IDLE_PEER_BYTES)
        else:
            total = coming + sum(stat.st_size for _, stat in held)
            if total - evictable > self._peer_limit:
                raise MeshError(
                    f"This node would keep {_megabytes(total - evictable)} of its peers' weights, "
                    f"but --max-peer-cache allows {_megabytes(self._peer_limit)}. Raise it."
                )
            excess = max(excess, total - self._peer_limit)
        for path, size in spare:
            if excess > 0:
                # A process that has mapped the file keeps its pages.
                path.unlink(missing_ok=True)
                excess -= size

    def peer_bytes(self) -> int:
        return sum(stat.st_size for _, stat in self._held())

    def remember(self, model_id: str, ref: str, model: Model) -> Record:
        record = Record(model_id, ref, model)
        with self._writing(self._models / _file_name(model_id), wait=False) as (_, file):
            file.write(msgspec.json.encode(record))
        return record

    def records(self) -> list[Record]:
        found = []
        for path in self._models.iterdir():
            # A record that is damaged or gone is written again when its model is next resolved.
            with suppress(FileNotFoundError, msgspec.DecodeError):
                found.append(msgspec.json.decode(path.read_bytes(), type=Record))
        return sorted(found, key=lambda record: record.id)

    def forget(self, record: Record) -> list[Path]:
        """Remove a model, and return those of its files that are not the store's to delete."""
        (self._models / _file_name(record.id)).unlink(missing_ok=True)
        (self._files / _file_name(record.ref)).unlink(missing_ok=True)
        shared = {path for other in self.records() for path in paths_of(other.model)}
        paths = paths_of(record.model)
        for path in paths:
            if self._owns(path) and path not in shared:
                path.unlink(missing_ok=True)
        return [path for path in paths if not self._owns(path)]

    def _owns(self, path: Path) -> bool:
        return path.parent.resolve() == self._files.resolve()

    def _open(self) -> None:
        marker = self.folder / "version"
        if marker.exists() and (found := marker.read_bytes().strip()) != b"%d" % VERSION:
            raise UsageError(
                f"The model store {self.folder} has layout {found[:20].decode(errors='replace')}, "
                f"and this stagemesh reads layout {VERSION}. Upgrade, or use another --cache-dir."
            )
        for folder in (self._files, self._peers, self._models, self._unfinished):
            folder.mkdir(parents=True, exist_ok=True)
        if not marker.exists():
            with self._writing(marker) as (_, file):
                file.write(b"%d\n" % VERSION)
        for path in self._unfinished.iterdir():
            with suppress(BlockingIOError), _locked(path, wait=False):
                if path.suffix != ".resume" or path.stat().st_mtime < time.time() - RESUME_SECONDS:
                    path.unlink()

    def _peer_path(self, blob: Blob) -> Path:
        if not re.fullmatch("[0-9a-f]{64}", blob.sha256):
            raise MeshError(f"The hash of {blob.name!r} is not a SHA-256.")
        return self._peers / blob.sha256

    def _held(self) -> list[tuple[Path, os.stat_result]]:
        """Peers' blobs, whole or not, the least recently used first."""
        held = []
        for path in (*self._peers.iterdir(), *self._unfinished.glob("?" * 64 + ".resume")):
            with suppress(FileNotFoundError):
                held.append((path, path.stat()))
        return sorted(held, key=lambda entry: entry[1].st_mtime_ns)

    @contextmanager
    def _writing(
        self, target: Path, *, resume: bool = False, wait: bool = True
    ) -> Iterator[tuple[Path, BufferedRandom]]:
        """A file that becomes `target` once the block has ended well."""
        path = self._unfinished / (target.name + (".resume" if resume else ".part"))
        try:
            with ExitStack() as stack:
                try:
                    file = stack.enter_context(_locked(path, wait=wait))
                except BlockingIOError:
                    path, resume = self._unfinished / f"{uuid.uuid4().hex}.part", False
                    file = stack.enter_context(_locked(path, wait=True))
                if not resume:
                    file.truncate()
                try:
                    yield path, file
                    file.flush()
                    os.fsync(file.fileno())
                except BaseException as error:
                    if not resume or _is_full(error):
                        path.unlink(missing_ok=True)
                    raise
                if target.exists() and not path.stat().st_size:
                    path.unlink()
                else:
                    path.replace(target)
        except OSError as error:
            if not _is_full(error):
                raise
            raise UsageError(
                f"The model store {self.folder} cannot grow: {error.strerror}. "
                "Free some space, or name another folder with --cache-dir."
            ) from error


def paths_of(model: Model) -> list[Path]:
    return sorted({Path(extent.path) for extent in model.extents.values()})


@contextmanager
def _locked(path: Path, *, wait: bool) -> Iterator[BufferedRandom]:
    while True:
        with os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT, 0o666), "r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            try:
                current = os.path.samestat(os.fstat(file.fileno()), path.stat())
            except FileNotFoundError:
                current = False
            # Otherwise the previous holder has published or removed the file that we locked.
            if current:
                yield file
                return


def _file_name(key: str) -> str:
    """Unique by its hash, and recognizable by its end. It is never as long as a blob's name."""
    readable = re.sub(r"[^A-Za-z0-9._-]+", "-", key)[-44:]
    return f"{hashlib.sha256(os.fsencode(key)).hexdigest()[:16]}-{readable}"


def _is_full(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def _megabytes(size: int) -> str:
    return f"{size / 1e6:,.1f} MB"
