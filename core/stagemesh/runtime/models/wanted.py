"""A model that this node was asked to serve: it stands by until elected, and then heads it."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import anyio
import structlog
from msgspec.structs import replace

from stagemesh.config.settings import ModelSettings
from stagemesh.errors import MeshError, first_error
from stagemesh.placement.lock import Lock
from stagemesh.runtime.faults import explained
from stagemesh.runtime.models import election
from stagemesh.runtime.models.head import Head
from stagemesh.runtime.models.lifecycle import Lifecycle, Phase
from stagemesh.runtime.models.report import with_model
from stagemesh.runtime.models.stay import Stay
from stagemesh.runtime.peers.view import JOIN_SECONDS, MeshView
from stagemesh.runtime.weights.library import Weights
from stagemesh.runtime.weights.sourcing import Sources
from stagemesh.status import ModelStatus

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
        self.stay: Stay | None = None
        """Set while it is a guest: a model that a request had loaded."""
        self.head: Head | None = None
        self.scope = anyio.CancelScope()
        """Cancelled to unload it."""
        self.settings = settings
        self._mesh = mesh
        self._sources = sources
        self._lock = lock

    async def run(self, new_head: NewHead, expects_peers: bool) -> None:
        """This is where a model's faults stop, unless it has never run and is not likely to."""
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
            try:
                await self._head(new_head, *await self._stand_by())
            except* Exception as errors:
                error = first_error(errors)
                if not self.life.proven and (self.replica or isinstance(error, MeshError)):
                    raise
                self.life.failed(explained(error, "model failed", model=self.id))
                log.warning("model will start again", model=self.id, reason=self.life.reason)
            if self.life.phase is Phase.FAILED:
                await anyio.sleep(self.life.rest)
                self.life.rested()
                mesh.announce()

    async def _stand_by(self) -> tuple[Weights | None, str]:
        """Until it is elected. Returns the weights and the generation of the last head."""
        weights, generation = None, ""
        while not self._elected():
            for (peer, _), status in self._mesh.heads(self.id):
                generation = status.generation
                if status.state == "ready":
                    self.life.saw_ready_elsewhere()
                if status.manifest_sha256:
                    weights = (
                        await self._sources.learn(peer.id, status, self.settings.model) or weights
                    )
            if not self._elected():
                await self._mesh.changed(within=1)
        return weights, generation

    async def _head(self, new_head: NewHead, weights: Weights | None, generation: str) -> None:
        self.life.elected()
        try:
            self.head = head = new_head(self.settings, self.life, weights)
            self._mesh.announce()
            # Or the memory of the last head's stages would seem taken, and the context be cut.
            await self._mesh.released(generation)
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._step_down, head, tasks.cancel_scope)
                await head.serve()
                tasks.cancel_scope.cancel()
        finally:
            self.head = None
            self.life.stepped_down()
            self._mesh.announce()

    @property
    def is_open(self) -> bool:
        """Whether it takes requests."""
        leaving = self.scope.cancel_called or bool(self.stay and self.stay.leaving)
        return self.life.phase is Phase.READY and not leaving

    @contextmanager
    def answering(self, keep_alive: float | None) -> Iterator[None]:
        if not (stay := self.stay):
            yield
            return
        stay.began(keep_alive)
        try:
            yield
        finally:
            stay.ended(anyio.current_time())
            self._mesh.notify()

    def status(self) -> ModelStatus | None:
        """None unless this node heads it."""
        status = self.head.status() if self.head else None
        if status and self.head and self.head.weights and self.head.fit:
            status = with_model(status, self.head.weights.manifest, self.head.tokenizer)
        if status and self.stay:
            left = self.stay.left(anyio.current_time())
            return replace(status, on_request=True, expires_in=left if left < math.inf else None)
        return status

    @property
    def awaited(self) -> str:
        """Why no node heads the model yet."""
        if self.life.phase is Phase.FAILED:
            return self.life.reason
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
