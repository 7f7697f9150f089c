"""Starts `child.py`, and calls it."""

import signal
import socket
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import TypeVar

import anyio
import msgspec
from anyio.abc import Process, UNIXSocketStream
from anyio.streams.buffered import BufferedByteReceiveStream

from stagemesh_llama.binding import NativeError
from stagemesh_llama.child import LENGTH, Call

T = TypeVar("T")


class Child:
    def __init__(self, process: Process, stream: UNIXSocketStream) -> None:
        self._process = process
        self._stream = stream
        self._incoming = BufferedByteReceiveStream(stream)

    async def call(self, call: Call, returns: type[T]) -> T:
        message = msgspec.msgpack.encode(call)
        try:
            await self._stream.send(LENGTH.pack(len(message), False) + message)
            size, failed = LENGTH.unpack(await self._incoming.receive_exactly(LENGTH.size))
            reply = await self._incoming.receive_exactly(size)
        except (anyio.IncompleteRead, anyio.BrokenResourceError):
            code = await self._process.wait()
            cause = signal.strsignal(-code) if code < 0 else f"exit status {code}"
            raise NativeError(f"llama.cpp crashed ({cause})") from None
        if failed:
            raise NativeError(reply.decode())
        return msgspec.msgpack.decode(reply, type=returns)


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
            yield Child(process, await UNIXSocketStream.from_socket(ours))
        finally:
            with suppress(ProcessLookupError):
                process.kill()
            with anyio.CancelScope(shield=True):
                await process.aclose()
