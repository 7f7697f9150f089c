"""Starts `child.py`, and calls it."""

import signal
import socket
import sys
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from typing import TypeVar

import anyio
import msgspec
from anyio.abc import Process

from stagemesh import StageOutput, Window
from stagemesh_llama.binding import NativeError
from stagemesh_llama.child import ANSWER, ERROR, HEADER, PROGRESS, Call
from stagemesh_llama.stage import decode_outcomes

T = TypeVar("T")
_PIECE = 100 << 10
_SOCKET_BUFFER = 1 << 20


class Child:
    """The socket is used directly, so that a frame is being computed before other tasks run."""

    def __init__(self, process: Process, connection: socket.socket) -> None:
        self._process = process
        self._connection = connection
        connection.setblocking(False)

    async def call(
        self, call: Call, returns: type[T], on_read: Callable[[int], None] | None = None
    ) -> T:
        answer, _ = await self._exchange(msgspec.msgpack.encode(call), b"", on_read)
        return msgspec.msgpack.decode(answer, type=returns)

    async def run(self, windows: Sequence[Window], activations: bytes) -> StageOutput:
        """For a child that has opened a stage."""
        outcomes, rows = await self._exchange(msgspec.msgpack.encode(windows), activations)
        return StageOutput(rows, decode_outcomes(outcomes))

    async def _exchange(
        self, message: bytes, rows: bytes, on_read: Callable[[int], None] | None = None
    ) -> tuple[bytes, bytes]:
        try:
            unsent = memoryview(HEADER.pack(len(message), len(rows), ANSWER) + message + rows)
            while unsent:
                try:
                    unsent = unsent[self._connection.send(unsent) :]
                except BlockingIOError:
                    await anyio.wait_writable(self._connection)

            reply = bytearray()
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
            code = await self._process.wait()
            cause = signal.strsignal(-code) if code < 0 else f"exit status {code}"
            raise NativeError(f"llama.cpp crashed ({cause})") from None
        body = memoryview(reply)[HEADER.size :]
        if kind == ERROR:
            raise NativeError(str(body, "utf-8", "replace"))
        return bytes(body[:size]), bytes(body[size:])

    async def _receive(self) -> bytes:
        await anyio.wait_readable(self._connection)
        if not (data := self._connection.recv(_PIECE)):
            raise ConnectionResetError
        return data


@asynccontextmanager
async def open_child() -> AsyncIterator[Child]:
    ours, theirs = socket.socketpair()
    with ours, theirs:
        for end in ours, theirs:  # macOS gives 8 KiB, and a frame would then cross in many turns
            end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BUFFER)
            end.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _SOCKET_BUFFER)
        command = [sys.executable, "-P", "-m", "stagemesh_llama.child"]
        process = await anyio.open_process(
            command, stdin=theirs.fileno(), stdout=sys.__stderr__, stderr=None
        )
        theirs.close()
        try:
            yield Child(process, ours)
        finally:
            with suppress(ProcessLookupError):
                process.kill()
            with anyio.CancelScope(shield=True):
                await process.aclose()
