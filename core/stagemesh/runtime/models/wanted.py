"""A model that this node was asked to serve: it stands by until elected, and then heads it."""

from collections.abc import Callable

import anyio
import structlog

from stagemesh.config.settings import ModelSettings
from stagemesh.placement.lock import Lock
from stagemesh.runtime.models import election
from stagemesh.runtime.models.head import Head
from stagemesh.runtime.models.lifecycle import Lifecycle, Phase
from stagemesh.runtime.peers.view import MeshView
from stagemesh.runtime.weights.library import Weights
from stagemesh.runtime.weights.sourcing import Sources

JOIN_SECONDS = 5.0
"""How long a node that was told of other members looks for them before it serves alone."""
GATHER_SECONDS = 1.0

NewHead = Callable[[ModelSettings, Lifecycle, Weights | None], Head]

log = structlog.get_logger()


class WantedModel:
    def __init__(
        self,
        settings: ModelSettings,
        life: Lifecycle,
        mesh: MeshView,
        sources: Sources,
        lock: Lock | None,
        replica: bool,
    ) -> None:
        self.id = sources.model_id(settings.model)
        self.life = life
        self.replica = replica
        """It was loaded here on purpose, so it is served whoever else serves it."""
        self.head: Head | None = None
        self.scope = anyio.CancelScope()
        """Cancelled to unload it."""
        self._settings = settings
        self._mesh = mesh
        self._sources = sources
        self._lock = lock

    async def run(self, new_head: NewHead, expects_peers: bool) -> None:
        """Raises `MeshError` if the model can never be served."""
        mesh = self._mesh
        if self._lock:
            if not self._elected():
                log.info("standing by", model=self.id, reason=self.awaited)
        elif not self.replica and expects_peers:
            with anyio.move_on_after(JOIN_SECONDS):
                while not mesh.members():
                    await mesh.changed()
            await anyio.sleep(GATHER_SECONDS)
        while True:
            weights = None
            while not self._elected():
                weights = await self._learn_weights() or weights
                await mesh.changed(within=1)
            self.life.elected()
            self.head = head = new_head(self._settings, self.life, weights)
            mesh.announce()
            try:
                async with anyio.create_task_group() as tasks:
                    tasks.start_soon(self._step_down, head, tasks.cancel_scope)
                    await head.serve()
                    tasks.cancel_scope.cancel()
            finally:
                self.head = None
                self.life.stepped_down()
                mesh.announce()

    @property
    def awaited(self) -> str:
        """Why no node heads the model yet."""
        if self._lock and not self._elected():
            return f"the topology lock leaves it to {self._lock.stages[0].node!r} to serve it"
        return "its head is being chosen"

    def _elected(self) -> bool:
        mesh = self._mesh
        if self.replica:
            return True
        if self._lock:
            return election.named_by(self._lock, mesh.id, mesh.name)
        return not mesh.draining and election.is_next(self.id, mesh.id, mesh.members())

    async def _step_down(self, head: Head, serving: anyio.CancelScope) -> None:
        while not self._outranked(head):
            await self._mesh.changed(within=1)
        log.info("another node heads this model", model=self.id)
        serving.cancel()

    def _outranked(self, head: Head) -> bool:
        ready = self.life.phase is Phase.READY
        if self.replica or self._lock or (head.requests and ready):
            return False
        return election.outranked(self.id, self._mesh.id, ready, self._mesh.members())

    async def _learn_weights(self) -> Weights | None:
        """So that, on taking over, it can tell whether the survivors hold every blob."""
        for (peer, _), status in self._mesh.heads(self.id):
            if status.manifest_sha256:
                return await self._sources.learn(peer.id, status)
        return None
