"""Starts `child.py`, and calls it."""

import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from typing import TypeVar

import anyio
import msgspec
from anyio import to_thread

from stagemesh import StageOutput, Window
from stagemesh_llama.binding import NativeError
from stagemesh_llama.child import ANSWER, ERROR, HEADER, PROGRESS, Call, Open, OpenProjector
from stagemesh_llama.stage import decode_outcomes

T = TypeVar("T")
IDLE_SECONDS = 2.0
_PIECE = 100 << 10
_SOCKET_BUFFER = 1 << 20


class Child:
    """The socket is used directly, so that a frame is being computed before other tasks run."""

    def __init__(self) -> None:
        self.environment = dict(os.environ)
        self.reusable = False
        """Its last call went well, and it holds no stage or projector."""
        self._holds = False
        self._unsent = memoryview(b"")
        self._reply: bytearray | None = None
        """As much as has come of the reply that is owed. A caller may have been cancelled."""
        self._connection, theirs = socket.socketpair()
        with theirs:
            # macOS gives 8 KiB, and a frame would then cross in many turns.
            for end in self._connection, theirs:
                end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BUFFER)
                end.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _SOCKET_BUFFER)
            command = [sys.executable, "-P", "-m", "stagemesh_llama.child"]
            self.process = subprocess.Popen(command, stdin=theirs.fileno(), stdout=sys.__stderr__)
        self._connection.setblocking(False)

    def end(self) -> None:
        """It blocks until the process has given its memory back."""
        self.process.kill()
        self._connection.close()
        self.process.wait()

    async def call(
        self, call: Call, returns: type[T], on_read: Callable[[int], None] | None = None
    ) -> T:
        self.reusable = False
        self._holds |= isinstance(call, Open | OpenProjector)
        answer, _ = await self._exchange(msgspec.msgpack.encode(call), b"", on_read)
        self.reusable = not self._holds
        return msgspec.msgpack.decode(answer, type=returns)

    async def run(self, windows: Sequence[Window], activations: bytes) -> StageOutput:
        """For a child that has opened a stage."""
        outcomes, rows = await self._exchange(msgspec.msgpack.encode(windows), activations)
        return StageOutput(rows, decode_outcomes(outcomes))

    async def _exchange(
        self, message: bytes, rows: bytes, on_read: Callable[[int], None] | None = None
    ) -> tuple[bytes, bytes]:
        if self._reply is not None:
            await self._finish(self._reply, None)
        self._unsent = memoryview(HEADER.pack(len(message), len(rows), ANSWER) + message + rows)
        self._reply = bytearray()
        return await self._finish(self._reply, on_read)

    async def _finish(
        self, reply: bytearray, on_read: Callable[[int], None] | None
    ) -> tuple[bytes, bytes]:
        try:
            while self._unsent:
                try:
                    self._unsent = self._unsent[self._connection.send(self._unsent) :]
                except BlockingIOError:
                    await anyio.wait_writable(self._connection)

            while True:
                while len(reply) < HEADER.size:
                    reply += await self._receive()
                size, row_bytes, kind = HEADER.unpack_from(reply)
                while len(reply) < (end := HEADER.size + size + row_bytes):
                    reply += await self._receive()
                if kind != PROGRESS:
                    break
                if on_read:
                    on_read(msgspec.msgpack.decode(reply[HEADER.size : end]))
                del reply[:end]
        except ConnectionError:
            code = await to_thread.run_sync(self.process.wait, abandon_on_cancel=True)
            cause = signal.strsignal(-code) if code < 0 else f"exit status {code}"
            raise NativeError(f"llama.cpp crashed ({cause})") from None
        self._reply = None
        body = memoryview(reply)[HEADER.size :]
        if kind == ERROR:
            raise NativeError(str(body, "utf-8", "replace"))
        return bytes(body[:size]), bytes(body[size:])

    async def _receive(self) -> bytes:
        await anyio.wait_readable(self._connection)
        if not (data := self._connection.recv(_PIECE)):
            raise ConnectionResetError
        return data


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
    """Have a child import its modules while this process does something else."""
    _idle.keep(_idle.take() or Child())


@asynccontextmanager
async def open_child() -> AsyncIterator[Child]:
    child = _idle.take() or Child()
    try:
        yield child
    finally:
        if child.reusable:
            _idle.keep(child)
        else:
            child.process.kill()
            with anyio.CancelScope(shield=True):
                await to_thread.run_sync(child.end)
