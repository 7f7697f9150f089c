"""Starts `child.py`, and calls it."""

import os
import subprocess
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from typing import NoReturn, TypeVar

import anyio
import msgspec
from anyio import to_thread

from stagemesh import AnyWindow, Move, StageOutput
from stagemesh_llama.binding import NativeError, failure
from stagemesh_llama.calls import Call, Open, OpenProjector, decode_outcomes
from stagemesh_llama.channel import ANSWER, Channel, Reply, spawn
from stagemesh_llama.crashes import Witness, with_limits

T = TypeVar("T")
OnProgress = Callable[[bytes], None] | None
IDLE_SECONDS = 2.0


class Child:
    """Making one blocks."""

    def __init__(self, files: Sequence[int] = ()) -> None:
        self.environment = dict(os.environ)
        self.reusable = False
        """Its last call went well, and it holds no stage or projector."""
        self._holds = False
        self.process, connection = spawn("stagemesh_llama.child", files, subprocess.PIPE)
        assert self.process.stderr
        self._witness = Witness(self.process.stderr)
        self._channel = Channel(connection)

    def end(self) -> None:
        """It blocks until the process has given its memory back."""
        self.process.kill()
        self._channel.close()
        self.process.wait()

    async def call(
        self,
        call: Call,
        returns: type[T],
        on_read: Callable[[int], None] | None = None,
        bulk: bytes = b"",
    ) -> T:
        self.reusable = False
        self._holds |= isinstance(call, Open | OpenProjector)
        on_progress = (lambda read: on_read(msgspec.msgpack.decode(read))) if on_read else None
        reply = await self._exchange(call, bulk, on_progress)
        self.reusable = not self._holds
        return msgspec.msgpack.decode(reply.body, type=returns)

    async def run(
        self, windows: Sequence[AnyWindow], activations: bytes, on_progress: OnProgress = None
    ) -> StageOutput:
        """For a child that has opened a stage."""
        reply = await self._exchange(windows, activations, on_progress)
        return StageOutput(bytes(reply.bulk), *decode_outcomes(reply.body))

    async def move(self, move: Move) -> str:
        return msgspec.json.decode((await self._exchange(move, b"", None)).body, type=str)

    async def follow(self, alarm: Channel, on_progress: OnProgress) -> NoReturn:
        """Raises what ends its part in a shared stage."""
        await self._checked(alarm.call(b"", b"", on_progress))
        raise AssertionError("an alarm carries only errors")

    async def _exchange(self, call: object, bulk: bytes, on_progress: OnProgress) -> Reply:
        message = msgspec.msgpack.encode(call)
        return await self._checked(self._channel.call(message, bulk, on_progress))

    async def _checked(self, replying: Awaitable[Reply]) -> Reply:
        try:
            reply = await replying
        except ConnectionError:
            code = await to_thread.run_sync(self.process.wait, abandon_on_cancel=True)
            raise NativeError(await to_thread.run_sync(self._witness.cause, code)) from None
        if reply.kind != ANSWER:
            raise failure(reply.kind, with_limits(str(reply.body, "utf-8", "replace")))
        return reply


class _Idle:
    """Keeps a child for the next call. A load makes four in a row, and each start is as slow."""

    def __init__(self) -> None:
        self._timers: dict[Child, threading.Timer] = {}

    def keep(self, child: Child) -> None:
        timer = self._timers[child] = threading.Timer(IDLE_SECONDS, self._expire, [child])
        timer.daemon = True
        timer.start()

    def take(self) -> Child | None:
        for child in list(self._timers):
            fits = child.environment == dict(os.environ) and child.process.poll() is None
            if fits and (timer := self._timers.pop(child, None)):
                timer.cancel()
                return child
        return None

    def _expire(self, child: Child) -> None:
        if self._timers.pop(child, None):
            child.end()


_idle = _Idle()


def start_ahead() -> None:
    """Have a child import its modules while this process does something else. It blocks."""
    _idle.keep(_idle.take() or Child())


@asynccontextmanager
async def open_child(files: Sequence[int] = ()) -> AsyncIterator[Child]:
    """It inherits these descriptors."""
    child = (not files and _idle.take()) or await to_thread.run_sync(Child, files)
    try:
        yield child
    finally:
        if child.reusable and not files:
            _idle.keep(child)
        else:
            child.process.kill()
            with anyio.CancelScope(shield=True):
                await to_thread.run_sync(child.end)
