"""Makes a frame's moves at one stage, with the node's store behind their keys."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

import anyio
import structlog
from msgspec.structs import replace

from stagemesh.backend import Stage
from stagemesh.decoding.frames import Frame
from stagemesh.decoding.prefixes import key_of
from stagemesh.errors import LinkError, StageError
from stagemesh.runtime.serving.prefix_store import PrefixStore
from stagemesh.windows import Window

MOVE_PATIENCE = 300.0
"""Seconds for a frame's moves at one stage, which may read gigabytes from a disk."""

KEEP_SECONDS = 10.0
"""The most that a stage's end is put off, so that it can keep its slots."""

log = structlog.get_logger()


class Mover:
    def __init__(self, stage: Stage, store: PrefixStore, identity: str, generation: str) -> None:
        """`identity` names all that the bits of this stage's cache depend on."""
        self.lasting = store.files is not None
        self.interrupted = False
        """Whether the topology has failed elsewhere."""
        self.written: set[int] = set()
        """Slots that have changed since they were saved."""
        self._stage = stage
        self._store = store
        self._identity = f"{identity}-"
        self._generation = generation

    async def notes(self) -> Mapping[str, bytes] | None:
        return await self._store.notes(self._identity)

    def kept_as(self, slot: int) -> str:
        return key_of(self._generation, slot)

    async def move(self, window: Window, frame: Frame) -> bool:
        """False if the slot does not now hold what the head has asked for."""
        store, source = self._store, window.source
        if window.save:
            await self._save(window, frame.notes.get(window.save, b""))
            self.written.discard(window.slot)
            return True
        if not isinstance(source, str):
            return await self._run(window)
        return await store.load(
            self._identity + source, lambda path: self._run(replace(window, source=path))
        )

    def drop(self, key: str) -> None:
        self._store.drop(self._identity + key)

    async def drop_all(self) -> None:
        await self._store.drop_all(self._identity)

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        """If the block ends by a link's failure, this stage may be part of the next topology."""
        try:
            yield
        except* LinkError:
            self.interrupted = True
            raise

    async def keep(self, context: int) -> None:
        """Before an interrupted stage ends: save its slots as they are, in RAM."""
        if not self.interrupted:
            return
        with anyio.move_on_after(KEEP_SECONDS, shield=True), suppress(StageError):
            for slot in sorted(self.written):
                window = Window(slot, 0, context, (), save=self.kept_as(slot))
                await self._save(window, b"", lasting=False)

    async def _save(self, window: Window, note: bytes, lasting: bool = True) -> None:
        async def write(path: str) -> bool:
            return await self._run(replace(window, save=path))

        await self._store.save(f"{self._identity}{window.save}", note, write, lasting)

    async def _run(self, window: Window) -> bool:
        if failures := (await self._stage.run([window], b"")).outcomes:
            log.info("a prefix was not copied", reason=failures[0].error)
        return not failures
