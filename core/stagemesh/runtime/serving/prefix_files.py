"""Saved prefixes on disk. All of it blocks. Other nodes on this machine may share the folder.

A file is what the backend wrote, then the head's note, then `_FOOTER`. One that is damaged, or of
another version, is as good as missing.
"""

import os
import re
import struct
import time
import zlib
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import structlog

from stagemesh.runtime.writing import PART, writing

VERSION = b"stagemesh prefix 1\n"

_FOOTER = struct.Struct(f"<QQII{len(VERSION)}s")
"""The lengths of the state and of the note, their checksums, and the version."""
_OURS = re.compile(r"[0-9a-f]{32}-[0-9a-f]{32}(\.part)?|tmp\w{8}\.part")
"""Nothing else in the folder is ever deleted."""
_PIECE = 4 << 20
_ABANDONED_SECONDS = 3600

log = structlog.get_logger()


class PrefixFiles:
    def __init__(self, folder: Path, limit: int) -> None:
        self.folder = folder
        self.limit = limit

    def prepare(self) -> Path:
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        return self.folder

    def notes(self, start: str) -> dict[str, bytes]:
        """Of the files whose names start so, the longest unused first."""
        notes = {}
        for path, _ in self._listing():
            if path.name.startswith(start):
                with suppress(OSError, ValueError), path.open("rb") as file:
                    notes[path.name] = _read_end(file, path.name)[2]
        return notes

    def checked(self, name: str) -> Path | None:
        path = self.folder / name
        try:
            with path.open("rb") as file:
                left, expected, _ = _read_end(file, name)
                file.seek(0)
                checksum = 0
                while piece := file.read(min(left, _PIECE)):
                    checksum, left = zlib.crc32(piece, checksum), left - len(piece)
            if checksum != expected:
                raise ValueError("its checksum is wrong")
            path.touch()
        except FileNotFoundError:
            return None
        except (OSError, ValueError) as error:
            log.warning("a saved prefix is unusable, so it is computed again", reason=str(error))
            self.remove(name)
            return None
        return path

    def write(self, name: str, state: Path, note: bytes, spare: Collection[str]) -> None:
        """If room must be made, those that are `spare` go first. Raises `OSError`."""
        size = state.stat().st_size
        if (needed := size + len(note) + _FOOTER.size) > self.limit:
            return
        self.trim(needed, {name, *spare})
        with writing(self.prepare() / name) as (_, file), state.open("rb") as source:
            checksum = 0
            while piece := source.read(_PIECE):
                checksum = zlib.crc32(piece, checksum)
                file.write(piece)
            footer = _FOOTER.pack(size, len(note), checksum, _note_sum(name, note), VERSION)
            file.write(note + footer)

    def remove(self, name: str) -> None:
        with suppress(OSError):
            (self.folder / name).unlink()

    def remove_all(self, start: str) -> None:
        for path in self.folder.glob(f"{start}*"):
            self.remove(path.name)

    def trim(self, needed: int = 0, spare: Collection[str] = ()) -> None:
        files = self._listing()
        excess = sum(size for _, size in files) + needed - self.limit
        for path, size in sorted(files, key=lambda file: file[0].name not in spare):
            if excess > 0:
                self.remove(path.name)
                excess -= size

    def _listing(self) -> list[tuple[Path, int]]:
        """Whole files and their sizes, the longest unused first."""
        found = []
        for path in self.folder.glob("*"):
            if not _OURS.fullmatch(path.name):
                continue
            with suppress(OSError):
                status = path.stat()
                if path.suffix != PART:
                    found.append((status.st_mtime_ns, path, status.st_size))
                elif status.st_mtime < time.time() - _ABANDONED_SECONDS:
                    path.unlink()
        return [(path, size) for _, path, size in sorted(found)]


def _note_sum(name: str, note: bytes) -> int:
    """With the name, so that one prefix's file cannot pass for another's."""
    return zlib.crc32(note, zlib.crc32(name.encode()))


def _read_end(file: BinaryIO, name: str) -> tuple[int, int, bytes]:
    """The state's length and checksum, and the note."""
    end = file.seek(-_FOOTER.size, os.SEEK_END)
    size, note_size, checksum, note_sum, version = _FOOTER.unpack(file.read())
    if version != VERSION or size + note_size != end:
        raise ValueError("it is cut short, or of another version")
    file.seek(size)
    if _note_sum(name, note := file.read(note_size)) != note_sum:
        raise ValueError("its checksum is wrong")
    return size, checksum, note
