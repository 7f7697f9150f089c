"""A node: what frontends, services and the operator see of it."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

import anyio
import msgspec
import structlog
from anyio.abc import TaskGroup
from msgspec.structs import replace

import stagemesh
from stagemesh.backend import Progress
from stagemesh.config.settings import ModelSettings, NodeSettings
from stagemesh.config.values import read_text
from stagemesh.errors import MeshError, RequestError, UsageError, first_error
from stagemesh.placement.lock import Lock, parse_lock
from stagemesh.requests import Event, Request
from stagemesh.runtime.adverts import Advert
from stagemesh.runtime.answering import forwarding
from stagemesh.runtime.answering.recording import Recorder
from stagemesh.runtime.answering.routing import Router
from stagemesh.runtime.peers.linker import Handler
from stagemesh.runtime.peers.membership import Peer, open_membership
from stagemesh.runtime.peers.state import State
from stagemesh.runtime.plugins import Plugins
from stagemesh.runtime.resources import hardware_of
from stagemesh.runtime.serving import worker
from stagemesh.runtime.serving.election import Candidacy
from stagemesh.runtime.serving.head import Head
from stagemesh.runtime.serving.preview import Preview, Question, preview
from stagemesh.runtime.sinks import Sinks
from stagemesh.runtime.site import Site
from stagemesh.runtime.weights import transfer
from stagemesh.runtime.weights.spares import stock_up
from stagemesh.status import ModelStatus, NodeStatus, PeerStatus, Status
from stagemesh.transport import Link

DRAIN_SECONDS = 30.0

log = structlog.get_logger()


class Node:
    _tasks: TaskGroup

    def __init__(self, site: Site) -> None:
        self.site = site
        self._lock: Lock | None = None
        if path := site.settings.split_topology_lock:
            self._lock = parse_lock(read_text(path, "topology lock"), str(path))
        self._models: dict[str, Candidacy] = {}
        self._router = Router(site, self._models)
        self._recorder = Recorder(site.settings.record) if site.settings.record else None

    def start(self, tasks: TaskGroup) -> None:
        self._tasks = tasks
        tasks.start_soon(self._relay_changes)
        if self.site.machine:
            tasks.start_soon(stock_up, self.site, () if self._lock else self._models)
        for settings in self.site.settings.models:
            tasks.start_soon(self._serve, self._enter(settings, replica=False))

    def advert(self) -> Advert:
        return replace(
            self.site.offer(),
            wants=tuple(self._models),
            heads=tuple(head.status() for head in self._heads().values()),
            replicas=tuple(key for key, model in self._models.items() if model.replica),
        )

    def status(self) -> Status:
        site, own = self.site, self.advert()
        adverts = {key: advert for key, (_, advert) in site.members().items()}
        models = [status for advert in (own, *adverts.values()) for status in advert.heads]
        listed = {status.id for status in models}
        models += [
            ModelStatus(id=key, state="loading", head="", reason=model.awaited)
            for key, model in self._models.items()
            if key not in listed
        ]
        ready = {status.id for status in models if status.state == "ready"}
        return Status(
            node=NodeStatus(
                id=site.membership.id,
                name=site.settings.name,
                version=stagemesh.__version__,
                computes=own.computes,
                memory_free=own.ram,
                vram_free=own.vram,
            ),
            peers=tuple(_peer(p, adverts.get(p.id)) for p in site.membership.peers().values()),
            models=tuple(models),
            ready=ready >= self._models.keys() and not site.draining,
            draining=site.draining,
            stalled=any(anyio.current_time() > w.deadline for w in site.watchdogs.values()),
        )

    @asynccontextmanager
    async def call(
        self, request: Request, forwarded: bool = False
    ) -> AsyncIterator[AsyncIterator[Event]]:
        async with self._router.call(request, forwarded) as events:
            yield self._recorder.watch(request, events) if self._recorder else events

    async def load(self, ref: str) -> ModelStatus:
        """Returns once the model is ready, or has met something that it must wait out."""
        if not self.site.machine:
            raise UsageError("This node is a client. Load the model on one that computes.")
        problems: list[MeshError] = []
        if not (model := self._models.get(self.site.backend_for(ref)[1])):
            model = self._enter(replace(self.site.settings.defaults, model=ref), replica=True)
            self._tasks.start_soon(self._serve, model, problems)
        while not model.ended.is_set():
            for status in self.status().models:
                own = status.head == self.site.settings.name or not model.replica
                if status.id == model.id and own and (status.state != "loading" or status.reason):
                    return status
            await self.site.changed()
        raise UsageError(str(problems[0]) if problems else f"{model.id} was unloaded.")

    async def unload(self, model: str) -> None:
        if not (found := self._models.get(model)):
            known = ", ".join(self._models) or "no models"
            heads = " and ".join(s.head for s in self.status().models if s.id == model)
            advice = f"Unload it on {heads}." if heads else f"It has {known}."
            message = f"This node was not asked to serve {model!r}. {advice}"
            raise RequestError(message, status=404, code="model_not_found", param="model")
        found.scope.cancel()
        await found.ended.wait()

    async def plan(self, question: Question) -> Preview:
        if not self.site.machine:
            raise UsageError("This node is a client. Ask one that computes.")
        _, model_id = self.site.backend_for(question.model)
        self._check_lock(model_id)
        return await preview(self.site, question, self._heads().get(model_id), self._lock)

    async def drain(self) -> None:
        """Take no more work, and wait for the answers under way, here and at other heads."""
        site = self.site
        site.draining = True
        site.announce()
        with anyio.move_on_after(DRAIN_SECONDS):
            while self._router.under_way.total():  # noqa: ASYNC110
                await anyio.sleep(0.1)
            for model in self._models.values():
                model.scope.cancel()
            while site.leased:
                await site.changed()

    def _enter(self, settings: ModelSettings, replica: bool) -> Candidacy:
        model = Candidacy(self.site, settings, self._lock, replica)
        self._check_lock(model.id)
        if model.id in self._models:
            raise UsageError(f"Two models have the id {model.id}. Rename one, or name it once.")
        self._models[model.id] = model
        self.site.announce()
        return model

    def _check_lock(self, model_id: str) -> None:
        if not self._lock:
            return
        locked = self._lock.model
        ids = [locked, *(backend.identify(locked) or "" for backend in self.site.plugins.backends)]
        if model_id.casefold() not in map(str.casefold, ids):
            raise UsageError(f"The topology lock is for {locked!r}, so {model_id!r} is not served.")

    async def _serve(self, model: Candidacy, problems: list[MeshError] | None = None) -> None:
        """A configured model that cannot be served stops the node. One loaded later does not."""
        try:
            with model.scope:
                await model.run()
        except* MeshError as errors:
            if problems is None:
                raise
            log.error("model failed", model=model.id, reason=str(first_error(errors)))
            problems.append(MeshError(first_error(errors)))
        finally:
            del self._models[model.id]
            model.ended.set()
            self.site.announce()

    def _heads(self) -> dict[str, Head]:
        return {key: model.head for key, model in self._models.items() if model.head}

    async def _relay_changes(self) -> None:
        while True:
            await self.site.membership.changed()
            self._router.observe()
            self.site.notify()

    async def give_weights(self, link: Link) -> None:
        wanted = (model for _, advert in self.site.members().values() for model in advert.wants)
        await transfer.give(self.site, frozenset([*self._models, *wanted]), link)


def _peer(peer: Peer, advert: Advert | None) -> PeerStatus:
    advert = advert or Advert()
    return PeerStatus(
        id=peer.id,
        name=peer.name,
        version=peer.version,
        computes=advert.computes,
        memory_free=advert.ram,
        vram_free=advert.vram,
        transport=peer.transport,
        rtt_ms=round(peer.rtt * 1000, 2),
        problem=peer.problem,
    )


@asynccontextmanager
async def open_node(
    settings: NodeSettings,
    plugins: Plugins,
    state: State,
    progress: Progress = lambda what, done, total: None,
) -> AsyncIterator[Node]:
    """Join the mesh and serve the configured models until the block ends."""
    machine = None
    if settings.computes and plugins.backends:
        machine = await plugins.backends[0].probe(hardware_of(settings))
    sinks = Sinks(plugins.sinks)
    site = Site(settings, plugins, machine, progress, sinks.record)
    node, stages = Node(site), worker.Worker(site)
    handlers: dict[str, Handler] = {
        worker.STAGE: stages.serve_stage,
        worker.RING: stages.serve_ring,
        transfer.PURPOSE: node.give_weights,
        forwarding.PURPOSE: partial(forwarding.answer, partial(node.call, forwarded=True)),
    }

    def advert() -> bytes:
        return msgspec.msgpack.encode(node.advert())

    async with (
        open_membership(settings, plugins.transports, state, advert, handlers) as site.membership,
        anyio.create_task_group() as tasks,
    ):
        tasks.start_soon(sinks.run)
        node.start(tasks)
        yield node
        tasks.cancel_scope.cancel()
