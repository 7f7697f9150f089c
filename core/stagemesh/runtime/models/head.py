"""Serves one model from this node: the work of each phase of its life cycle."""

import random
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from functools import partial

import anyio
import structlog
from anyio.abc import TaskGroup
from msgspec.structs import replace

from stagemesh.backend import Progress, Purpose
from stagemesh.config.settings import ModelSettings
from stagemesh.config.values import format_size, read_template
from stagemesh.decoding.scheduler import Scheduler
from stagemesh.decoding.steps import Job
from stagemesh.errors import DeviceError, MeshError, NoMemoryError, UsageError, first_error
from stagemesh.placement.plans import NoPlanError, Plan
from stagemesh.runtime import disk
from stagemesh.runtime.faults import HeadLostError, unavailable
from stagemesh.runtime.models import report
from stagemesh.runtime.models.adapters import Adapters
from stagemesh.runtime.models.assessing import Fit
from stagemesh.runtime.models.fitting import Fitter
from stagemesh.runtime.models.forms import with_form
from stagemesh.runtime.models.lifecycle import Lifecycle, Loss
from stagemesh.runtime.models.moving import outlived
from stagemesh.runtime.models.placing import Placer
from stagemesh.runtime.models.room import find_room
from stagemesh.runtime.models.speculation import (
    bounds_for,
    find_drafters,
    hire,
    strategy_name,
)
from stagemesh.runtime.peers.adverts import Claim, Identity, Phase
from stagemesh.runtime.peers.state import State
from stagemesh.runtime.peers.view import MeshView
from stagemesh.runtime.serving.drafter import Hired
from stagemesh.runtime.serving.drafting import Drafting
from stagemesh.runtime.serving.host import StageHost
from stagemesh.runtime.serving.messages import Failed, NotFiniteError
from stagemesh.runtime.serving.outbox import Outbox
from stagemesh.runtime.serving.pipeline import Pipeline
from stagemesh.runtime.serving.projecting import Projecting
from stagemesh.runtime.serving.topology import Topology, WorkerError
from stagemesh.runtime.serving.warm_up import warm_up
from stagemesh.runtime.weights.library import Weights
from stagemesh.runtime.weights.naming import Named
from stagemesh.runtime.weights.sourcing import Sources
from stagemesh.sharing import SilenceError
from stagemesh.status import ModelStatus, Transfer
from stagemesh.telemetry import Measurement, StageLost
from stagemesh.tokenizer import Tokenizer

RETRY_SECONDS = 2.0
_RAN_OUT = "memory has run out"

log = structlog.get_logger()


class CannotLoadError(MeshError):
    """One topology after another has failed before it was ready. It may be no fault of the user."""


class _ResizeError(Exception):
    """Its sizes were chosen for other memory than there is, and only a new head can change them."""


class Head:
    tokenizer: Tokenizer

    def __init__(
        self,
        named: Named,
        settings: ModelSettings,
        life: Lifecycle,
        weights: Weights | None,
        *,
        mesh: MeshView,
        host: StageHost,
        sources: Sources,
        placer: Placer,
        state: State,
        record: Callable[[Measurement], None],
        progress: Progress,
    ) -> None:
        """`weights` are those of the head that it takes over from."""
        self.id = named.id
        self.settings = settings
        self.life = life
        self.weights = weights
        self.adapters = Adapters(self.id, settings.lora, mesh, sources.library, life.patience)
        self.hash_soon = anyio.Event()
        self.strategy = "disabled"
        self.purpose: Purpose = "generate"
        self.causal = True
        self.fit: Fit | None = None
        self.pipeline: Pipeline | None = None
        self.topology: Topology | None = None
        self._named, self._mesh, self._host, self._sources = named, mesh, host, sources
        self._placer, self._state, self._record, self._progress = placer, state, record, progress
        self._held = AsyncExitStack()
        """Its tokenizers, and its files, so that one that is replaced stays within reach."""
        self._lookups: list[Hired] = []
        self._log = log.bind(model=self.id)
        self._reported = life.state, life.reason

    def run(self, job: Job) -> AbstractAsyncContextManager[Outbox]:
        if not self.pipeline:  # it has ended since the request was sent here
            raise self._gone()
        if error := self.adapters.lacks(job.adapters):
            raise error
        return self.pipeline.run(job)

    @property
    def projecting(self) -> Projecting | None:
        if not self.pipeline:
            raise self._gone()
        return self.pipeline.projecting

    @property
    def context(self) -> int:
        return self.fit.options.context if self.fit else 0

    @property
    def packs(self) -> int:
        return self.fit.traits.packs if self.fit else 0

    @property
    def requests(self) -> int:
        return self.pipeline.requests if self.pipeline else 0

    async def has(self, wanted: Identity) -> bool:
        """Whether those are its weights. It hashes them if nothing else can tell."""
        assert self.weights
        if wanted.sha256 and not wanted.matches(self.weights.identity):
            await self._sources.hash(self.weights, self._progress)
        return wanted.matches(self.weights.identity)

    async def serve(self) -> None:
        """Raises `UsageError` if it can never be served. Returns if it needs a new head."""
        try:
            async with self._held, anyio.create_task_group() as tasks:
                tasks.start_soon(self._expire_requests)
                weights, fitter = await self._prepare()
                tasks.start_soon(self._hash_for_peers, weights)
                while self.weights is weights:
                    self.life.prepared()
                    fit, plan = await self._plan(fitter)
                    if len(plan.members) > 1 and not weights.sha256:
                        self.life.claim = None
                        if not await self._sources.hash(weights, self._note):
                            break
                        fit, plan = await self._plan(fitter)  # minutes may have passed
                    if not (pipeline := self.pipeline):
                        pipeline = await self._open_pipeline(fit, fitter, tasks)
                        if fit.draft:  # which has now taken its part of the head's memory
                            fit, plan = await self._plan(fitter)
                    topology = self._topology_for(fit, plan)
                    loss = await self._serve_on(topology, pipeline, fitter)
                    await self._recover(topology, pipeline, loss)
                    if loss and loss.cause == "memory" and not fitter.served:
                        raise _ResizeError(_RAN_OUT)
                    if await self._obtain_again() is weights and (
                        adapted := await self.adapters.renew(pipeline, self._note)
                    ):
                        self.fit = await fitter.adapt(adapted)
                if self.pipeline:
                    self.pipeline.fail_all(unavailable(f"The weights of {self.id} have changed."))
                tasks.cancel_scope.cancel()
        except* _ResizeError as errors:
            self._log.warning(f"{first_error(errors)}, so the context and slots are chosen again")
        finally:
            self.adapters.close()
            if self.pipeline:
                self.pipeline.fail_all(self._gone())
            self.pipeline = None

    def _gone(self) -> HeadLostError:
        return HeadLostError(f"{self._mesh.name} no longer heads {self.id}.")

    async def _prepare(self) -> tuple[Weights, Fitter]:
        settings, sources = self.settings, self._sources
        template = await disk.run(read_template, settings.chat_template_file, abandon=True)
        weights = await self._obtain()
        while settings.splits and not await sources.hash(weights, self._note):
            weights = await self._obtain()
        backend, model = await sources.without_layers(weights)
        self.tokenizer = tokenizer = await backend.tokenizer(model, template)
        self._held.callback(tokenizer.close)
        self.settings = await with_form(settings, tokenizer)
        self.purpose, self.causal = model.manifest.purpose, model.manifest.causal
        strategy = settings.strategy
        finding = find_drafters(strategy, backend, model, tokenizer, sources, self._note)
        found = await self._held.enter_async_context(finding)
        if strategy.proposer and self.purpose == "generate":
            self._lookups = [hire(strategy.proposer, strategy, tokenizer)]
        model = await self.adapters.prepare(backend, model, self._note)
        layout = self._state.node.layouts.get(self.id, ())
        return weights, Fitter(
            self._placer, backend, model, replace(settings, model=self.id), found, layout
        )

    async def _obtain(self) -> Weights:
        found = await self._sources.obtain(self._named, self.weights, self._note, self.settings)
        if not (self.weights and self.weights.manifest == found.manifest):
            self.weights = found
        pinned = self._sources.library.pinned(found.manifest.blobs)
        await self._held.enter_async_context(disk.within(pinned))
        return self.weights

    async def _obtain_again(self) -> Weights:
        """A file that served once is waited for: it is most likely being copied over."""
        while True:
            try:
                return await self._obtain()
            except MeshError as error:
                self.life.found_no_weights(str(error))
                self._report()
            await anyio.sleep(RETRY_SECONDS)

    async def _hash_for_peers(self, weights: Weights) -> None:
        await self.hash_soon.wait()
        await self._sources.hash(weights, self._progress)

    async def _doubt(self, workers: Sequence[str], reason: str) -> None:
        if self.weights and self.life.doubted(anyio.current_time()):
            self._log.warning("checking the weights", reason=reason)
            await self._sources.doubt(self.weights, workers)

    async def _doubt_on(self, pipeline: Pipeline, workers: Sequence[str]) -> None:
        """Only the last stage sees such logits, but any stage's weights can be behind them."""
        while True:
            await pipeline.not_finite.wait()
            await self._doubt(workers, "the model's output is not finite")

    async def _plan(self, fitter: Fitter) -> tuple[Fit, Plan]:
        life = self.life
        while True:
            claim, shunned = life.claim, life.shunned(anyio.current_time())
            try:
                if await fitter.off_the_disk(shunned, ()):
                    raise _ResizeError("it now fits in memory")
                fit, plan = await find_room(self.id, life, self._mesh, fitter, shunned)
                if plan.on_disk and life.squeezed and await fitter.fits_if_smaller():
                    raise _ResizeError(_RAN_OUT)
                return fit, plan
            except NoPlanError as error:
                if life.squeezed and not life.claim and await fitter.fits_if_smaller():
                    raise _ResizeError(_RAN_OUT) from None
                life.found_no_plan(str(error))
            finally:
                if life.claim != claim:
                    self._mesh.announce()
            self._report()
            await self._mesh.changed(within=1)  # round-trip times change without notice

    async def _open_pipeline(self, fit: Fit, fitter: Fitter, tasks: TaskGroup) -> Pipeline:
        """The first plan settles the sizes, and requests outlive every later one."""
        settings, found = self.settings, fitter.speculation
        proposers = list(self._lookups)
        if fit.draft and found.draft_model and found.batch:
            opening = partial(self._host.open, progress=self._note)
            try:
                await tasks.start(found.draft_model.serve, self.id, fit.draft, opening)
                proposers.append(found.batch)
                self._log.info("drafting with a model", draft_model=fit.draft.name)
            except (NoMemoryError, DeviceError):
                raise _ResizeError(_RAN_OUT) from None
            except UsageError as error:
                if settings.strategy.draft_model:
                    raise
                fit = replace(fit, draft=None, no_draft_model=str(error))
        self.fit = fitter.fit = fit
        if fit.no_drafts:
            self._log.warning("drafts are off", reason=fit.no_drafts)
        else:
            self.strategy = strategy_name(found.attached, proposers)
            if fit.no_draft_model:
                self._log.warning("no draft model is used", reason=fit.no_draft_model)
        bounds, reuse = bounds_for(settings.strategy), settings.prefix_cache
        scheduler = Scheduler(fit.options, fit.traits, bounds, fit.parallel, reuse)
        drafting = Drafting(scheduler, proposers, self.tokenizer.size)
        projecting = Projecting(scheduler, fit.options.width, reuse) if fit.options.images else None
        self.pipeline = Pipeline(
            self.id, scheduler, drafting if fit.options.drafts else None, self._record, projecting
        )
        return self.pipeline

    async def _serve_on(
        self, topology: Topology, pipeline: Pipeline, fitter: Fitter
    ) -> Loss | None:
        """Returns when the topology has failed or, with no loss, should give way to another."""
        self.topology, error = topology, None
        self.life.planned()
        if self.life.claim:  # it stands until all can see what it has taken
            nodes = tuple(member.node for member in topology.plan.members)
            self.life.claim = Claim(self.life.ticket, (), topology.generation, nodes)
        self._report()
        self._mesh.announce()
        try:
            async with topology.form(self._mesh, self._host, self._note) as ring:
                costs = await warm_up(ring, topology.options, embed=self.purpose != "generate")
                costs.few_widths = any(any(m.offload.layers) for m in topology.plan.members)
                async with anyio.create_task_group() as tasks:
                    tasks.start_soon(pipeline.drive, ring, costs)
                    tasks.start_soon(self._doubt_on, pipeline, topology.workers)
                    fitter.served = True
                    if topology.workers:
                        fitter.layout = topology.plan.layout
                        self._state.keep_layout(self.id, topology.plan.layout)
                    self.life.loaded()
                    self._report()
                    check = partial(fitter.try_adapting, topology.plan)
                    outgrown = partial(self.adapters.outgrown, pipeline, check, self._progress)
                    await outlived(
                        topology.plan,
                        fitter,
                        pipeline,
                        self.life,
                        self._mesh,
                        self._stock,
                        outgrown,
                    )
                    tasks.cancel_scope.cancel()
        except* MeshError as errors:
            error = first_error(errors)
        self.topology = None
        if self.life.phase is Phase.LOADING:
            fitter.restraint.never_loaded(topology.plan, anyio.current_time())
        if isinstance(error, UsageError):
            raise error
        if isinstance(error, SilenceError):
            error = topology.blame(topology.head, Failed.of(error))
        if isinstance(error, WorkerError):
            return Loss(str(error), error.failure.cause, error.node)
        not_finite = isinstance(error, NotFiniteError)
        return Loss(str(error), Failed.of(error).cause, None, not_finite) if error else None

    def _topology_for(self, fit: Fit, plan: Plan) -> Topology:
        assert self.weights
        manifest = self.adapters.added_to(self.weights.manifest)
        return Topology(self.id, manifest, fit.options, plan, fit.traits.division)

    async def _stock(self, plan: Plan) -> bool:
        """Hashing and fetching take minutes, so they are done while the model still serves."""
        assert self.weights
        assert self.fit
        if not await self._sources.hash(self.weights, self._progress):
            return False
        self._log.info("fetching weights for a move", to=", ".join(s.name for s in plan.stages))
        try:
            await self._topology_for(self.fit, plan).stock(self._mesh, self._host, self._progress)
        except* MeshError as errors:  # such as a disk with no room for old shares and new
            self._log.info("weights not fetched before a move", reason=str(first_error(errors)))
        return True

    async def _recover(self, topology: Topology, pipeline: Pipeline, loss: Loss | None) -> None:
        if self.life.lost(loss, anyio.current_time()):
            pipeline.scheduler.counters.failovers += 1
            self._record(StageLost(model=self.id, reason=self.life.reason))
        self._mesh.announce()
        self._report()
        pipeline.disconnect(loss.cause if loss else None, self.life.reason)
        if self.life.suspects_weights:
            await self._doubt(topology.workers, self.life.reason)
        if self.life.is_hopeless:
            raise CannotLoadError(self.life.reason)
        await self._mesh.released(topology.generation)  # which also shows who was lost
        # At random, or two heads that want the same memory would collide again.
        await anyio.sleep(random.uniform(0.5, 1.5) * self.life.pause)
        self.life.recovered()

    async def _expire_requests(self) -> None:
        while True:
            await anyio.sleep(1)
            if pipeline := self.pipeline:
                generated = pipeline.scheduler.counters.generated_tokens
                transfers = self.topology.transfers if self.topology else {}
                if self.life.ticked(1, self.requests, generated, transfers):
                    reason = self.life.reason or "it is loading"
                    pipeline.fail_all(unavailable(f"{self.id} is not ready: {reason}"))

    def _note(self, what: str, done: int, total: int) -> None:
        self.life.progressed(Transfer(what, done, total))
        self._progress(what, done, total)

    def _report(self) -> None:
        """Tell the log and the mesh, if the life cycle has moved in a way that they can see."""
        state, reason = now = self.life.state, self.life.reason
        if now == self._reported:
            return
        self._reported = now
        if state == "ready":
            status = self.status()
            self._log.info(
                "model ready",
                stages=", ".join(
                    f"{'+'.join(s.nodes)} {s.layer_start} to {s.layer_end - 1}"
                    for s in status.stages
                ),
                ctx_size=status.ctx_size,
                parallel=status.parallel,
                exact=status.exact,
                strategy=status.speculative_strategy,
            )
            if self.topology and (plan := self.topology.plan).on_disk:
                size, speed = format_size(plan.on_disk), round(1 / plan.seconds, 2)
                self._log.warning("experts stay on disk", size=size, tokens_per_second=speed)
        elif reason:
            self._log.warning(f"model {state}", reason=reason)
        self._mesh.announce()

    def status(self) -> ModelStatus:
        status = ModelStatus(
            id=self.id,
            state=self.life.state,
            head=self._mesh.name,
            head_id=self._mesh.id,
            reason=self.life.reason,
            progress=self.life.transfer,
            manifest_sha256=(self.weights and self.weights.sha256) or "",
            speculative_strategy=self.strategy,
            purpose=self.purpose,
        )
        if self.fit and self.pipeline and self.weights:
            status = report.with_model(status, self.weights.manifest, self.tokenizer)
            status = report.with_decoding(status, self.fit, self.pipeline)
            if self.topology:
                own = self._host.machine.arithmetic if self._host.machine else ""
                status = report.with_topology(status, self.topology, self.pipeline, self._mesh, own)
        return status
