"""Messages over the one stream of a QUIC connection, each behind its length."""

from collections.abc import Callable
from contextlib import suppress

import anyio
import iroh

from stagemesh import MAX_MESSAGE, Link, LinkError
from stagemesh_quic.departure import wait_for_departure

HEADER = 4
READ_BYTES = 1 << 16
LINGER_SECONDS = 30.0


class QuicLink:
    def __init__(
        self,
        connection: iroh.Connection,
        stream: iroh.BiStream,
        peer: str,
        has_room: Callable[[Link, int], bool],
    ) -> None:
        self.peer = peer
        self._has_room = has_room
        self._connection = connection
        self._outgoing = stream.send()
        self._incoming = stream.recv()
        self._deliver, self._inbox = anyio.create_memory_object_stream[bytes](1)
        self._sending = anyio.Lock(fast_acquire=True)
        self._writing = anyio.CancelScope()
        self._closed = anyio.Event()
        self._reason = "it was closed"

    async def send(self, message: bytes) -> None:
        await anyio.lowlevel.checkpoint_if_cancelled()
        if len(message) > MAX_MESSAGE:
            raise self._end(f"a message of {len(message)} bytes is over the limit")
        async with self._sending:
            try:
                with anyio.CancelScope() as self._writing:
                    if not self._closed.is_set():
                        await self._outgoing.write_all(len(message).to_bytes(HEADER) + message)
                        return
            except iroh.IrohError as error:
                raise self._end(error.message()) from None
            except BaseException:
                self._end("a send was cancelled half way")
                raise
        raise self._end()

    async def receive(self) -> bytes:
        try:
            return await self._inbox.receive()
        except (anyio.EndOfStream, anyio.ClosedResourceError):
            raise self._end() from None

    async def aclose(self) -> None:
        self._end()

    async def run(self) -> None:
        """Read ahead in a task of its own, because iroh loses what a cancelled read had taken."""
        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._linger, tasks.cancel_scope)
                tasks.start_soon(self._watch, tasks.cancel_scope)
                await self._read()
                tasks.cancel_scope.cancel()
        finally:
            self._deliver.close()
            self._connection.close(0, b"")

    async def _read(self) -> None:
        received = bytearray()
        try:
            while chunk := await self._incoming.read(READ_BYTES):
                received += chunk
                while len(received) >= HEADER:
                    end = HEADER + int.from_bytes(received[:HEADER])
                    if end > HEADER + MAX_MESSAGE or not self._has_room(self, end - HEADER):
                        self._reason = f"a message of {end - HEADER} bytes is over the limit"
                        return
                    if len(received) < end:
                        break
                    with suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
                        await self._deliver.send(bytes(memoryview(received)[HEADER:end]))
                    del received[:end]
            self._reason = "the other end closed it"
        except iroh.IrohError as error:
            self._reason = error.message()

    async def _watch(self, reading: anyio.CancelScope) -> None:
        await wait_for_departure(self._connection)
        self._reason = "its port has closed"
        reading.cancel()

    async def _linger(self, reading: anyio.CancelScope) -> None:
        """Closing a connection drops what is in flight, so that is left to the end that reads."""
        await self._closed.wait()
        reading.deadline = anyio.current_time() + LINGER_SECONDS
        with suppress(iroh.IrohError):
            await self._outgoing.finish()

    def _end(self, reason: str = "") -> LinkError:
        self._reason = reason or self._reason
        self._closed.set()
        self._writing.cancel()
        self._inbox.close()
        self._deliver.close()
        return LinkError(f"the link to node {self.peer[:8]} has ended: {self._reason}")
