"""Tells whether a file may have changed, without reading it."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec
from msgspec import Struct


class Stamp(Struct, frozen=True, array_like=True):
    size: int
    written_ns: int
    changed_ns: int
    """Unlike the time of writing, it cannot be set back. A rename or a new owner moves it too."""

    @classmethod
    def of(cls, stat: os.stat_result) -> "Stamp":
        return cls(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)


def stamp(path: Path | str) -> Stamp | None:
    try:
        return Stamp.of(Path(path).stat())
    except OSError:
        return None


class Seal(Struct, frozen=True, array_like=True):
    sha256: str
    stamp: Stamp | None
    """The file's, when it last had that hash. None: it is in doubt, whatever its stamp."""


class Seals:
    """One small file for each of the store's own. Losing one costs only a check."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._unsaved: dict[str, Seal] = {}
        """Those for which the disk had no room."""

    def get(self, path: Path) -> Seal | None:
        with suppress(OSError, msgspec.DecodeError):
            return self._unsaved.get(path.name) or msgspec.json.decode(
                (self._folder / path.name).read_bytes(), type=Seal
            )
        return None

    def holds(self, path: Path) -> bool:
        seal = self.get(path)
        return bool(seal and seal.stamp and seal.stamp == stamp(path))

    def put(self, path: Path, seal: Seal) -> None:
        self._unsaved[path.name] = seal
        with suppress(OSError):
            self._folder.mkdir(exist_ok=True)
            (self._folder / path.name).write_bytes(msgspec.json.encode(seal))
            self._unsaved.pop(path.name, None)

    def doubt(self, path: Path) -> None:
        if seal := self.get(path):
            self.put(path, Seal(seal.sha256, None))

    def drop(self, path: Path) -> None:
        self._unsaved.pop(path.name, None)
        (self._folder / path.name).unlink(missing_ok=True)

    def use(self, path: Path) -> None:
        """The time of use is kept here, because touching the file would change its stamp."""
        with suppress(OSError):
            os.utime(self._folder / path.name)

    def used_ns(self, path: Path) -> int:
        found = stamp(self._folder / path.name)
        return found.written_ns if found else 0


class WatchedFile:
    """The file that a path named once. While it is pinned, it outlives a move or a replacement."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._seen = Path(path).stat()
        self._pins, self._pinning = 0, threading.Lock()
        self._open: int | None = None

    @contextmanager
    def pinned(self) -> Iterator[None]:
        with self._pinning:
            if self._open is None and self._in_place():
                with suppress(OSError):
                    self._open = os.open(self.path, os.O_RDONLY)
            self._pins += 1
        try:
            yield
        finally:
            with self._pinning:
                self._pins -= 1
                if not self._pins and self._open is not None:
                    os.close(self._open)
                    self._open = None

    def where(self) -> str | None:
        """A path that opens it, in a child process too. Only Linux has one for a replaced file."""
        if self._in_place():
            return self.path
        by_pin = f"/proc/{os.getpid()}/fd/{self._open}"
        return by_pin if Path(by_pin).exists() else None

    @property
    def written(self) -> bool:
        """Whether it has been written to in place."""
        now = self._now()
        return (now.st_size, now.st_mtime_ns) != (self._seen.st_size, self._seen.st_mtime_ns)

    @property
    def touched(self) -> bool:
        """Whether it is still in its place, and anything at all has been done to it."""
        now = self._in_place()
        return bool(now and Stamp.of(now) != Stamp.of(self._seen))

    def accept(self) -> None:
        """Only changes from now on count."""
        self._seen = self._now()

    @contextmanager
    def checking(self) -> Iterator[None]:
        """If the block ends well, only changes since its start count."""
        with self.pinned():
            before = self._now()
            yield
        self._seen = before

    def _now(self) -> os.stat_result:
        with self._pinning:
            return (self._in_place() or self._seen) if self._open is None else os.fstat(self._open)

    def _in_place(self) -> os.stat_result | None:
        try:
            now = os.stat(self.path)  # noqa: PTH116
        except OSError:
            return None
        return now if os.path.samestat(now, self._seen) else None
