"""One vocabulary's clerks, and which of them answers a call.

A request has a clerk only for one call. An answer's parser stays in the clerk that made it, but
holds nothing there: if that clerk is slow, full or gone, another makes the parser again.
"""

import itertools
import threading
import time
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from types import NoneType
from typing import TypeVar

import anyio
import msgspec
from anyio import to_thread

from stagemesh import Chat, Delta, Lane
from stagemesh_llama.text.child import Call, Load, Prepare, Read, Resume
from stagemesh_llama.text.native import Facts, Rendered
from stagemesh_llama.text.process import SMALL_BYTES, Clerk, Forker

T = TypeVar("T")

SMALL_AT_ONCE, LARGE_AT_ONCE, RESUMED_AT_ONCE = 4, 1, 2
"""Each kind of work waits only for its own kind."""
MOST_CLERKS = SMALL_AT_ONCE + LARGE_AT_ONCE + RESUMED_AT_ONCE + 1
"""So one is always left that does nothing but read answers."""
PARSERS_A_CLERK = 64
IDLE_SECONDS = 5.0
"""Then a clerk ends. The last to be used stays, since it remembers an agent's grammars."""
PATIENCE = 0.1
"""Seconds that an answer waits for its clerk, beyond what its parser took to make."""


@dataclass(eq=False)
class Parser:
    """All that it takes to make one again."""

    number: int
    chat: msgspec.Raw
    seconds: float = 0.0
    pieces: list[tuple[int, str]] = field(default_factory=list)
    """The answer so far."""
    told: int = 0
    """How many pieces there were when the parser last had something to say."""
    given: int = 0
    """How many its clerk has."""


@dataclass(eq=False)
class _Desk:
    clerk: Clerk
    turn: anyio.Lock = field(default_factory=lambda: anyio.Lock(fast_acquire=True))
    callers: int = 0
    """Those that have the turn or wait for it."""
    slow_callers: int = 0
    """Those of them that do more than read."""
    parsers: dict[int, bool] = field(default_factory=dict)
    """Whether each one's answer has begun. The longest unused is first."""

    @property
    def load(self) -> tuple[int, ...]:
        return self.slow_callers, self.callers, sum(self.parsers.values()), self.clerk.grown


class Clerks:
    """Making it blocks."""

    def __init__(self, path: Path, chat_template: str | None) -> None:
        # Held open, because the file may be gone by the time that a lost process is replaced.
        file = path.open("rb")
        weakref.finalize(self, file.close)
        self._load = Load(file.fileno(), chat_template)
        self._forker = Forker(self._load)
        self.facts, self.pieces = msgspec.msgpack.decode(
            self._forker.loaded, type=tuple[Facts, list[bytes]]
        )
        self._desks = [_Desk(self._forker.fork())]
        self._numbers = itertools.count()
        self._closed = False
        self._timer: threading.Timer | None = None
        self._changing = threading.RLock()
        """Shared with the timer's thread, and never held while waiting."""
        self._restarting = threading.RLock()
        self._blocking: Clerk | None = None
        self._small = Lane(SMALL_AT_ONCE)
        self._large = Lane(LARGE_AT_ONCE)
        self._resumed = Lane(RESUMED_AT_ONCE)

    async def call(self, call: Call, returns: type[T], param: str) -> tuple[T, memoryview]:
        """Its result, and the token ids that came with that."""
        return await self._work(call, returns, param, self._small, None)

    def call_blocking(self, call: Call, returns: type[T], param: str) -> tuple[T, memoryview]:
        """From any thread. Such calls share one more clerk, as they cannot wait for a task."""
        with self._restarting:
            if not (self._blocking and self._blocking.alive):
                self._restart()
                self._blocking = self._forker.fork()
            try:
                return self._blocking.call_blocking(msgspec.json.encode(call), returns, param)
            finally:
                self._tidy()

    def parser(self, chat: Chat) -> Parser:
        """Its owner calls `forget` in the end."""
        return Parser(next(self._numbers), msgspec.Raw(msgspec.json.encode(chat)))

    async def prepare(self, parser: Parser) -> tuple[Rendered, memoryview]:
        call = Prepare(parser.number, parser.chat)
        return await self._work(call, Rendered, "messages", self._small, parser)

    async def read(self, parser: Parser, pieces: Sequence[tuple[int, str]], final: bool) -> Delta:
        parser.pieces += pieces
        while (delta := await self._read(parser, final)) is None:
            self.forget(parser)
            # At the last piece that told something, the parse was all that had been told.
            call = Resume(parser.number, parser.chat, parser.pieces[: parser.told])
            await self._work(call, NoneType, "messages", self._resumed, parser)
            parser.given = parser.told
        parser.given = len(parser.pieces)
        if delta != Delta():
            parser.told = parser.given
        return delta

    def forget(self, parser: Parser) -> None:
        with self._changing:
            for desk in self._desks:
                desk.parsers.pop(parser.number, None)
            self._tidy()

    def close(self) -> None:
        """The processes end with the last work under way. A later call starts them again."""
        self._closed = True
        self._tidy()

    async def _read(self, parser: Parser, final: bool) -> Delta | None:
        """None if the parser must be made again."""
        number = parser.number
        with self._changing:
            desk = next((each for each in self._desks if number in each.parsers), None)
            if not desk:
                return None
            desk.callers += 1
        with self._leaving(desk):
            with anyio.move_on_after(PATIENCE + parser.seconds) as waiting:
                await desk.turn.acquire()
            if waiting.cancelled_caught:
                return None
            try:
                if desk.parsers.pop(number, None) is None or not desk.clerk.alive:
                    return None
                desk.parsers[number] = True
                call = msgspec.json.encode(Read(number, parser.pieces[parser.given :], final))
                return (await desk.clerk.call(call, Delta, "messages", desk.parsers))[0]
            finally:
                desk.turn.release()

    async def _work(
        self, call: Call, returns: type[T], param: str, lane: Lane, parser: Parser | None
    ) -> tuple[T, memoryview]:
        message = msgspec.json.encode(call)
        async with (lane if len(message) <= SMALL_BYTES else self._large).turn():
            while True:
                while not (desk := self._least_loaded()):
                    await to_thread.run_sync(self._restart, abandon_on_cancel=True)
                with self._leaving(desk, slow=True):
                    queued = desk.callers > 1
                    async with desk.turn:
                        if not queued or desk.clerk.alive:  # it may end in another's call
                            return await self._work_at(desk, message, returns, param, parser)

    async def _work_at(
        self, desk: _Desk, message: bytes, returns: type[T], param: str, parser: Parser | None
    ) -> tuple[T, memoryview]:
        start = anyio.current_time()
        result = await desk.clerk.call(message, returns, param, desk.parsers)
        if parser:
            parser.seconds = anyio.current_time() - start
            with self._changing:
                if len(desk.parsers) >= PARSERS_A_CLERK:
                    del desk.parsers[min(desk.parsers, key=desk.parsers.__getitem__)]
                desk.parsers[parser.number] = bool(parser.pieces)
        return result

    def _least_loaded(self) -> _Desk | None:
        """It counts a slow caller there. None if the process that has the vocabulary was lost."""
        with self._changing:
            self._desks = [desk for desk in self._desks if desk.callers or desk.clerk.alive]
            if not self._forker.alive:
                return None
            desk = min(self._desks, key=lambda desk: desk.load, default=None)
            if not desk or (any(desk.load) and len(self._desks) < MOST_CLERKS):
                self._desks.append(desk := _Desk(self._forker.fork()))
            desk.callers += 1
            desk.slow_callers += 1
            return desk

    @contextmanager
    def _leaving(self, desk: _Desk, *, slow: bool = False) -> Iterator[None]:
        try:
            yield
        finally:
            with self._changing:
                desk.callers -= 1
                desk.slow_callers -= slow
                self._tidy()

    def _restart(self) -> None:
        with self._restarting:
            if not self._forker.alive:
                self._forker = Forker(self._load)

    def _tidy(self) -> None:
        """Ends the clerks that are of no more use, and sees to it that the idle ones follow."""
        with self._changing:
            fit = [desk for desk in self._desks if not (self._closed or desk.clerk.grown)]
            staying = max(fit, key=lambda desk: desk.clerk.answered, default=None)
            long_ago = time.monotonic() - IDLE_SECONDS
            for desk in [desk for desk in self._desks if desk is not staying and not desk.callers]:
                if desk.clerk.answered <= long_ago or not (desk.parsers or desk in fit):
                    desk.clerk.end()
                    self._desks.remove(desk)
            if self._closed and not self._desks:
                self._forker.end()
            if not self._timer and any(desk is not staying for desk in self._desks):
                self._timer = threading.Timer(IDLE_SECONDS / 4, self._tick)
                self._timer.daemon = True
                self._timer.start()

    def _tick(self) -> None:
        with self._changing:
            self._timer = None
            self._tidy()
