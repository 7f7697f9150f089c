"""This node's parts of saved prefixes. They outlive stages in RAM, and the node on disk.

The head says what to save and load. A node only drops the longest unused when it runs out of room.
"""

import os
import sys
import tempfile
import threading
import weakref
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path

import anyio
import structlog

from stagemesh.config.settings import NodeSettings
from stagemesh.decoding.prefixes import MOST_SAVED
from stagemesh.errors import UsageError
from stagemesh.memory_files import memory_file
from stagemesh.runtime import disk
from stagemesh.runtime.resources import Ledger, free_memory
from stagemesh.runtime.serving.prefix_files import PrefixFiles
from stagemesh.runtime.wakeup import Wakeup
from stagemesh.runtime.writing import PART

Use = Callable[[str], Awaitable[bool]]
"""Has a stage write or read the file at a path, and says whether it could."""

log = structlog.get_logger()

TRIM_SECONDS = 10.0
"""How often it looks whether other programs need its RAM."""


class _Entry:
    """A file that a stage's process can open. It lasts while something refers to it."""

    def __init__(self, note: bytes, room: int, files: PrefixFiles | None) -> None:
        self.note, self.size = note, 0
        if files:
            descriptor, name = tempfile.mkstemp(PART, dir=files.prepare())
            self.path = Path(name)
        else:
            descriptor, self.path = memory_file("prefix")
        weakref.finalize(self, _release, descriptor, self.path if files else None).atexit = False
        os.ftruncate(descriptor, min(room, 1 << 40))  # a hole, which tells the stage its room


def _release(descriptor: int, path: Path | None) -> None:
    """On a thread, since giving back gigabytes takes a while."""

    def release() -> None:
        os.close(descriptor)
        if path:
            path.unlink(missing_ok=True)

    with suppress(RuntimeError):  # the process is ending
        threading.Thread(target=release, daemon=True).start()


class PrefixStore:
    def __init__(self, ram: Callable[[int], int], files: PrefixFiles | None = None) -> None:
        """`ram` gives the bytes that it may hold, given those that it does."""
        self.files = files
        self._room = ram
        self._in_ram: dict[str, _Entry] = {}
        """The longest unused first."""
        self._unwritten: dict[str, _Entry] = {}
        self._dropped: set[str] = set()
        """These stay on disk until what replaces them is there."""
        self._work = Wakeup()

    @classmethod
    def of(cls, settings: NodeSettings, ledger: Ledger) -> "PrefixStore":
        ram, limit = settings.prefix_cache_ram, settings.prefix_cache_disk
        files = PrefixFiles(settings.cache_dir / "prefixes", limit) if limit else None
        if sys.platform != "linux":  # elsewhere, a file that a stage can open is on a disk
            if ram:
                raise UsageError("--prefix-cache-ram needs Linux. Use --prefix-cache-disk.")
            ram = 0
        if ram is not None:
            return cls(lambda _: ram, files)
        # Half, since an entry is written before those that it displaces are dropped.
        return cls(lambda held: min(ledger.ram, held + free_memory()) // 2, files)

    def _ram(self) -> int:
        return self._room(sum(entry.size for entry in self._in_ram.values()))

    async def notes(self, start: str) -> dict[str, bytes] | None:
        """Of the entries whose names start so, by the rest. None if there is no room for any."""
        if not (self.files or self._ram() > 0):
            return None
        notes = await disk.run(self.files.notes, start) if self.files else {}
        for name, entry in (self._unwritten | self._in_ram).items():
            notes.pop(name, None)
            notes[name] = entry.note
        return {
            name.removeprefix(start): note
            for name, note in notes.items()
            if name.startswith(start) and name not in self._dropped
        }

    async def save(self, name: str, note: bytes, write: Use, lasting: bool = True) -> None:
        """One that is too large for the RAM goes straight to the disk."""
        self._in_ram.pop(name, None)
        self._dropped.discard(name)
        files = self.files if lasting else None
        try:
            if entry := await _written(note, None, self._ram(), write):
                self._in_ram[name] = entry
                self.trim()
            elif files:
                entry = await _written(note, files, files.limit, write)
        except OSError as error:
            log.warning("a prefix cannot be saved", reason=str(error))
            return
        if entry and files:
            self._unwritten[name] = entry
            self._work.notify()

    async def load(self, name: str, read: Use) -> bool:
        if entry := self._in_ram.pop(name, None):
            self._in_ram[name] = entry
        if entry := entry or self._unwritten.get(name):
            return await read(str(entry.path))
        path = await disk.run(self.files.checked, name) if self.files else None
        return bool(path) and await read(str(path))

    def drop(self, name: str) -> None:
        self._in_ram.pop(name, None)
        self._unwritten.pop(name, None)
        if self.files:
            self._dropped.add(name)
            self._work.notify()

    async def drop_all(self, start: str) -> None:
        for name in [n for n in self._unwritten | self._in_ram if n.startswith(start)]:
            self.drop(name)
        if self.files:
            with anyio.CancelScope(shield=True):
                await disk.run(self.files.remove_all, start)

    def trim(self) -> None:
        """Call it when there may be less RAM to lend."""
        excess = sum(entry.size for entry in self._in_ram.values()) - self._ram()
        while self._in_ram and (excess > 0 or len(self._in_ram) > MOST_SAVED):
            name = next(iter(self._in_ram))
            excess -= self._in_ram.pop(name).size
            self._unwritten.pop(name, None)  # or a slow disk would hold memory without limit

    async def write_behind(self) -> None:
        """Runs as long as the node."""
        if files := self.files:
            await disk.run(files.trim)
        while True:
            if files and self._unwritten:
                await self._write_oldest(files)
            elif files and self._dropped:
                await disk.run(files.remove, self._dropped.pop())
            else:
                with anyio.move_on_after(TRIM_SECONDS):
                    await self._work.wait()
                if self._in_ram:
                    self.trim()

    async def _write_oldest(self, files: PrefixFiles) -> None:
        name, entry = next(iter(self._unwritten.items()))
        try:
            await disk.run(files.write, name, entry.path, entry.note, {*self._dropped})
        except OSError as error:
            log.warning("a prefix cannot be written to disk", reason=str(error))
        if self._unwritten.get(name) is entry:
            del self._unwritten[name]


async def _written(note: bytes, files: PrefixFiles | None, room: int, write: Use) -> _Entry | None:
    if room <= 0:
        return None
    entry = await disk.run(_Entry, note, room, files) if files else _Entry(note, room, None)
    if not await write(str(entry.path)):
        return None
    entry.size = (await disk.run(entry.path.stat) if files else entry.path.stat()).st_size
    return entry
