"""Accepts the API's connections, and lets them in one by one once they have spoken.

The event loop's own server takes them in the order of their arrival, so that `/health` would wait
for seconds behind a thousand uploads. Here they wait as bare sockets, and a probe goes first.
"""

import asyncio
import socket
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from http import HTTPStatus

import anyio

from stagemesh.runtime.http.bodies import busy
from stagemesh.runtime.http.connections import Connections, most_connections
from stagemesh.runtime.http.gate import refusal
from stagemesh.runtime.http.routes import PROBES

_PROBES = tuple(f"GET {path}".encode() for path in PROBES)
_RETRY_SECONDS = 0.1


@cache
def _busy() -> bytes:
    """For a socket that never reaches the server, which would put this on the wire."""
    response = refusal(busy("has its limit of connections"))
    status = HTTPStatus(response.status_code)
    headers = (b"%b: %b" % each for each in (*response.raw_headers, (b"connection", b"close")))
    start = f"HTTP/1.1 {status.value} {status.phrase}".encode()
    return b"\r\n".join([start, *headers, b"", response.body])


class _Caller:
    """A connection that has not been let in."""

    def __init__(self, sock: socket.socket, client: object, door: "Door") -> None:
        self.sock, self.client, self._door = sock, client, door

    def get_write_buffer_size(self) -> int:
        return 0

    def abort(self) -> None:
        self._door.forget(self)
        with self.sock, suppress(OSError):
            if self.sock.recv(1 << 16):  # unread bytes would turn the close into a reset
                self.sock.send(_busy())


class Door:
    def __init__(self, connections: Connections, protocol: Callable[[], asyncio.Protocol]) -> None:
        self._connections, self._protocol = connections, protocol
        self._loop = asyncio.get_running_loop()
        self._line = OrderedDict[_Caller, None]()
        self._spoken = asyncio.Event()

    async def accept(self, listener: socket.socket) -> None:
        listener.setblocking(False)
        batch = most_connections() // 2  # so that none loses its place before it can be heard
        while True:
            await anyio.wait_readable(listener)
            try:
                for _ in range(batch):
                    sock, client = listener.accept()
                    sock.setblocking(False)
                    caller = _Caller(sock, client, self)
                    self._loop.add_reader(sock.fileno(), self._hear, caller)
                    self._connections.opened(client, caller)
            except (BlockingIOError, ConnectionError):
                pass
            except OSError:  # out of files or memory: the rest wait in the kernel
                await anyio.sleep(_RETRY_SECONDS)

    async def let_in(self) -> None:
        while await self._spoken.wait():
            self._spoken.clear()
            while self._line:
                self.forget(caller := next(iter(self._line)))
                try:
                    await self._loop.connect_accepted_socket(self._protocol, caller.sock)
                except OSError:
                    caller.sock.close()

    def forget(self, caller: _Caller) -> None:
        self._loop.remove_reader(caller.sock.fileno())
        self._line.pop(caller, None)
        self._connections.closed(caller.client, caller)

    def _hear(self, caller: _Caller) -> None:
        self._loop.remove_reader(caller.sock.fileno())
        self._line[caller] = None
        with suppress(OSError):
            if caller.sock.recv(16, socket.MSG_PEEK).startswith(_PROBES):
                self._line.move_to_end(caller, last=False)
        self._spoken.set()
