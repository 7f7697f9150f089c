"""Starts `child.py`, and calls it."""

import signal
import socket
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import TypeVar

import anyio
import msgspec
from anyio.abc import Process

from stagemesh_llama.binding import NativeError
from stagemesh_llama.child import LENGTH, Call

T = TypeVar("T")


class Child:
    """The socket is used directly, so that a frame is being computed before other tasks run."""

    def __init__(self, process: Process, connection: socket.socket) -> None:
        self._process = process
        self._connection = connection
        connection.setblocking(False)

    async def call(self, call: Call, returns: type[T]) -> T:
        message = msgspec.msgpack.encode(call)
        try:
            await self._send(memoryview(LENGTH.pack(len(message), False) + message))
            await anyio.wait_readable(self._connection)
            size, failed = LENGTH.unpack(await self._receive(LENGTH.size))
            reply = await self._receive(size)
        except ConnectionError:
            code = await self._process.wait()
            cause = signal.strsignal(-code) if code < 0 else f"exit status {code}"
            raise NativeError(f"llama.cpp crashed ({cause})") from None
        if failed:
            raise NativeError(reply.decode())
        return msgspec.msgpack.decode(reply, type=returns)

    async def _send(self, data: memoryview) -> None:
        while data:
            try:
                data = data[self._connection.send(data) :]
            except BlockingIOError:
                await anyio.wait_writable(self._connection)

    async def _receive(self, size: int) -> bytearray:
        rest = memoryview(data := bytearray(size))
        while rest:
            try:
                if not (count := self._connection.recv_into(rest)):
                    raise ConnectionResetError
                rest = rest[count:]
            except BlockingIOError:
                await anyio.wait_readable(self._connection)
        return data


@asynccontextmanager
async def open_child() -> AsyncIterator[Child]:
    ours, theirs = socket.socketpair()
    with ours, theirs:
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
