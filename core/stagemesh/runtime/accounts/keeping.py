"""Keeps the book's counts in the state folder."""

import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

import anyio
import structlog

from stagemesh.errors import UsageError
from stagemesh.runtime import disk, records
from stagemesh.runtime.accounts.book import Book, Counts

FILE = "usage.json"
PAUSE_SECONDS = 0.2
"""Between two writes, and so about what a crash can lose."""
LAST_WRITE_SECONDS = 2.0

log = structlog.get_logger()


class UsageRecord(records.Versioned, frozen=True, kw_only=True):
    mesh: bytes = b""
    nodes: Counts


class Keeper:
    def __init__(self, book: Book, folder: Path, mesh: bytes) -> None:
        self._book = book
        self._mesh = mesh
        self._path = folder / FILE
        self._failing = False
        self._turn = threading.Lock()
        advice = "Restore it, or delete it: the mesh's other owners have its counts."
        if record := records.read(self._path, UsageRecord, advice):
            # A node that has joined another mesh takes only its own counts along.
            own = {book.node: record.nodes.get(book.node, {})}
            book.merge(record.nodes if record.mesh == mesh else own)
        self._written = book.counted.count

    async def run(self) -> None:
        while True:
            if self._written == self._book.counted.count:
                await self._book.counted.wait()
            await self.write()
            await anyio.sleep(PAUSE_SECONDS)

    async def write(self) -> None:
        """A full disk is no reason for a node to stop. The counts are written when it has room."""
        if (count := self._book.counted.count) == self._written:
            return
        nodes = {node: dict(rows) for node, rows in self._book.counts.items()}
        record = UsageRecord(mesh=self._mesh, nodes=nodes)
        try:
            await disk.run(self._write_in_turn, record, count, abandon=True)
            self._failing = False
        except UsageError as error:
            if not self._failing:
                log.warning("usage not saved", reason=str(error))
            self._failing = True

    def _write_in_turn(self, record: UsageRecord, count: int) -> None:
        """A write that was abandoned must not land on top of a later one."""
        with self._turn:
            if count > self._written:
                records.write(self._path, record)
                self._written = count


@asynccontextmanager
async def kept(book: Book, folder: Path | None, mesh: bytes) -> AsyncIterator[None]:
    """Requests that the end of the block cancels are saved too."""
    if folder is None:
        yield
        return
    keeper = Keeper(book, folder, mesh)
    try:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(keeper.run)
            yield
            tasks.cancel_scope.cancel()
    finally:
        with anyio.move_on_after(LAST_WRITE_SECONDS, shield=True):
            await keeper.write()
