"""An iroh endpoint. Its addresses are `quic://ID@HOST:PORT?relay=URL`; the ID may be left out."""

import asyncio
import hmac
import math
import socket
from collections.abc import AsyncIterator, Sequence
from contextlib import ExitStack, asynccontextmanager, suppress
from urllib.parse import parse_qsl, urlencode, urlsplit

import anyio
import iroh
import structlog
from anyio.abc import TaskGroup

from stagemesh import Link, LinkError, NotAdmittedError, TransportContext, UsageError
from stagemesh_quic.admission import (
    PROOF_BYTES,
    Strangers,
    answer_knocks,
    knock,
    proof,
    protocol_name,
)
from stagemesh_quic.binding import copy_in_bulk
from stagemesh_quic.link import QuicLink

HANDSHAKE_SECONDS = 30.0
RELAY_SECONDS = 5.0
CLOSE_SECONDS = 1.0
NO_SHARED_PROTOCOL = "error 120"
"""How iroh reports TLS's `no_application_protocol` alert."""

log = structlog.get_logger()


class QuicTransport:
    def __init__(
        self, context: TransportContext, endpoint: iroh.Endpoint, port: int, tasks: TaskGroup
    ) -> None:
        self.port = port
        self._id = endpoint.id().to_bytes().hex()
        self._context = context
        self._endpoint = endpoint
        self._tasks = tasks
        self._strangers = Strangers(HANDSHAKE_SECONDS)
        self._admit, self._admitted = anyio.create_memory_object_stream[Link](math.inf)

    def addresses(self) -> Sequence[str]:
        found, context = self._endpoint.addr(), self._context
        if context.advertise:
            places = [context.advertise]
        elif context.bind_ip not in (None, "0.0.0.0", "::"):
            places = [_place(str(context.bind_ip), self.port)]
        else:
            places = found.direct_addresses() or [_place("127.0.0.1", self.port)]
        query = f"?{urlencode({'relay': relay})}" if (relay := found.relay_url()) else ""
        return [f"quic://{self._id}@{place}{query}" for place in places]

    async def connect(self, address: str) -> Link:
        secret = self._context.secret()
        try:
            target = await _resolve(address, secret)
            if target.id().to_bytes().hex() == self._id:
                raise LinkError(f"{address} is this node itself")
            connection = await self._endpoint.connect(target, protocol_name(secret))
            return await self._prove(connection, await connection.open_bi(), secret)
        except iroh.IrohError as error:
            if NO_SHARED_PROTOCOL in error.debug_message():
                raise NotAdmittedError(f"the node at {address} holds another secret") from None
            raise LinkError(f"cannot reach {address}: {error.message()}") from None
        except (anyio.IncompleteRead, anyio.BrokenResourceError):
            raise LinkError(
                f"{address} did not give its key; if it uses tcp as well, add --transport tcp"
            ) from None
        except (OSError, ValueError) as error:
            raise LinkError(f"cannot reach {address}: {error}") from error

    async def accept(self) -> Link:
        return await self._admitted.receive()

    async def listen(self) -> None:
        with self._admit, self._admitted:
            while incoming := await self._endpoint.accept_next():
                self._tasks.start_soon(self._screen, incoming)

    async def _screen(self, incoming: iroh.Incoming) -> None:
        secret = self._context.secret()
        with suppress(iroh.IrohError, LinkError), self._strangers.hearing(), ExitStack() as refusal:
            # iroh leaks the connection of a call that is cancelled just as it succeeds.
            connection = await asyncio.shield(_greet(incoming))
            refusal.callback(connection.close, 0, b"")
            link = await self._prove(connection, await connection.accept_bi(), secret)
            refusal.pop_all()
            with suppress(anyio.ClosedResourceError):
                self._admit.send_nowait(link)

    async def _prove(
        self, connection: iroh.Connection, stream: iroh.BiStream, secret: bytes
    ) -> Link:
        peer = connection.remote_id().to_bytes().hex()
        await stream.send().write_all(proof(secret, "from", self._id, "to", peer))
        theirs = await stream.recv().read_exact(PROOF_BYTES)
        if not hmac.compare_digest(theirs, proof(secret, "from", peer, "to", self._id)):
            connection.close(0, b"")
            raise NotAdmittedError(f"node {peer[:8]} holds another secret")
        link = QuicLink(connection, stream, peer, self._context.has_room)
        self._tasks.start_soon(link.run)
        return link


async def _greet(incoming: iroh.Incoming) -> iroh.Connection:
    return await (await incoming.accept()).connect()


async def _resolve(address: str, secret: bytes) -> iroh.EndpointAddr:
    url = urlsplit(address)
    if not url.hostname or not url.port:
        raise ValueError("it is not HOST:PORT")
    key = bytes.fromhex(url.username or "") or await knock(url.hostname, url.port, secret)
    found = await anyio.getaddrinfo(url.hostname, url.port, type=socket.SOCK_DGRAM)
    places = [_place(entry[4][0], url.port) for entry in found]
    relay = dict(parse_qsl(url.query)).get("relay")
    return iroh.EndpointAddr(iroh.EndpointId.from_bytes(key), relay, places)


def _place(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _relay_mode(relays: Sequence[str]) -> iroh.RelayMode:
    urls = []
    for relay in relays:
        if relay == "default":
            urls += iroh.RelayMode.default_mode().relay_map().urls()
        elif relay.lower().startswith(("https://", "http://")):
            urls.append(relay)
        else:
            raise UsageError(f"--relay is {relay!r}. Give an https:// URL, or `default`.")
    try:
        return iroh.RelayMode.custom_from_urls(urls) if urls else iroh.RelayMode.disabled()
    except iroh.IrohError as error:
        raise UsageError(f"--relay is not a valid URL: {error.message()}.") from None


def _free_port(host: str, port: int) -> int:
    """iroh does not say why it could not bind, so the port is tried here first."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.bind((host, port))
        return int(probe.getsockname()[1])


@asynccontextmanager
async def open_quic(context: TransportContext) -> AsyncIterator[QuicTransport]:
    copy_in_bulk()
    host = context.bind_ip or "0.0.0.0"
    port = _free_port(host, context.bind_port)
    options = iroh.EndpointOptions(
        preset=iroh.preset_minimal(),
        bind_addr=_place(host, port),
        secret_key=context.key,
        alpns=[protocol_name(context.secret())],
        relay_mode=_relay_mode(context.relays),
    )
    try:
        endpoint = await iroh.Endpoint.bind(options)
    except iroh.IrohError as error:
        raise OSError(error.message()) from None
    try:
        if context.relays:  # so that the first token already names the relay
            with anyio.move_on_after(RELAY_SECONDS) as waiting:
                await endpoint.online()
            if waiting.cancelled_caught:
                log.warning("no relay has answered; still trying", relays=context.relays)
        async with anyio.create_task_group() as tasks:
            transport = QuicTransport(context, endpoint, port, tasks)
            tasks.start_soon(transport.listen)
            await tasks.start(answer_knocks, endpoint.id().to_bytes(), context, port)
            yield transport
            tasks.cancel_scope.cancel()
    finally:
        with anyio.move_on_after(CLOSE_SECONDS, shield=True):
            await endpoint.close()
