"""Being a client of a stranger's mesh: picking one that answers, and noticing that it has gone."""

import hmac
import random
import secrets
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import anyio
import structlog
from msgspec.structs import replace

from stagemesh.config.installed import Plugins
from stagemesh.config.settings import NodeSettings
from stagemesh.errors import UsageError, first_error
from stagemesh.frontend import Mesh, ServiceSpec
from stagemesh.runtime.listed.finding import REASON_CHARACTERS, Found, find, open_boards, plain
from stagemesh.runtime.listed.reach import direct, fenced
from stagemesh.runtime.peers.inviting import following
from stagemesh.runtime.peers.opening import open_membership
from stagemesh.runtime.peers.registry import ID_LETTERS
from stagemesh.runtime.peers.state import State, open_state

ANSWER_SECONDS = 10.0
HEAD_START = 0.5
"""How long a listing is tried alone before the next one is tried as well."""
MOST_TRIED = 64
LOST_SECONDS = 15

log = structlog.get_logger()


class MeshLostError(UsageError):
    """Of that kind because no other from a service stops the node."""


class Visitor:
    """It has a key of its own for each mesh, and none is that of the user's own node."""

    def __init__(self, settings: NodeSettings, plugins: Plugins) -> None:
        self._boards = open_boards(settings.public, plugins)
        transports = tuple(direct(plugins.transports))
        if other := set(settings.transport) - set(transports):
            raise UsageError(
                f"--public dials strangers by {' or '.join(transports)} alone. "
                f"Leave out --transport {min(other)}."
            )
        self._settings = replace(
            settings,
            transport=settings.transport or transports,
            bind_ip=settings.bind_ip or "127.0.0.1",
            bind_port=settings.bind_port or 0,
        )
        self._plugins = plugins
        self._secret = secrets.token_bytes(32)
        self._last = ""

    async def pick(self) -> Found:
        """The mesh that it had before, if that answers, or else any."""
        found, named = await find(self._boards), self._settings.listing
        if named:  # a name can be anyone's, so an id is never taken for one
            by_id = len(named) >= ID_LETTERS and not named.lower().strip("0123456789abcdef")
            found = [
                f for f in found if (f.id.startswith(named.lower()) if by_id else f.name == named)
            ]
        random.shuffle(found)
        found.sort(key=lambda each: each.id != self._last)
        if chosen := await self.first_to_answer(found[:MOST_TRIED]):
            self._last = chosen.id
            return chosen
        which, where = f" as {named!r}" if named else "", " or ".join(self._boards)
        if found:
            raise UsageError(
                f"No mesh that is listed{which} at {where} answers. Try later, or another relay."
            )
        raise UsageError(f"No mesh is listed{which} at {where}. `mesh discover` shows listings.")

    async def first_to_answer(self, found: Sequence[Found]) -> Found | None:
        answered: list[Found] = []

        async def attempt(each: Found, failed: anyio.Event) -> None:
            try:
                with anyio.fail_after(ANSWER_SECONDS):
                    await self._knock(each)
            except Exception as errors:  # whatever one stranger does, the next may do better
                error = first_error(errors)
                silent = isinstance(error, TimeoutError)
                reason = "it does not answer" if silent else plain(str(error), REASON_CHARACTERS)
                log.info("listing passed over", name=each.name, id=each.id[:16], reason=reason)
                failed.set()
            else:
                answered.append(each)
                tasks.cancel_scope.cancel()

        async with anyio.create_task_group() as tasks:
            for each in found:
                tasks.start_soon(attempt, each, failed := anyio.Event())
                with anyio.move_on_after(HEAD_START):
                    await failed.wait()
        return answered[0] if answered else None

    async def _knock(self, found: Found) -> None:
        """Returns once an owner has let it in."""
        state, transports = State(self._key(found)), fenced(self._plugins.transports, found.reach)
        settings = replace(self._settings, bind_port=0)
        with following(found.token.encode(), state) as token:
            opening = open_membership(settings, transports, state, token, lambda _: b"", {})
            async with opening as membership:
                while membership.met is None:
                    await membership.changed()

    @contextmanager
    def visit(self, found: Found) -> Iterator[tuple[NodeSettings, Plugins]]:
        """What to run the node with. It stops with `MeshLostError`."""
        watch = ServiceSpec(
            "visit", partial(_watch, found.token.ticket.invitation.offer.terms.ends)
        )
        plugins = replace(
            self._plugins,
            transports=fenced(self._plugins.transports, found.reach),
            services=(*self._plugins.services, watch),
        )
        with TemporaryDirectory(prefix="stagemesh-public-") as folder:
            settings = replace(self._settings, state_dir=Path(folder), join=found.token.encode())
            with open_state(settings.state_dir) as state:
                state.remember(key=self._key(found))
                # It starts as one that has been let in, which no refusal can make exit.
                with following(settings.join, state):
                    state.remember(members={found.id: ()})
            yield settings, plugins

    def _key(self, found: Found) -> bytes:
        return hmac.digest(self._secret, found.id.encode(), "sha256")


async def _watch(ends: float | None, mesh: Mesh) -> None:
    alone = 0
    while alone < LOST_SECONDS:
        await anyio.sleep(1)
        if ends is not None and time.time() >= ends:
            raise MeshLostError("its invitation has run out")
        alone = 0 if any(not peer.problem for peer in mesh.status().peers) else alone + 1
    raise MeshLostError(f"no answer for {LOST_SECONDS} s")
