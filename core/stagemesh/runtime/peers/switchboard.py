"""A node's transports taken together: listening on each, and dialling by whichever fits."""

import errno
import os
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Self

import anyio
import structlog
from msgspec.structs import replace

from stagemesh.config.settings import NodeSettings
from stagemesh.errors import LinkError, NotAdmittedError, UsageError
from stagemesh.runtime.peers.allowance import Allowance
from stagemesh.runtime.peers.state import State
from stagemesh.transport import Link, Transport, TransportContext, TransportSpec

DEFAULT_PORT = 9338
DEFAULT_TRANSPORT = "tcp"
OPEN_SECONDS = 30.0
REFUSAL_SECONDS = 3.0
"""How long the other addresses are waited for, once one has refused this node."""
HEAD_START = 0.25
"""How long an address is tried alone before the next one is tried as well."""

log = structlog.get_logger()


class Switchboard:
    def __init__(
        self,
        transports: Mapping[str, Transport],
        specs: Sequence[TransportSpec],
        context: TransportContext,
    ) -> None:
        self.transports = transports
        self.wirings = {spec.name: spec.wiring for spec in specs if spec.wiring}
        self._specs, self._context = specs, context

    @classmethod
    async def open(
        cls,
        stack: AsyncExitStack,
        specs: Sequence[TransportSpec],
        settings: NodeSettings,
        state: State,
        allowance: Allowance,
    ) -> Self:
        context = TransportContext(
            key=state.node.key,
            secret=state.secret,
            bind_ip=settings.bind_ip,
            advertise=settings.advertise,
            relays=settings.relay,
            has_room=allowance.has_room,
        )
        transports = {s.name: await _listen(stack, s, settings, state, context) for s in specs}
        board = cls(transports, specs, context)
        ports = {name: transport.port for name, transport in board.transports.items()}
        state.remember(ports=ports, addresses=board.addresses())
        log.info("listening for peers", at=" ".join(state.node.addresses))
        return board

    @asynccontextmanager
    async def with_secret(self, secret: bytes) -> AsyncIterator["Switchboard"]:
        """Another, only for dialling."""
        context = replace(self._context, secret=lambda: secret, relays=())
        async with AsyncExitStack() as stack:
            opened = {s.name: await stack.enter_async_context(s.open(context)) for s in self._specs}
            yield Switchboard(opened, self._specs, context)

    def addresses(self) -> tuple[str, ...]:
        return tuple(each for one in self.transports.values() for each in one.addresses())

    async def dial(self, addresses: Sequence[str], peer: str | None = None) -> tuple[Link, str]:
        """The first of `addresses` to answer, as `peer` if one is named, and the link to it."""
        opened: list[tuple[Link, str]] = []
        errors: list[LinkError] = []

        async def attempt(address: str, failed: anyio.Event) -> None:
            try:
                link = await self._connect(address, peer)
            except LinkError as error:
                errors.append(error)
                failed.set()
                if isinstance(error, NotAdmittedError):
                    limit.deadline = min(limit.deadline, anyio.current_time() + REFUSAL_SECONDS)
            else:
                opened.append((link, address))
                tasks.cancel_scope.cancel()

        with anyio.move_on_after(OPEN_SECONDS) as limit:
            async with anyio.create_task_group() as tasks:
                for address in addresses:
                    tasks.start_soon(attempt, address, failed := anyio.Event())
                    with anyio.move_on_after(HEAD_START):
                        await failed.wait()
        for spare, _ in opened[1:]:
            await spare.aclose()
        if opened:
            return opened[0]
        silence = LinkError(f"no answer from {', '.join(addresses)} in {OPEN_SECONDS:g} s")
        raise next((e for e in errors if isinstance(e, NotAdmittedError)), (*errors, silence)[0])

    async def _connect(self, address: str, peer: str | None) -> Link:
        if (name := transport_of(address)) not in self.transports:
            raise LinkError(f"{address} needs --transport {name}")
        link = await self.transports[name].connect(address)
        if peer not in (None, link.peer):
            await link.aclose()
            raise LinkError(f"another node now answers at {address}")
        return link


def transport_of(address: str) -> str:
    return address.partition("://")[0]


def choose_transports(
    settings: NodeSettings, usual: Sequence[str], installed: Mapping[str, TransportSpec]
) -> list[TransportSpec]:
    """Those that the user named, or else the mesh's `usual` ones, or else the default."""
    default = [DEFAULT_TRANSPORT] if DEFAULT_TRANSPORT in installed else list(installed)
    names = settings.transport or [name for name in usual if name in installed] or usual or default
    for name in names:
        if name not in installed:
            raise UsageError(
                f"The transport {name!r} is not installed. "
                f"Install its plugin, or give --transport one of: {', '.join(installed)}."
            )
    # The default goes first: it is the one to prefer, and it has first claim on the port.
    specs = [installed[n] for n in sorted(dict.fromkeys(names), key=DEFAULT_TRANSPORT.__ne__)]
    if settings.relay and not any(spec.relays for spec in specs):
        able = " or ".join(name for name, spec in installed.items() if spec.relays)
        raise UsageError(
            f"--relay has no effect on {' or '.join(names)}. "
            + (f"Add --transport {able}." if able else "Leave it out.")
        )
    return specs


async def _listen(
    stack: AsyncExitStack,
    spec: TransportSpec,
    settings: NodeSettings,
    state: State,
    context: TransportContext,
) -> Transport:
    named = settings.bind_port
    ports = [state.node.ports.get(spec.name, DEFAULT_PORT), 0] if named is None else [named]
    for port in ports:
        try:
            return await stack.enter_async_context(spec.open(replace(context, bind_port=port)))
        except OSError as error:
            failure = error
    if failure.errno == errno.EADDRINUSE:
        raise UsageError(
            f"--bind-port {named} is in use. Stop what listens there, or name another port."
        )
    cause = os.strerror(failure.errno) if failure.errno else failure
    raise UsageError(
        f"Cannot listen for peers on {settings.bind_ip or 'every interface'}, port {ports[0]}: "
        f"{cause}. Check --bind-ip and --bind-port."
    )
