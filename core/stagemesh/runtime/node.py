"""A node: its parts put together, and what frontends, services and the operator see of it."""

from collections.abc import AsyncIterable, AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from functools import partial

import anyio
from anyio.abc import TaskGroup
from msgspec.structs import replace

from stagemesh.backend import Machine, Progress
from stagemesh.callers import Caller, Limits, Role, Usage
from stagemesh.config.installed import Plugins
from stagemesh.config.settings import NodeSettings
from stagemesh.config.values import read_text
from stagemesh.errors import RequestError, UsageError
from stagemesh.placement.lock import parse_lock
from stagemesh.presets import Preset
from stagemesh.requests import Event, Request
from stagemesh.runtime import disk
from stagemesh.runtime.accounts import keeping, reports
from stagemesh.runtime.accounts.book import Book
from stagemesh.runtime.accounts.keys import Keyring
from stagemesh.runtime.accounts.operator import OPERATOR
from stagemesh.runtime.answering import forwarding
from stagemesh.runtime.answering.metering import Meters, as_asked_by
from stagemesh.runtime.answering.routing import Events, Router
from stagemesh.runtime.answering.transcript import Transcript
from stagemesh.runtime.faults import keep_running
from stagemesh.runtime.managing import manager, uploads
from stagemesh.runtime.managing.adding import Pull
from stagemesh.runtime.managing.commands import Command
from stagemesh.runtime.managing.creating import Create, Created
from stagemesh.runtime.managing.removing import Remove
from stagemesh.runtime.managing.site import Site
from stagemesh.runtime.models import presets
from stagemesh.runtime.models.catalog import Catalog
from stagemesh.runtime.models.disks import Disks
from stagemesh.runtime.models.head import Head
from stagemesh.runtime.models.placing import Placer
from stagemesh.runtime.models.preview import Preview, Question, preview
from stagemesh.runtime.overview import overview
from stagemesh.runtime.peers.adverts import Advert, Phase, Why
from stagemesh.runtime.peers.grants import Terms
from stagemesh.runtime.peers.inviting import following, invite
from stagemesh.runtime.peers.linker import Handler
from stagemesh.runtime.peers.opening import open_membership
from stagemesh.runtime.peers.registry import Registry
from stagemesh.runtime.peers.state import State
from stagemesh.runtime.peers.view import MeshView
from stagemesh.runtime.replay.recording import Recorder
from stagemesh.runtime.resources import Ledger, hardware_of
from stagemesh.runtime.serving import measuring
from stagemesh.runtime.serving.host import StageHost
from stagemesh.runtime.serving.messages import RING, STAGE
from stagemesh.runtime.serving.prefix_store import PrefixStore
from stagemesh.runtime.serving.shortages import Shortages
from stagemesh.runtime.serving.worker import Worker
from stagemesh.runtime.sinks import Sinks
from stagemesh.runtime.weights import transfer
from stagemesh.runtime.weights.library import Library
from stagemesh.runtime.weights.sourcing import Sources
from stagemesh.runtime.weights.spares import stock_up
from stagemesh.runtime.weights.store import ModelStore
from stagemesh.signatures import FOR_PLUGINS, sign
from stagemesh.status import ModelStatus, Status
from stagemesh.telemetry import Measurement

DRAIN_SECONDS = 30.0


class Node:
    def __init__(
        self,
        settings: NodeSettings,
        plugins: Plugins,
        state: State,
        machine: Machine | None,
        progress: Progress,
        record: Callable[[Measurement], None],
    ) -> None:
        self._settings = settings
        self._state = state
        self._progress = progress
        lock = None
        if path := settings.split_topology_lock:
            lock = parse_lock(read_text(path, "topology lock"), str(path))

        # From the lowest layer up.
        self.mesh = mesh = MeshView(state, settings.name, self.advert)
        library = Library(ModelStore(settings.cache_dir, settings.max_peer_cache))
        self.transfers = transfers = transfer.Transfers(library, mesh)
        self._sources = sources = Sources(plugins, mesh, transfers)
        ledger = Ledger.of(settings, machine, mesh.announce)
        self._prefixes = prefixes = PrefixStore.of(settings, ledger)
        hardware = hardware_of(settings)
        self._shortages = shortages = Shortages(
            ledger, machine, lambda: plugins.backends[0].free_on_gpus(hardware), state
        )
        self._host = host = StageHost(
            machine, hardware, ledger, transfers, plugins.backend_named, prefixes, shortages
        )
        self._worker = Worker(mesh, host, progress)
        self._measurer = measuring.Measurer(mesh, host, plugins.backend_named)
        self._disks = disks = Disks(mesh, library, plugins.backends)
        self._placer = placer = Placer.of_mesh(
            mesh, host.offer, lock, settings.max_rtt_ms / 1000, self._measurer.measure, disks.ask
        )
        new_head = partial(
            Head,
            mesh=mesh,
            host=host,
            sources=sources,
            placer=placer,
            state=state,
            record=record,
            progress=progress,
        )
        settings = replace(settings, computes=machine is not None)
        self._catalog = Catalog(settings, plugins, state, mesh, sources, lock, new_head, progress)
        self.book = Book(state.id)
        self._reports = reports.Reports(self.book, mesh)
        self.keys = Keyring(mesh)
        meters = Meters(self.book, self.keys.check)
        limits = state.grant.offer.terms.limits
        self._router = Router(
            mesh, self._catalog, meters, limits, settings.failover_seconds, record
        )
        self._manager = manager.Manager(Site(settings, plugins, library.store, self), mesh)
        self._recorder = Recorder(settings.record) if settings.record else None

    def handlers(self) -> dict[str, Handler]:
        """What peers may open a link for."""
        return {
            STAGE: self._worker.serve_stage,
            RING: self._worker.serve_ring,
            measuring.PURPOSE: self._measurer.answer,
            manager.PURPOSE: self._manager.serve,
            transfer.PURPOSE: self.transfers.give,
            forwarding.PURPOSE: partial(
                forwarding.answer, self.mesh, self._take, self._router.load
            ),
            presets.PURPOSE: self._catalog.presets.give,
            reports.PURPOSE: self._reports.exchange,
        }

    def start(self, tasks: TaskGroup) -> None:
        mesh, self._router.tasks = self.mesh, tasks
        tasks.start_soon(mesh.watch)
        tasks.start_soon(self._reports.run)
        tasks.start_soon(keep_running, "saving prefixes failed", self._prefixes.write_behind)
        if self._host.machine:
            tasks.start_soon(self._disks.answer)
            stock = partial(stock_up, mesh, self.transfers, self._progress)
            tasks.start_soon(keep_running, "fetching ahead of need failed", stock)
            easing = partial(self._shortages.run, mesh)
            tasks.start_soon(keep_running, "looking for free memory failed", easing)
        self._catalog.start(tasks, bool(self._settings.join) or not mesh.membership.joined)

    def advert(self) -> Advert:
        mesh, models = self.mesh, self._catalog.entries()
        own = replace(self._host.offer(), name=mesh.name, draining=mesh.draining, models=models)
        return replace(self._disks.added_to(own), presets=self._catalog.presets.own.edition)

    @property
    def registry(self) -> Registry:
        return self.mesh.membership.registry

    def invite_clients(
        self, limits: Limits, *, expires: float, ends: float, uses: int | None = None
    ) -> str:
        terms = Terms(role=Role.CLIENT, limits=limits, expires=expires, ends=ends, uses=uses)
        return invite(self._state, replace(terms, listed=True))

    def sign(self, message: bytes) -> bytes:
        return sign(self._state.node.key, FOR_PLUGINS, message)

    async def refresh(self) -> None:
        await self._catalog.presets.refresh()

    async def spread(self) -> None:
        await self._catalog.presets.spread()

    def lacks_an_owner(self) -> bool:
        here, members = {self.mesh.id, *self.mesh.members()}, self.mesh.roster.members.items()
        return any(grant.role is Role.OWNER and node not in here for node, grant in members)

    def adapters(self) -> set[str]:
        own = (model.settings.lora for model in [*self._catalog.models.values()])
        lists = *own, *(preset.adapters for preset in self.mesh.presets)
        return {adapter.ref for adapters in lists for adapter in adapters}

    def status(self) -> Status:
        return overview(self.mesh, self._catalog, self._router.directory(), self._host.stalled)

    def usage(self, *, here: bool = False) -> Sequence[Usage]:
        return self.book.usage(here=here)

    @asynccontextmanager
    async def call(
        self, request: Request, caller: Caller | None = None
    ) -> AsyncIterator[AsyncIterator[Event]]:
        """A service names no `caller`, and is the operator."""
        self._refuse_on_a_worker("ask")
        caller = caller or replace(OPERATOR, id=request.caller)
        meant = await self._router.name(request, caller)
        run = partial(self._router.call, caller=caller, meant=meant)
        request = meant.preset.applied(as_asked_by(caller, request))
        async with self._recorded(request, run) as events:
            yield events

    def _take(self, request: Request, transcript: Transcript, client: Caller | None) -> Events:
        return self._recorded(
            request, partial(self._router.take, transcript=transcript, client=client)
        )

    @asynccontextmanager
    async def _recorded(
        self, request: Request, run: Callable[[Request], Events]
    ) -> AsyncIterator[AsyncIterator[Event]]:
        request = self._recorder.seeded(request) if self._recorder else request
        async with run(request) as events:
            yield self._recorder.watch(request, events) if self._recorder else events

    async def load(
        self, ref: str, settings: Mapping[str, object] = {}, keep: bool = True
    ) -> ModelStatus:
        """Returns once the model is ready, or has met something that it must wait out.

        Without `keep` it is a guest, as if a request had named it.
        """
        self._refuse_on_a_worker("load a model")
        if not self._host.machine:
            raise UsageError("This node is a client. Load the model on one that computes.")
        model = await self._catalog.load(ref, settings, keep)
        while model.life.phase is not Phase.ENDED:
            for status in self.status().models:
                own = status.head_id == self.mesh.id or model.life.why is Why.CONFIGURED
                told = status.state != "loading" or status.reason
                if status.id == model.id and (own or status.state == "failed") and told:
                    return status
            await self.mesh.changed()
        raise UsageError(model.life.reason or f"{model.id} was unloaded.")

    async def pull(self, ref: str, progress: Progress) -> None:
        await self.manage(Pull(ref), progress)

    async def create(self, preset: Preset, progress: Progress, file_name: str = "") -> list[str]:
        created = await self.manage(Create(preset, file_name), progress)
        assert isinstance(created, Created)
        return list(created.notes)

    async def remove(self, name: str) -> None:
        await self.manage(Remove(name), lambda *_: None)

    async def upload(self, sha256: str, data: AsyncIterable[bytes]) -> None:
        await uploads.receive(self._sources.store, sha256, data)

    async def uploaded(self, sha256: str) -> str | None:
        return await disk.run(uploads.find, self._sources.store, sha256)

    async def manage(self, command: Command, progress: Progress, node: str | None = None) -> object:
        return await self._manager.run(command, progress, node)

    async def unload(self, model: str) -> None:
        model = self._catalog.id_of(model)
        if not await self._catalog.unload(model):
            known = ", ".join(self._catalog.models) or "no models"
            heads = " and ".join(s.head for s in self.status().models if s.id == model)
            advice = f"Unload it on {heads}, with --node." if heads else f"It has {known}."
            message = f"This node was not asked to serve {model!r}. {advice}"
            raise RequestError(message, status=404, code="model_not_found", param="model")

    async def plan(self, question: Question) -> Preview:
        self._refuse_on_a_worker("plan")
        if not self._host.machine:
            raise UsageError("This node is a client. Ask one that computes.")
        named, defaults = await self._catalog.name(question.model), self._settings.defaults
        model = self._catalog.models.get(named.id)
        head = model.head if model and model.named.ref == named.ref else None
        return await preview(
            question, named, head, defaults, self._sources, self._placer, self._progress
        )

    def _refuse_on_a_worker(self, action: str) -> None:
        if self.mesh.role is Role.WORKER:
            message = f"This node is a worker, so it cannot {action}. Use an owner's API."
            raise RequestError(message, status=403, code="permission_denied")

    async def drain(self) -> None:
        """Take no more work, and wait for the answers under way, here and at other heads.

        Those of this node's own clients would be lost, so it waits for as long as they go on.
        """
        mesh, router, start = self.mesh, self._router, anyio.current_time()
        mesh.draining = True
        mesh.announce()

        def deadline() -> float:
            return max(start, router.last_event) + DRAIN_SECONDS

        while router.requests and anyio.current_time() < deadline():  # noqa: ASYNC110
            await anyio.sleep(0.1)
        with anyio.CancelScope(deadline=deadline()):
            for model in self._catalog.models.values():
                model.scope.cancel()
            while self._host.leases:
                await mesh.changed()


@asynccontextmanager
async def open_node(
    settings: NodeSettings,
    plugins: Plugins,
    state: State,
    progress: Progress = lambda what, done, total: None,
) -> AsyncIterator[Node]:
    """Join the mesh and serve the configured models until the block ends."""
    with following(settings.join, state) as token:
        settings, machine = _within_role(settings, state), None
        if settings.computes and plugins.backends:
            machine = await plugins.backends[0].probe(hardware_of(settings))
        sinks = Sinks(plugins.sinks)
        node = Node(settings, plugins, state, machine, progress, sinks.record)
        mesh = node.mesh
        async with (
            keeping.kept(node.book, state.folder, state.mesh.id),
            open_membership(
                settings, plugins.transports, state, token, mesh.told, node.handlers(), mesh.idle
            ) as mesh.membership,
            anyio.create_task_group() as tasks,
        ):
            tasks.start_soon(sinks.run)
            node.start(tasks)
            yield node
            tasks.cancel_scope.cancel()


def _within_role(settings: NodeSettings, state: State) -> NodeSettings:
    """Its peers would refuse the rest anyway."""
    if state.role is Role.OWNER:
        return settings
    if settings.models:
        raise UsageError(
            f"This node is a {state.role} of its mesh, so it cannot serve "
            f"{settings.models[0].model}. Leave the model out, or join with an owner's token."
        )
    if settings.presets:
        raise UsageError(f"This node is a {state.role}. Put [[presets]] in an owner's config.")
    state.orders = ()
    if state.role is Role.WORKER:
        return replace(settings, load_on_request=False)
    return replace(settings, computes=False)
