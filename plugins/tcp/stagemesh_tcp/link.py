"""Messages over one TLS connection, each behind its length.

The socket is used directly, with no stream layer between: a message that fits the kernel's buffer
is on the wire before `send` first yields.
"""

import socket
import ssl
from collections.abc import Callable

import anyio
from anyio.lowlevel import cancel_shielded_checkpoint, checkpoint, checkpoint_if_cancelled

from stagemesh import MAX_MESSAGE, Link, LinkError

HEADER = 4
RECORD = 16 << 10
BURST = 16
"""Records moved before other tasks get a turn."""


class TcpLink:
    def __init__(
        self,
        connection: ssl.SSLSocket,
        peer: str,
        hang_up: Callable[["TcpLink"], None],
        has_room: Callable[[Link, int], bool],
    ) -> None:
        self.peer = peer
        self.connection = connection
        self._hang_up = hang_up
        self._has_room = has_room
        self._sending = anyio.Lock(fast_acquire=True)
        self._received = bytearray()
        self._ended = ""

    async def send(self, message: bytes) -> None:
        await checkpoint_if_cancelled()
        if len(message) > MAX_MESSAGE:
            raise self.end(f"a message of {len(message)} bytes is over the limit")
        async with self._sending:
            try:
                await self._write(memoryview(len(message).to_bytes(HEADER) + message))
            except (OSError, anyio.ClosedResourceError) as error:
                raise self.end(str(error)) from error
            except BaseException:
                self.end("a send was cancelled half way")
                raise
        await cancel_shielded_checkpoint()

    async def receive(self) -> bytes:
        if self._received or self._ended:
            await checkpoint()
        try:
            await self._fill(HEADER)
            size = int.from_bytes(self._received[:HEADER])
            if size > MAX_MESSAGE or not self._has_room(self, size):
                raise self.end(f"a message of {size} bytes is over the limit")
            await self._fill(HEADER + size)
        except (OSError, anyio.ClosedResourceError) as error:
            raise self.end(str(error)) from error
        message = bytes(memoryview(self._received)[HEADER : HEADER + size])
        del self._received[: HEADER + size]
        return message

    async def aclose(self) -> None:
        self.end("it was closed")

    def strip(self) -> socket.socket:
        """OpenSSL reads no further than the record that it needs, so the rest is the kernel's."""
        if self._ended or self._received or self.connection.pending():
            raise self.end("more was sent than was expected")
        anyio.notify_closing(self.connection)
        bare = socket.socket(fileno=self.connection.detach())
        self._ended = "it has become a wire"
        self._hang_up(self)
        return bare

    def end(self, reason: str) -> LinkError:
        if not self._ended:
            self._ended = reason or "it was closed"
            self._received = bytearray()
            anyio.notify_closing(self.connection)
            self._hang_up(self)
        return LinkError(f"the link to node {self.peer[:8]} has ended: {self._ended}")

    async def _write(self, data: memoryview) -> None:
        records = 0
        while data:
            if self._ended:
                raise anyio.ClosedResourceError
            try:
                data = data[self.connection.send(data) :]
            except ssl.SSLWantWriteError:
                await anyio.wait_writable(self.connection)
            if (records := records + 1) % BURST == 0:
                await cancel_shielded_checkpoint()

    async def _fill(self, size: int) -> None:
        # Whole records are read, so none is ever left inside OpenSSL where polling cannot see it.
        records = 0
        while len(self._received) < size:
            if self._ended:
                raise anyio.ClosedResourceError
            if records % BURST == 0:
                await anyio.wait_readable(self.connection)
                if self._ended:
                    raise anyio.ClosedResourceError
            try:
                record = self.connection.recv(RECORD)
            except ssl.SSLWantReadError:
                records = 0
                continue
            if not record:
                raise self.end("the other end closed it")
            self._received += record
            records += 1
