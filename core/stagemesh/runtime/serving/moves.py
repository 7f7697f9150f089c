"""Makes a frame's moves at one stage, with the node's store behind their keys."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial

import anyio
import structlog
from msgspec.structs import replace

from stagemesh.backend import Stage
from stagemesh.decoding.frames import Frame
from stagemesh.decoding.prefixes import key_of
from stagemesh.errors import LinkError, StageError
from stagemesh.runtime.serving.prefix_store import PrefixStore
from stagemesh.windows import Load, Move, Save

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

    async def move(self, move: Move, frame: Frame) -> bool:
        """False if the slot does not now hold what the head has asked for."""
        if isinstance(move, Save):
            await self._save(move, frame.notes.get(move.file, b""))
            self.written.discard(move.slot)
            return True
        if isinstance(move, Load):
            return await self._store.load(
                self._identity + move.file, partial(self._with_file, move)
            )
        return await self._make(move)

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
        with anyio.move_on_after(KEEP_SECONDS, shield=True), suppress(StageError, LinkError):
            for slot in sorted(self.written):
                await self._save(Save(slot, 0, context, self.kept_as(slot)), b"", lasting=False)

    async def _save(self, move: Save, note: bytes, lasting: bool = True) -> None:
        write = partial(self._with_file, move)
        await self._store.save(self._identity + move.file, note, write, lasting)

    async def _with_file(self, move: Load | Save, path: str) -> bool:
        return await self._make(replace(move, file=path))

    async def _make(self, move: Move) -> bool:
        if failure := await self._stage.move(move):
            log.info("a prefix was not copied", reason=failure)
        return not failure
