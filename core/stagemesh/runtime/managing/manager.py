"""Runs the operator's commands at this node, or has the member that they name run them."""

from contextlib import aclosing
from functools import partial

import anyio
import structlog
from msgspec.structs import replace

from stagemesh.backend import Progress
from stagemesh.callers import Role
from stagemesh.errors import LinkError, MeshError, UsageError
from stagemesh.runtime.managing.commands import Command, Report, heed, tell
from stagemesh.runtime.managing.site import Site
from stagemesh.runtime.peers.channel import Channel
from stagemesh.runtime.peers.view import MeshView
from stagemesh.status import MemberStatus
from stagemesh.transport import Link

PURPOSE = "manage"
LONGEST_REPORT = 8 << 20

log = structlog.get_logger()


class Manager:
    def __init__(self, site: Site, mesh: MeshView) -> None:
        self._site, self._mesh = site, mesh

    async def run(self, command: Command, progress: Progress, node: str | None = None) -> object:
        """`node` is a member's name or id."""
        member = None if node is None else self._mesh.membership.registry.find(node)
        if member and not member.this:
            return await self._ask(member, command, progress)
        return await _run(command, self._site, progress)

    async def serve(self, link: Link) -> None:
        """Only an owner can have opened it."""
        channel = Channel[Command](link, Command)
        command, site = await channel.receive(), self._site
        if self._mesh.role is not Role.OWNER:
            site = replace(site, lent_only=True)
        log.info("command from a peer", command=command.__struct_config__.tag, peer=link.peer[:8])
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(link.receive)  # raises when the owner hangs up, which cancels the work
            await tell(partial(_run, command, site), channel.send)
            tasks.cancel_scope.cancel()

    async def _ask(self, member: MemberStatus, command: Command, progress: Progress) -> object:
        name = member.name or member.id[:8]
        if (own := self._mesh.role) is not Role.OWNER:
            raise UsageError(f"This node is a {own}, so it cannot manage {name}. Ask an owner.")
        if member.role is Role.CLIENT:
            raise UsageError(f"{name} is a client, so it keeps no models for the mesh.")
        if not member.connected:
            raise UsageError(f"{name} is away. Try again once `mesh members` shows it connected.")
        try:
            async with aclosing(await self._mesh.connect(member.id, PURPOSE)) as link:
                channel = Channel[Report](link, Report, LONGEST_REPORT)
                await channel.send(command)
                while (result := heed(await channel.receive(), progress)) is None:
                    pass
        except LinkError as error:
            raise MeshError(f"{name} did not finish: {error}. Run the command again.") from error
        return result


async def _run(command: Command, site: Site, progress: Progress) -> object:
    if site.lent_only and not command.FOR_WORKERS:
        raise UsageError(
            "That node is a worker: it gets its weights from the model's head, and an owner can "
            "only list, remove and prune those. Name an owner."
        )
    result = await command.run(site, progress)
    if site.node:
        await site.node.spread()
    return result
