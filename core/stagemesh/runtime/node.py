"""A node: its parts put together, and what frontends, services and the operator see of it."""

from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from functools import partial

import anyio
import msgspec
from anyio.abc import TaskGroup
from msgspec.structs import replace

import stagemesh
from stagemesh.backend import Machine, Progress
from stagemesh.config.installed import Plugins
from stagemesh.config.loading import settings_for
from stagemesh.config.settings import NO_PROJECTOR, ModelSettings, NodeSettings
from stagemesh.config.spelling import match
from stagemesh.config.values import read_text
from stagemesh.errors import RequestError, UsageError
from stagemesh.placement.lock import Lock, parse_lock
from stagemesh.requests import Event, Request
from stagemesh.runtime.answering import forwarding
from stagemesh.runtime.answering.directory import Directory
from stagemesh.runtime.answering.recording import Recorder
from stagemesh.runtime.answering.routing import Router
from stagemesh.runtime.answering.transcript import Transcript
from stagemesh.runtime.faults import keep_running
from stagemesh.runtime.models import guests
from stagemesh.runtime.models.catalog import Catalog
from stagemesh.runtime.models.guests import Guests
from stagemesh.runtime.models.head import Head
from stagemesh.runtime.models.lifecycle import Lifecycle, Phase
from stagemesh.runtime.models.orders import Orders
from stagemesh.runtime.models.placing import Placer
from stagemesh.runtime.models.preview import Preview, Question, preview
from stagemesh.runtime.models.room import Room
from stagemesh.runtime.models.wanted import WantedModel
from stagemesh.runtime.peers.adverts import Advert, Listing
from stagemesh.runtime.peers.linker import Handler
from stagemesh.runtime.peers.membership import Peer, open_membership
from stagemesh.runtime.peers.state import State
from stagemesh.runtime.peers.view import MeshView
from stagemesh.runtime.resources import Ledger, hardware_of
from stagemesh.runtime.serving.host import StageHost
from stagemesh.runtime.serving.messages import RING, STAGE
from stagemesh.runtime.serving.prefix_store import PrefixStore
from stagemesh.runtime.serving.worker import Worker
from stagemesh.runtime.sinks import Sinks
from stagemesh.runtime.weights import transfer
from stagemesh.runtime.weights.library import Library
from stagemesh.runtime.weights.sourcing import Sources
from stagemesh.runtime.weights.spares import stock_up
from stagemesh.runtime.weights.store import ModelStore
from stagemesh.runtime.weights.stored import StoredModels
from stagemesh.status import ModelStatus, NodeStatus, PeerStatus, Status
from stagemesh.telemetry import Measurement
from stagemesh.transport import Link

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
        self._plugins = plugins
        self._progress = progress
        self._blind = settings.defaults.mmproj == NO_PROJECTOR
        self._lock: Lock | None = None
        if path := settings.split_topology_lock:
            self._lock = parse_lock(read_text(path, "topology lock"), str(path))

        # From the lowest layer up.
        self.mesh = mesh = MeshView(state.id, settings.name)
        library = Library(ModelStore(settings.cache_dir, settings.max_peer_cache))
        self.transfers = transfers = transfer.Transfers(library, mesh)
        self._sources = sources = Sources(plugins, mesh, transfers)
        ledger = Ledger.of(settings, machine, mesh.announce)
        hardware = hardware_of(settings)
        self._prefixes = PrefixStore.of(settings, ledger)
        self._host = host = StageHost(
            machine, hardware, ledger, transfers, plugins.backend_named, self._prefixes
        )
        self._worker = Worker(mesh, host, progress)
        self._placer = placer = Placer.of_mesh(
            mesh, host.offer, self._lock, settings.max_rtt_ms / 1000
        )
        self._room = room = Room(mesh, self.advert)
        new_head = partial(
            Head,
            mesh=mesh,
            host=host,
            sources=sources,
            placer=placer,
            room=room,
            record=record,
            progress=progress,
        )
        self._catalog = catalog = Catalog(mesh, self._want, new_head)
        self._models = catalog.models
        self._settings_for = partial(settings_for, node=settings, plugins=plugins)
        self._orders = Orders(catalog, state, plugins.model_id, self._settings_for)
        loads, patience = settings.load_on_request and not self._lock, settings.failover_seconds
        self._stored = StoredModels(library.store, projectors=not self._blind)
        stored = self._stored if loads and machine else dict
        self._guests = Guests(mesh, catalog, room, stored, settings.defaults, settings.keep_alive)
        self._capacity = ledger.ram + sum(ledger.gpus.free)
        self._directory = directory = Directory(mesh, self._listing, patience, loads)
        self._router = Router(mesh, self._models, directory, self._guests, patience, record)
        self._recorder = Recorder(settings.record) if settings.record else None

    def handlers(self) -> dict[str, Handler]:
        """What peers may open a link for."""
        return {
            STAGE: self._worker.serve_stage,
            RING: self._worker.serve_ring,
            guests.PURPOSE: self._guests.answer,
            transfer.PURPOSE: self._give_weights,
            forwarding.PURPOSE: partial(forwarding.answer, self.call),
        }

    def start(self, tasks: TaskGroup) -> None:
        settings, mesh = self._settings, self.mesh
        tasks.start_soon(self._relay_changes)
        tasks.start_soon(keep_running, "saving prefixes failed", self._prefixes.write_behind)
        if self._host.machine:
            wanted = () if self._lock else self._models
            stock = partial(
                stock_up, mesh, self.transfers, self._host.offer, wanted, self._progress
            )
            tasks.start_soon(keep_running, "fetching ahead of need failed", stock)
        self._catalog.start(
            tasks, settings.models, bool(settings.join) or not mesh.membership.joined
        )
        if self._host.machine:
            self._orders.restore()

    def advert(self) -> Advert:
        return replace(
            self._host.offer(),
            draining=self.mesh.draining,
            wants=tuple(self._models),
            resting=tuple(k for k, m in self._models.items() if m.life.phase is Phase.FAILED),
            heads=tuple(status for model in self._models.values() if (status := model.status())),
            listing=self._listing(),
            claims=tuple(self._room.claims.values()),
            replicas=tuple(key for key, model in self._models.items() if model.replica),
        )

    def status(self) -> Status:
        mesh, own = self.mesh, self.advert()
        adverts = {key: advert for key, (_, advert) in mesh.members().items()}
        models = [status for advert in (own, *adverts.values()) for status in advert.heads]
        listed = {status.id for status in models}
        models += [
            ModelStatus(id=key, state=model.life.state, head="", reason=model.awaited)
            for key, model in self._models.items()
            if key not in listed
        ]
        ready = {status.id for status in models if status.state == "ready"}
        joining = not own.listing.named and mesh.joining(serves=False)
        return Status(
            node=NodeStatus(
                id=mesh.id,
                name=mesh.name,
                version=stagemesh.__version__,
                computes=own.computes,
                memory_free=own.ram,
                vram_free=own.vram,
                stored=tuple(self._stored()) if own.computes else (),
            ),
            peers=tuple(_peer(p, adverts.get(p.id)) for p in mesh.membership.peers().values()),
            models=tuple(models),
            ready=ready >= {*own.listing.named} and not (mesh.draining or joining),
            draining=mesh.draining,
            stalled=self._host.stalled,
            stored=tuple(self._directory.stored()),
            stored_details=self._directory.details(),
            lost=self._directory.lost(),
        )

    @asynccontextmanager
    async def call(
        self, request: Request, forwarded: Transcript | None = None
    ) -> AsyncIterator[AsyncIterator[Event]]:
        request = self._recorder.seeded(request) if self._recorder else request
        async with self._router.call(request, forwarded) as events:
            yield self._recorder.watch(request, events) if self._recorder else events

    async def load(
        self, ref: str, settings: Mapping[str, object] = {}, keep: bool = True
    ) -> ModelStatus:
        """Returns once the model is ready, or has met something that it must wait out.

        Without `keep` it is a guest, as if a request had named it.
        """
        if not self._host.machine:
            raise UsageError("This node is a client. Load the model on one that computes.")
        known = self._stored() | {key: each.settings.model for key, each in self._models.items()}
        ref = known[key] if (key := match(ref, known)) else ref
        if keep:
            model = await self._orders.load(ref, settings)
        else:
            model = await self._guests.invite(
                self._plugins.model_id(ref), self._settings_for(ref, settings), bool(settings)
            )
        while model.life.phase is not Phase.ENDED:
            for status in self.status().models:
                own = status.head_id == self.mesh.id or not model.replica
                if status.id == model.id and own and (status.state != "loading" or status.reason):
                    return status
            await self.mesh.changed()
        raise UsageError(model.life.reason or f"{model.id} was unloaded.")

    async def pull(self, ref: str, progress: Progress) -> None:
        await self._sources.resolve(ref, progress, None, NO_PROJECTOR if self._blind else None)
        self.mesh.announce()

    async def unload(self, model: str) -> None:
        model = match(model, self._models) or model
        remembered = self._orders.forget(model)
        if not (found := self._models.get(model)):
            if remembered:
                return
            known = ", ".join(self._models) or "no models"
            heads = " and ".join(s.head for s in self.status().models if s.id == model)
            advice = f"Unload it on {heads}." if heads else f"It has {known}."
            message = f"This node was not asked to serve {model!r}. {advice}"
            raise RequestError(message, status=404, code="model_not_found", param="model")
        await self._catalog.unload(found)

    async def plan(self, question: Question) -> Preview:
        if not self._host.machine:
            raise UsageError("This node is a client. Ask one that computes.")
        model_id = self._plugins.model_id(question.model)
        self._check_lock(model_id)
        head = model.head if (model := self._models.get(model_id)) else None
        defaults = self._settings.defaults
        return await preview(question, head, defaults, self._sources, self._placer, self._progress)

    async def drain(self) -> None:
        """Take no more work, and wait for the answers under way, here and at other heads."""
        mesh = self.mesh
        mesh.draining = True
        mesh.announce()
        with anyio.move_on_after(DRAIN_SECONDS):
            while self._router.requests.total():  # noqa: ASYNC110
                await anyio.sleep(0.1)
            for model in self._models.values():
                model.scope.cancel()
            while self._host.leases:
                await mesh.changed()

    def _listing(self) -> Listing:
        stored = tuple(self._guests.stored())
        details = {key: self._stored.details[key] for key in stored}
        listing = self._catalog.listing()
        return replace(listing, stored=stored, details=details, capacity=self._capacity)

    def _want(self, settings: ModelSettings, replica: bool) -> WantedModel:
        self._check_lock(self._plugins.model_id(settings.model))
        life = Lifecycle(self._settings.failover_seconds)
        return WantedModel(settings, life, self.mesh, self._sources, self._lock, replica)

    def _check_lock(self, model_id: str) -> None:
        if not self._lock:
            return
        locked = self._lock.model
        ids = [locked, *(backend.identify(locked) or "" for backend in self._plugins.backends)]
        if not match(model_id, ids):
            raise UsageError(f"The topology lock is for {locked!r}, so {model_id!r} is not served.")

    async def _relay_changes(self) -> None:
        while True:
            await self.mesh.membership.changed()
            self._directory.observe()
            self.mesh.notify()

    async def _give_weights(self, link: Link) -> None:
        wanted = (model for _, advert in self.mesh.members().values() for model in advert.wants)
        await self.transfers.give(frozenset([*self._models, *wanted]), link)


def _peer(peer: Peer, advert: Advert | None) -> PeerStatus:
    advert = advert or Advert()
    return PeerStatus(
        id=peer.id,
        name=peer.name,
        version=peer.version,
        computes=advert.computes,
        memory_free=advert.ram,
        vram_free=advert.vram,
        stored=advert.listing.stored,
        transport=peer.transport,
        rtt_ms=round(peer.rtt * 1000, 2),
        mbit=peer.rate and round(peer.rate / 125_000, 2),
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
    node = Node(settings, plugins, state, machine, progress, sinks.record)

    def advert() -> bytes:
        return msgspec.msgpack.encode(node.advert())

    async with (
        open_membership(
            settings, plugins.transports, state, advert, node.handlers()
        ) as node.mesh.membership,
        anyio.create_task_group() as tasks,
    ):
        tasks.start_soon(sinks.run)
        node.start(tasks)
        yield node
        tasks.cancel_scope.cancel()
