"""Bounds the API's connections in number, and ends those that wait for a client for too long."""

import resource
from dataclasses import dataclass
from typing import Protocol

from starlette.types import ASGIApp, Message, Receive, Scope, Send

MAX_CONNECTIONS = 1024
MAX_UNREAD_BYTES = 256 << 20
"""Past this in all, a client that has stopped reading is not waited for."""
HEADER_SECONDS = 10
IDLE_SECONDS = 120
"""Longer than clients keep an idle connection, so that none is closed as it is reused."""
UNREAD_SECONDS = 60


def most_connections() -> int:
    """Half of the process's files are kept for peers, stages and the store."""
    files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return min(MAX_CONNECTIONS, files // 2) if files > 0 else MAX_CONNECTIONS


class Transport(Protocol):
    def get_write_buffer_size(self) -> int: ...

    def abort(self) -> None: ...


@dataclass(eq=False)
class _Connection:
    transport: Transport
    seconds_left: int = HEADER_SECONDS
    """For the next request's headers."""
    requests: int = 0
    answering: bool = False
    """It has sent a whole request, so it is the node's turn."""
    unread: int = 0
    unread_seconds: int = 0


class Connections:
    """It wraps the application, to see which connections have a request."""

    def __init__(self, application: ASGIApp) -> None:
        self._application = application
        self._most = most_connections()
        self._open: dict[object, _Connection] = {}
        """By the client's address. The one that has been quiet for longest comes first."""

    def opened(self, client: object, transport: Transport) -> None:
        """At the limit, a newcomer takes the place of one that the node is waiting for."""
        self._open[client] = _Connection(transport)
        if len(self._open) > self._most:
            quiet = (key for key, each in self._open.items() if not (each.answering or each.unread))
            self._open.pop(next(quiet)).transport.abort()

    def closed(self, client: object, transport: Transport) -> None:
        if client in self._open and self._open[client].transport is transport:
            del self._open[client]

    def tick(self) -> None:
        """Once a second. Ticks are counted, so that a node that has slept blames nobody."""
        crowded = sum(each.unread for each in self._open.values()) > MAX_UNREAD_BYTES
        for each in list(self._open.values()):
            before, each.unread = each.unread, each.transport.get_write_buffer_size()
            each.unread_seconds = each.unread_seconds + 1 if each.unread == before > 0 else 0
            each.seconds_left -= not (each.requests or each.unread)
            if each.seconds_left < 0 or each.unread_seconds > (1 if crowded else UNREAD_SECONDS):
                each.transport.abort()

    def abort(self) -> None:
        for each in list(self._open.values()):
            each.transport.abort()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        client = scope["client"]
        if not (connection := self._open.get(client)):
            return await self._application(scope, receive, send)  # which sees a hang-up

        async def watched() -> Message:
            message = await receive()
            connection.answering = not message.get("more_body")
            if self._open.get(client) is connection:
                self._open[client] = self._open.pop(client)
            return message

        connection.requests += 1
        try:
            await self._application(scope, watched, send)
        finally:
            connection.requests -= 1
            connection.answering &= bool(connection.requests)
            connection.seconds_left = IDLE_SECONDS
