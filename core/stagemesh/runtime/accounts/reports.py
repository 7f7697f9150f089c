"""Owners tell each other their counts, over one link for each pair."""

from contextlib import aclosing

import anyio
from anyio.abc import TaskGroup
from msgspec import Struct

from stagemesh.callers import Role
from stagemesh.errors import LinkError
from stagemesh.runtime.accounts.book import Book, Counts
from stagemesh.runtime.faults import contained
from stagemesh.runtime.peers.channel import Channel
from stagemesh.runtime.peers.view import MeshView
from stagemesh.transport import Link

PURPOSE = "usage"
RETRY_SECONDS = 1.0


class Report(Struct, frozen=True):
    counts: Counts
    """At first all that the sender knows, and then those of its own that have changed."""
    active: dict[str, int]
    """Its requests that have not ended, by account."""


class Reports:
    def __init__(self, book: Book, mesh: MeshView) -> None:
        self._book = book
        self._mesh = mesh
        self._dialled = set[str]()
        self._links: dict[str, Link] = {}
        """Each peer's newest. An older one may not yet know that it has ended."""

    async def run(self) -> None:
        mesh = self._mesh
        async with anyio.create_task_group() as tasks:
            while True:
                self._dial_new_owners(tasks)
                await mesh.changed()

    async def exchange(self, link: Link) -> None:
        """Until the link ends."""
        book, channel = self._book, Channel[Report](link, Report)
        self._links[link.peer] = link
        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._tell, channel)
                while True:
                    report = await channel.receive()
                    book.merge(report.counts)
                    if self._links.get(link.peer) is link:
                        book.active_elsewhere[link.peer] = report.active
        finally:
            if self._links.get(link.peer) is link:
                del self._links[link.peer]
                book.active_elsewhere.pop(link.peer, None)

    def _dial_new_owners(self, tasks: TaskGroup) -> None:
        for peer in self._mesh.members().keys() - self._dialled:
            if self._is_ours_to_dial(peer):
                self._dialled.add(peer)
                tasks.start_soon(self._dial, peer)

    def _is_ours_to_dial(self, peer: str) -> bool:
        mesh, member = self._mesh, self._mesh.members().get(peer)
        owners = bool(member and member.peer.role is mesh.role is Role.OWNER)
        return owners and mesh.id < peer

    async def _dial(self, peer: str) -> None:
        try:
            while self._is_ours_to_dial(peer):
                with contained("telling usage failed"):
                    try:
                        async with aclosing(await self._mesh.connect(peer, PURPOSE)) as link:
                            await self.exchange(link)
                    except* LinkError:
                        pass
                await anyio.sleep(RETRY_SECONDS)
        finally:
            self._dialled.remove(peer)

    async def _tell(self, channel: Channel[Report]) -> None:
        book = self._book
        counts = book.counts
        while True:
            seen, told = book.news.count, dict(book.counts[book.node])
            await channel.send(Report(counts, {key: len(tabs) for key, tabs in book.tabs.items()}))
            if seen == book.news.count:
                await book.news.wait()
            own = book.counts[book.node].items()
            counts = {book.node: {key: each for key, each in own if each is not told.get(key)}}
