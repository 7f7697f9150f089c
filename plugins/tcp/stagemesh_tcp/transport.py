"""Listening, dialling and the TLS handshake."""

import ipaddress
import math
import os
import socket
import ssl
from collections.abc import AsyncIterator, Sequence
from contextlib import ExitStack, asynccontextmanager, suppress
from urllib.parse import urlsplit

import anyio
import psutil
from anyio.abc import TaskGroup

from stagemesh import Link, LinkError, NotAdmittedError, TransportContext
from stagemesh_tcp.credentials import Credentials, peer_id
from stagemesh_tcp.link import RECORD, TcpLink

HANDSHAKE_SECONDS = 30.0
MAX_HANDSHAKES = 128
"""Past this, the oldest unfinished one is dropped, so that idle strangers keep nobody out."""
LINGER_SECONDS = 30.0


class TcpTransport:
    def __init__(
        self, context: TransportContext, listener: socket.socket, tasks: TaskGroup
    ) -> None:
        self._host, self.port = listener.getsockname()[:2]
        self._context = context
        self._listener = listener
        self._tasks = tasks
        self._credentials = Credentials(context.key, context.secret())
        self._admit, self._admitted = anyio.create_memory_object_stream[Link](math.inf)
        self._handshakes: list[anyio.CancelScope] = []
        self._links: set[TcpLink] = set()
        self._closed = False

    def addresses(self) -> Sequence[str]:
        if self._context.advertise:
            return [f"tcp://{self._context.advertise}"]
        everywhere = ipaddress.ip_address(self._host).is_unspecified
        hosts = _interfaces(self._listener.family) if everywhere else [self._host]
        return [f"tcp://{f'[{host}]' if ':' in host else host}:{self.port}" for host in hosts]

    async def connect(self, address: str) -> Link:
        try:
            url = urlsplit(address)
            if not url.hostname or not url.port:
                raise ValueError("it is not HOST:PORT")
            return await self._handshake(await _dial(url.hostname, url.port), server=False)
        except (OSError, ValueError) as error:
            if isinstance(error, ssl.SSLError) and error.reason == "TLSV1_ALERT_ACCESS_DENIED":
                raise NotAdmittedError(f"the node at {address} holds another secret") from error
            raise LinkError(f"cannot reach {address}: {error}") from error

    async def accept(self) -> Link:
        return await self._admitted.receive()

    async def listen(self) -> None:
        while True:
            await anyio.wait_readable(self._listener)
            try:
                self._tasks.start_soon(self._screen, self._listener.accept()[0])
            except OSError:  # the caller has gone already, or descriptors have run out
                await anyio.sleep(0.05)

    def close(self) -> None:
        self._closed = True
        for link in list(self._links):
            link.end("this node is stopping")
        self._admit.close()
        self._admitted.close()

    async def _screen(self, plain: socket.socket) -> None:
        with plain, suppress(OSError, ValueError), anyio.move_on_after(HANDSHAKE_SECONDS) as scope:
            self._handshakes.append(scope)
            for stalled in self._handshakes[:-MAX_HANDSHAKES]:
                stalled.cancel()
            try:
                self._admit.send_nowait(await self._handshake(plain, server=True))
            finally:
                self._handshakes.remove(scope)

    async def _handshake(self, plain: socket.socket, server: bool) -> TcpLink:
        credentials = self._credentials
        with plain, ExitStack() as on_failure:
            plain.setblocking(False)
            plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection = (credentials.server if server else credentials.client).wrap_socket(
                plain,
                server_side=server,
                server_hostname=None if server else credentials.server_name,
                do_handshake_on_connect=False,
            )
            on_failure.enter_context(connection)
            while True:
                if self._closed:
                    raise OSError("this node is stopping")
                try:
                    connection.do_handshake()
                    break
                except ssl.SSLWantReadError:
                    await anyio.wait_readable(connection)
                except ssl.SSLWantWriteError:
                    await anyio.wait_writable(connection)
            link = TcpLink(connection, peer_id(connection), self._hang_up, self._context.has_room)
            on_failure.pop_all()
        self._links.add(link)
        return link

    def _hang_up(self, link: TcpLink) -> None:
        self._links.discard(link)
        if self._closed or link.connection.fileno() < 0:
            link.connection.close()
        else:
            self._tasks.start_soon(_linger, link.connection)


async def _linger(connection: ssl.SSLSocket) -> None:
    """Closing with input unread would reset the connection, and lose what is still to be sent."""
    with connection, suppress(OSError), anyio.move_on_after(LINGER_SECONDS):
        connection.shutdown(socket.SHUT_WR)
        while True:
            await anyio.wait_readable(connection)
            with suppress(BlockingIOError):
                if not connection.recv(16 * RECORD):
                    return


async def _dial(host: str, port: int) -> socket.socket:
    code = 0
    for family, kind, _, _, target in await anyio.getaddrinfo(host, port, type=socket.SOCK_STREAM):
        with ExitStack() as on_failure:
            plain = on_failure.enter_context(socket.socket(family, kind))
            plain.setblocking(False)
            try:
                plain.connect(target)
            except BlockingIOError:
                await anyio.wait_writable(plain)
            except OSError as error:
                code = error.errno or code
                continue
            if not (code := plain.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)):
                on_failure.pop_all()
                return plain
    raise OSError(os.strerror(code))


def _interfaces(family: int) -> list[str]:
    """IPv4 first. Loopback means nothing to other machines, so it is a last resort."""
    up = {name for name, stats in psutil.net_if_stats().items() if stats.isup}
    found = [
        ipaddress.ip_address(entry.address)
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if name in up and entry.family in (socket.AF_INET, family)
    ]
    usable = [ip for ip in found if not (ip.is_loopback or (ip.version == 6 and ip.is_link_local))]
    return [str(ip) for ip in sorted(usable, key=lambda ip: ip.version)] or ["127.0.0.1"]


@asynccontextmanager
async def open_tcp(context: TransportContext) -> AsyncIterator[TcpTransport]:
    host = context.bind_ip or ("::" if socket.has_dualstack_ipv6() else "0.0.0.0")
    with socket.create_server(
        (host, context.bind_port),
        family=socket.AF_INET6 if ":" in host else socket.AF_INET,
        dualstack_ipv6=host == "::",
    ) as listener:
        listener.setblocking(False)
        async with anyio.create_task_group() as tasks:
            transport = TcpTransport(context, listener, tasks)
            tasks.start_soon(transport.listen)
            try:
                yield transport
            finally:
                tasks.cancel_scope.cancel()
                transport.close()
