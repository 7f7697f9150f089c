"""uvicorn, as one of the node's tasks."""

import asyncio
import contextlib
import errno
import os
import socket
from collections.abc import Iterator, Sequence

import anyio
import uvicorn
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

from stagemesh.config.settings import NodeSettings
from stagemesh.errors import UsageError
from stagemesh.frontend import FrontendSpec
from stagemesh.runtime.http.access import Access, check_access
from stagemesh.runtime.http.connections import IDLE_SECONDS, Connections
from stagemesh.runtime.http.door import Door
from stagemesh.runtime.http.gate import Gate
from stagemesh.runtime.http.routes import NodeApi, own_routes
from stagemesh.runtime.http.view import View

MAX_HEADER_BYTES = 64 << 10

_LAST_WORDS_SECONDS = 0.2
"""How long a stopping server lets open answers send the error that ends them."""


def listen(settings: NodeSettings) -> socket.socket:
    """Opens the API's port, so that a mistake is reported before anything slow begins."""
    check_access(settings)
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        both = family == socket.AF_INET6 and not settings.host.strip(":0")
        address = settings.host, settings.port
        sock = socket.create_server(
            address,
            family=family,
            backlog=socket.SOMAXCONN,
            dualstack_ipv6=both and socket.has_dualstack_ipv6(),
        )
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise UsageError(
                f"Port {settings.port} on {settings.host} is in use. "
                "Stop what listens there, or choose another with --port."
            ) from None
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else "no such host"
        raise UsageError(
            f"Cannot listen on {settings.host} port {settings.port}: {cause}. "
            "Check --host and --port."
        ) from None
    # Accepted connections inherit this. Without it a token can wait 40 ms for an acknowledgement.
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return sock


def application(node: NodeApi, access: Access, frontends: Sequence[FrontendSpec]) -> ASGIApp:
    view, specs = View(node), (own_routes(node, access), *frontends)
    gate = Gate(
        access, [(route, spec) for spec in specs for route in spec.routes(view)], node.refresh
    )
    return CORSMiddleware(
        gate,
        allow_origin_regex=access.origins.pattern,
        allow_methods=["GET", "POST", "DELETE"],
        allow_headers=["*"],
        expose_headers=["x-request-id", "retry-after"],
    )


async def serve_http(
    node: NodeApi,
    access: Access,
    frontends: Sequence[FrontendSpec],
    sock: socket.socket,
) -> None:
    """Serves until it is cancelled."""
    server = _Server(Connections(application(node, access, frontends)), sock)
    try:
        await server.serve(sockets=[])
    finally:
        sock.close()
        with anyio.CancelScope(shield=True):
            await server.stop()


class _Server(uvicorn.Server):
    def __init__(self, connections: Connections, listener: socket.socket) -> None:
        # Unlike httptools, h11 bounds the headers, and reads the body of a request that offers
        # `Upgrade: h2c`, as Java's client does.
        class Counted(H11Protocol):
            def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
                super().connection_made(transport)
                connections.opened(self.client, transport)

            def connection_lost(self, exc: Exception | None) -> None:
                connections.closed(self.client, self.transport)
                # Told of a reset, uvicorn leaves its idle timer to hold all this for two minutes.
                super().connection_lost(None)

        config = uvicorn.Config(
            connections,
            interface="asgi3",
            http=Counted,
            h11_max_incomplete_event_size=MAX_HEADER_BYTES,
            lifespan="off",
            ws="none",
            log_config=None,
            log_level="error",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=IDLE_SECONDS,
        )
        super().__init__(config)
        self._connections, self._listener = connections, listener
        self._door = Door(connections, lambda: Counted(config, self.server_state, {}))

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # signals are the node's

    async def main_loop(self) -> None:
        """A tick only renews the Date header, and uvicorn's ten a second would slow decoding."""
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._door.accept, self._listener)
            tasks.start_soon(self._door.let_in)
            while not await self.on_tick(0):
                await anyio.sleep(1)
                self._connections.tick()

    async def stop(self) -> None:
        await self._wait_for_handlers()
        self._connections.abort()  # their handlers see a hang-up
        await self._wait_for_handlers()

    async def _wait_for_handlers(self) -> None:
        if self.server_state.tasks:
            await asyncio.wait(self.server_state.tasks, timeout=_LAST_WORDS_SECONDS)
