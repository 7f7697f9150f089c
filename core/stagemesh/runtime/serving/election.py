"""Nodes that are asked for the same model agree on one head, and the others stand by."""

import anyio
import structlog

from stagemesh.config.settings import ModelSettings
from stagemesh.placement.lock import Lock
from stagemesh.runtime.serving.head import Head
from stagemesh.runtime.site import Site
from stagemesh.runtime.weights import transfer
from stagemesh.runtime.weights.library import Shelf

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
        if self._lock:
            if not self._elected():
                log.info("standing by", model=self.id, reason=self.awaited)
        elif not self.replica and (site.settings.join or not site.membership.joined):
            with anyio.move_on_after(JOIN_SECONDS):
                while not site.members():
                    await site.changed()
            await anyio.sleep(GATHER_SECONDS)
        while True:
            shelf = None
            while not self._elected():
                shelf = await self._learn_weights() or shelf
                with anyio.move_on_after(1):
                    await site.changed()
            self.head = head = Head(site, self._settings, self._lock, shelf)
            site.announce()
            try:
                async with anyio.create_task_group() as tasks:
                    tasks.start_soon(self._step_down, head, tasks.cancel_scope)
                    await head.serve()
                    tasks.cancel_scope.cancel()
            finally:
                self.head = None
                site.announce()

    @property
    def awaited(self) -> str:
        """Why no node heads the model yet."""
        if self._lock and not self._elected():
            return f"the topology lock leaves it to {self._lock.stages[0].node!r} to serve it"
        return "its head is being chosen"

    def _elected(self) -> bool:
        site = self._site
        if self.replica:
            return True
        if self._lock:
            first = self._lock.stages[0].node.casefold()
            return first in (site.membership.id, site.settings.name.casefold())
        return not site.draining and not any(
            any(status.id == self.id for status in advert.heads)
            or (self.id in advert.wants and peer.id < site.membership.id)
            for peer, advert in site.members().values()
            if not advert.draining
        )

    async def _step_down(self, head: Head, serving: anyio.CancelScope) -> None:
        while not self._outranked(head):
            with anyio.move_on_after(1):
                await self._site.changed()
        log.info("another node heads this model", model=self.id)
        serving.cancel()

    def _outranked(self, head: Head) -> bool:
        """Of two heads that meet, one that is ready stays, and otherwise the lower id."""
        if self.replica or self._lock or (head.requests and head.state == "ready"):
            return False
        own = (head.state != "ready", self._site.membership.id)
        return any(
            (status.state != "ready", peer.id) < own
            for peer, advert in self._site.members().values()
            for status in advert.heads
            if status.id == self.id and self.id not in advert.replicas and not advert.draining
        )

    async def _learn_weights(self) -> Shelf | None:
        """So that, on taking over, it can tell whether the survivors hold every blob."""
        for peer, advert in self._site.members().values():
            for status in advert.heads:
                if status.id == self.id and status.manifest_sha256:
                    return await transfer.learn(self._site, peer.id, status)
        return None
