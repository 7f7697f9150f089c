"""A model that this node was asked to serve: one task, which does its duties as they change."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

import anyio
import structlog
from msgspec.structs import replace

from stagemesh.backend import Progress
from stagemesh.config.settings import ModelSettings
from stagemesh.errors import MeshError, first_error
from stagemesh.placement.lock import Lock
from stagemesh.runtime.faults import explained, keep_running
from stagemesh.runtime.models.duties import duties
from stagemesh.runtime.models.head import CannotLoadError, Head
from stagemesh.runtime.models.lifecycle import Lifecycle
from stagemesh.runtime.peers.adverts import Entry, Phase, Why
from stagemesh.runtime.peers.view import JOIN_SECONDS, MeshView
from stagemesh.runtime.weights.library import Weights
from stagemesh.runtime.weights.naming import Named
from stagemesh.runtime.weights.sourcing import Sources

GATHER_SECONDS = 1.0

NewHead = Callable[[Named, ModelSettings, Lifecycle, Weights | None], Head]

log = structlog.get_logger()


class Wish(NamedTuple):
    named: Named
    settings: ModelSettings
    why: Why
    fields: Mapping[str, object] = {}
    """Those of its settings that a load gave."""

    def with_aliases(self, others: tuple[str, ...]) -> "Wish":
        if {*others} <= {*self.settings.alias}:
            return self
        alias = tuple(dict.fromkeys((*others, *self.settings.alias)))
        fields = {**self.fields, "alias": list(alias)}
        return self._replace(settings=replace(self.settings, alias=alias), fields=fields)


class WantedModel:
    def __init__(
        self, wish: Wish, life: Lifecycle, mesh: MeshView, sources: Sources, lock: Lock | None
    ) -> None:
        self.named, self.settings, _, self.fields = wish
        self.id = wish.named.id
        self.life = life
        self.head: Head | None = None
        self.scope = anyio.CancelScope()
        """Cancelled to unload it."""
        self._mesh = mesh
        self._sources = sources
        self._locked_to = lock and lock.stages[0].node
        own = mesh.id, mesh.name.casefold()
        self._locked = self._locked_to.casefold() in own if self._locked_to else None
        self._shadowed = ""
        self._followed: Weights | None = None
        """What it would take over with."""

    def entry(self) -> Entry:
        life, head, now = self.life, self.head, anyio.current_time()
        status, guest = head.status() if head else None, life.why is Why.GUEST
        if status and self._shadowed and not status.reason:
            cause = f"it gets no requests, since {self._shadowed} serves other weights by that name"
            status = replace(status, reason=cause)
        if status and guest:
            left = life.stay.left(now)
            status = replace(status, on_request=True, expires_in=left if left < math.inf else None)
        return Entry(
            life.why,
            life.phase,
            self.settings.alias,
            status,
            head.weights.identity if head and head.weights else None,
            fetches=self._locked is None and not self.named.is_path,
            failure="" if life.proven else life.failure,
            claim=life.claim,
            idle=life.stay.idle(now) * guest,
            leaving=self._is_leaving,
        )

    @property
    def is_open(self) -> bool:
        """Whether it takes requests."""
        return self.life.phase is Phase.READY and not self._is_leaving

    @property
    def _is_leaving(self) -> bool:
        return self.scope.cancel_called or (self.life.why is Why.GUEST and self.life.stay.leaving)

    @property
    def awaited(self) -> str:
        """Why no node heads the model yet."""
        if self.life.phase is Phase.FAILED:
            return self.life.reason
        if self._locked is False:
            return f"the topology lock leaves it to {self._locked_to!r} to serve it"
        return "its head is being chosen"

    async def run(self, new_head: NewHead, expects_peers: bool, progress: Progress) -> None:
        """Returns once a guest's stay is over. Raises if it has never run, and is not likely to."""
        mesh, life = self._mesh, self.life
        if self._locked is False:
            log.info("standing by", model=self.id, reason=self.awaited)
        elif life.why is Why.CONFIGURED and expects_peers and not self._locked:
            with anyio.move_on_after(JOIN_SECONDS):
                while not mesh.members():
                    await mesh.changed()
            await anyio.sleep(GATHER_SECONDS)
        heading, generation = anyio.CancelScope(), ""
        async with anyio.create_task_group() as tasks:
            following = partial(self._follow, progress)
            tasks.start_soon(keep_running, "following another head failed", following)
            while True:
                adverts, leaving = mesh.adverts(), life.stay.leaving
                duty = duties(self.id, mesh.id, adverts, self._locked)
                self._shadowed = duty.shadowed_by
                if life.is_over(anyio.current_time(), duty.make_way):
                    why = "its place is needed" if life.stay.leaving else "it is not in use"
                    log.info("unloading", model=self.id, reason=why)
                    break
                for status in (s for a in adverts.values() for s in a.heads if s.id == self.id):
                    generation = status.generation
                    life.proven |= status.state == "ready" and life.why is Why.CONFIGURED
                if duty.head and life.phase is Phase.STANDING_BY:
                    life.elected()
                    self.head = new_head(self.named, self.settings, life, self._followed)
                    tasks.start_soon(
                        self._head, self.head, generation, heading := anyio.CancelScope()
                    )
                    mesh.announce()
                elif self.head and not (duty.head or heading.cancel_called):
                    log.info("another node heads this model", model=self.id)
                    heading.cancel()
                elif self.head and duty.hash:
                    self.head.hash_soon.set()
                if life.stay.leaving != leaving:
                    mesh.announce()
                await mesh.changed(within=1)
            self.scope.cancel()

    async def _head(self, head: Head, generation: str, heading: anyio.CancelScope) -> None:
        """This is where a model's faults stop."""
        life, error = self.life, None
        try:
            with heading:
                # Or the memory of the last head's stages would seem taken, and the context be cut.
                await self._mesh.released(generation)
                await head.serve()
        except* Exception as errors:
            error = first_error(errors)
        finally:
            self.head = self._followed = None
            life.stepped_down()
            self._mesh.announce()
        if not error:
            return
        mistake = isinstance(error, MeshError) and not isinstance(error, CannotLoadError)
        if not (life.proven or life.lasting) and (mistake or life.why is not Why.CONFIGURED):
            raise error
        life.failed(explained(error, "model failed", model=self.id))
        log.warning("model will start again", model=self.id, reason=life.reason)
        await anyio.sleep(life.rest)
        life.rested()
        self._mesh.announce()

    async def _follow(self, progress: Progress) -> None:
        """While another node heads it, have the weights ready to take over with."""
        followed = ""
        while True:
            entries = (a.models.get(self.id) for _, a in self._mesh.members().values())
            other = next((each for each in entries if each and each.status), None)
            sha256 = other.status.manifest_sha256 if other and other.status else ""
            if other and sha256 and not self.head and not (self._followed and followed == sha256):
                followed = sha256
                await self._get_weights(other, progress)
            await self._mesh.changed(within=1)

    async def _get_weights(self, other: Entry, progress: Progress) -> None:
        assert other.status
        try:
            weights = await self._sources.follow(self.named, other.status, progress, self.settings)
        except MeshError as error:
            log.warning("this node could not take over", model=self.id, reason=str(error))
            await anyio.sleep(60)
            return
        if weights and other.weights and not weights.identity.matches(other.weights):
            log.warning(
                f"{other.status.head} serves other weights as {self.id} than this node's file has. "
                "Rename one, or this node will serve its own under that name when it takes over."
            )
        self._followed = weights
