"""Nodes that are asked for the same model agree on one head, and the others stand by."""

import anyio
import structlog

from stagemesh.config.settings import ModelSettings
from stagemesh.placement.lock import Lock
from stagemesh.runtime import transfer
from stagemesh.runtime.head import Head
from stagemesh.runtime.site import Site

JOIN_SECONDS = 5.0
"""How long a node that was told of other members looks for them before it serves alone."""
GATHER_SECONDS = 1.0

log = structlog.get_logger()


class Candidacy:
    """This node's part in serving one model."""

    def __init__(
        self, site: Site, settings: ModelSettings, lock: Lock | None, replica: bool = False
    ) -> None:
        self.id = site.backend_for(settings.model)[1]
        self.replica = replica
        """It was loaded here on purpose, so it is served whoever else serves it."""
        self.head: Head | None = None
        self.scope = anyio.CancelScope()
        self.ended = anyio.Event()
        self._site = site
        self._settings = settings
        self._lock = lock

    async def run(self) -> None:
        site = self._site
        if not self.replica and (site.settings.join or not site.membership.joined):
            with anyio.move_on_after(JOIN_SECONDS):
                while not site.members():
                    await site.changed()
            await anyio.sleep(GATHER_SECONDS)
        while True:
            while not self._elected():
                await self._learn_manifest()
                with anyio.move_on_after(1):
                    await site.changed()
            self.head = Head(site, self._settings, self._lock)
            site.announce()
            try:
                async with anyio.create_task_group() as tasks:
                    tasks.start_soon(self.head.serve)
                    while not self._outranked(self.head):
                        with anyio.move_on_after(1):
                            await site.changed()
                    log.info("another node heads this model", model=self.id)
                    tasks.cancel_scope.cancel()
            finally:
                self.head = None
                site.announce()

    def _elected(self) -> bool:
        site = self._site
        if self.replica:
            return True
        if self._lock:
            rivals = [p for p, a in site.members().values() if self.id in a.wants]
            first = self._lock.stages[0].node.casefold()
            return not any(first in (peer.id, peer.name.casefold()) for peer in rivals)
        return not site.draining and not any(
            any(status.id == self.id for status in advert.heads)
            or (self.id in advert.wants and peer.id < site.membership.id and not advert.draining)
            for peer, advert in site.members().values()
        )

    def _outranked(self, head: Head) -> bool:
        """Of two heads that meet, one that is ready stays, and otherwise the lower id."""
        if self.replica or (head.requests and head.state == "ready"):
            return False
        if self._lock:
            return not self._elected()
        own = (head.state != "ready", self._site.membership.id)
        return any(
            (status.state != "ready", peer.id) < own
            for peer, advert in self._site.members().values()
            for status in advert.heads
            if status.id == self.id and self.id not in advert.replicas and not advert.draining
        )

    async def _learn_manifest(self) -> None:
        """So that, on taking over, it can tell whether the survivors hold every blob."""
        library = self._site.library
        for peer, advert in self._site.members().values():
            heads = any(status.id == self.id for status in advert.heads)
            if heads and advert.holds.get(self.id) not in (None, library.hashes.get(self.id)):
                if manifest := (await transfer.holdings(self._site, peer.id, self.id)).manifest:
                    library.know(self.id, manifest)
                return
