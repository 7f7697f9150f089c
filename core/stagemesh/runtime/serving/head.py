"""Serves one model from this node, on one topology after another."""

import random
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, suppress
from typing import Literal

import anyio
import structlog
from anyio.abc import TaskGroup
from msgspec.structs import replace

from stagemesh.config.settings import ModelSettings, Strategy
from stagemesh.config.values import read_text
from stagemesh.decoding.scheduler import Scheduler
from stagemesh.decoding.steps import Job, Step
from stagemesh.errors import MeshError, RequestError, UsageError, first_error
from stagemesh.placement.lock import Lock
from stagemesh.placement.planner import NoPlanError, Plan
from stagemesh.runtime.serving.fitting import Fit, Fitter
from stagemesh.runtime.serving.pipeline import Pipeline
from stagemesh.runtime.serving.speculation import bounds_for, drafting_for, strategy_name
from stagemesh.runtime.serving.stages import Failed
from stagemesh.runtime.serving.topology import Topology, WorkerError
from stagemesh.runtime.serving.warm_up import warm_up
from stagemesh.runtime.site import Site
from stagemesh.runtime.weights import sourcing
from stagemesh.runtime.weights.library import Shelf
from stagemesh.status import ModelStatus, StageStatus, Transfer
from stagemesh.telemetry import StageLost
from stagemesh.tokenizer import Tokenizer

SHUN_SECONDS = 30.0
"""How long a worker that has failed by its own fault is passed over, if another plan exists."""

RELEASE_SECONDS = 3.0

DRAFT_CONTEXT = 8192

log = structlog.get_logger()


class Head:
    tokenizer: Tokenizer

    def __init__(
        self,
        site: Site,
        settings: ModelSettings,
        lock: Lock | None = None,
        shelf: Shelf | None = None,
        alone: bool = False,
    ) -> None:
        """`shelf` is the weights of the head that it takes over from."""
        self.shelf = shelf
        self.id = site.backend_for(settings.model)[1]
        self.state: Literal["loading", "waiting", "ready"] = "loading"
        self.reason = ""
        self.context = 0
        self.strategy = "disabled"
        self.pipeline: Pipeline | None = None
        self._site = site
        self.settings = settings
        self._lock = lock
        self._alone = alone
        self._log = log.bind(model=self.id)
        self.fit: Fit | None = None
        self.topology: Topology | None = None
        self._transfer: Transfer | None = None
        self._shunned: dict[str, float] = {}
        self._false_starts = 0

    def run(self, job: Job) -> AbstractAsyncContextManager[AsyncIterator[Step]]:
        assert self.pipeline
        return self.pipeline.run(job)

    @property
    def requests(self) -> int:
        scheduler = self.pipeline and self.pipeline.scheduler
        return len(scheduler.active) + len(scheduler.queued) if scheduler else 0

    async def serve(self) -> None:
        """Raises `UsageError` if it can never be served. Returns only if the weights change."""
        site, settings = self._site, self.settings
        template = settings.chat_template_file
        source = read_text(template, "chat template") if template else None
        self.shelf = await sourcing.obtain(site, settings.model, self.shelf, self._note)
        backend = site.backend_named(self.shelf.manifest.backend)
        model = site.library.model(self.shelf.manifest, range(0))
        self.tokenizer = await backend.tokenizer(model, source)
        fitter = Fitter(site, backend, model, settings, self._lock, self._alone)
        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._expire_requests)
                draft_model = await self._start_draft_model(tasks, model.manifest.context)
                drafting = drafting_for(settings.strategy, self.tokenizer, draft_model)
                fit, plan = await self._wait_for_plan(fitter)
                self.fit = fitter.fit = fit
                self.context = fit.options.context
                if not fit.no_drafts:
                    self.strategy = strategy_name(settings.strategy, fit.options.mtp_tokens > 0)
                else:
                    self._log.warning("drafts are off", reason=fit.no_drafts)
                bounds, reuse = bounds_for(settings.strategy), settings.prefix_cache
                scheduler = Scheduler(fit.options, fit.traits, bounds, fit.parallel, reuse)
                drafting = None if fit.no_drafts else drafting
                self.pipeline = Pipeline(self.id, scheduler, drafting, site.record)
                while True:
                    topology = Topology(self.id, model.manifest, fit.options, plan)
                    await self._serve_on(topology, self.pipeline, fitter)
                    shelf = await sourcing.obtain(site, settings.model, self.shelf, self._note)
                    if shelf is not self.shelf:
                        break
                    _, plan = await self._wait_for_plan(fitter)
                tasks.cancel_scope.cancel()
        finally:
            if self.pipeline:
                self.pipeline.fail_all(unavailable(f"{self.id} is no longer served here."))

    async def _start_draft_model(self, tasks: TaskGroup, trained: int) -> "Head | None":
        settings, spec = self.settings, self.settings.strategy.proposer
        if not (spec and spec.needs_draft_model and settings.strategy.draft_model):
            return None
        own = ModelSettings(
            model=settings.strategy.draft_model,
            strategy=Strategy(proposer=None),
            ctx_size=settings.ctx_size or min(trained, DRAFT_CONTEXT),
            parallel=settings.parallel or 2,
        )
        head = Head(self._site, own, alone=True)
        tasks.start_soon(head.serve)
        while head.state != "ready":
            if head.state == "waiting":
                raise UsageError(f"The draft model does not fit on this node. {head.reason}")
            await self._site.changed()
        return head

    async def _wait_for_plan(self, fitter: Fitter) -> tuple[Fit, Plan]:
        while True:
            for shunned in dict.fromkeys([self._still_shunned(), ()]):
                try:
                    return await fitter.choose(shunned)
                except NoPlanError as error:
                    reason = str(error)
            self._become("waiting", reason)
            with anyio.move_on_after(1):  # round-trip times change without notice
                await self._site.changed()

    async def _serve_on(self, topology: Topology, pipeline: Pipeline, fitter: Fitter) -> None:
        """Returns when the topology has failed, or should give way to another."""
        self.topology, error = topology, None
        self._become("loading", self.reason if self.state == "loading" else "")
        self._site.announce()
        try:
            async with topology.form(self._site, self._note) as ring:
                costs = await warm_up(ring, topology.options)
                async with anyio.create_task_group() as tasks:
                    tasks.start_soon(pipeline.drive, ring, costs)
                    fitter.served = tuple(stage.node for stage in topology.plan.stages)
                    self._become("ready")
                    await self._outlived(topology.plan, fitter)
                    tasks.cancel_scope.cancel()
        except* MeshError as errors:
            error = first_error(errors)
        was_ready, self.topology = self.state == "ready", None

        self._become("loading", str(error or "its stages are moving"))
        if isinstance(error, UsageError):
            raise error
        failure = error.failure if isinstance(error, WorkerError) else error and Failed.of(error)
        cause = failure.cause if failure else None
        pipeline.disconnect(str(error) if cause in ("crash", "stuck") else None)
        # A stage that a request has crashed is best started again where its weights are.
        blameless = cause == "link" or (was_ready and cause == "crash")
        if isinstance(error, WorkerError) and not blameless:
            self._shunned[error.node] = anyio.current_time() + SHUN_SECONDS
        if error and was_ready:
            pipeline.scheduler.counters.failovers += 1
            self._site.record(StageLost(model=self.id, reason=str(error)))
        await self._released(topology.generation)
        self._false_starts = 0 if was_ready else min(self._false_starts + 1, 10)
        # At random, or two heads that want the same memory would collide again.
        await anyio.sleep(random.uniform(0.5, 1.5) * self._false_starts)

    async def _released(self, generation: str) -> None:
        """Wait for adverts to show the memory that a topology held as free, and who was lost."""
        site = self._site
        with anyio.move_on_after(RELEASE_SECONDS):
            while any(generation in advert.leases for _, advert in site.members().values()):
                await site.changed()

    async def _outlived(self, plan: Plan, fitter: Fitter) -> None:
        """Returns once a draining worker can be spared, or a split that was asked for can form."""
        workers = [stage.node for stage in plan.stages[1:]]
        while True:
            with anyio.move_on_after(1):
                await self._site.changed()
            members = self._site.members()
            leaving = any(node in members and members[node][1].draining for node in workers)
            if leaving and not self.requests:
                return
            if leaving or (self.settings.split and not workers and not self.requests):
                with suppress(NoPlanError):
                    _, other = await fitter.choose(self._still_shunned(), freed=plan)
                    if leaving or len(other.stages) > 1:
                        return

    def _still_shunned(self) -> tuple[str, ...]:
        return tuple(node for node, end in self._shunned.items() if end > anyio.current_time())

    async def _expire_requests(self) -> None:
        """Requests wait a bounded time for a topology, in all, between one token and the next."""
        waited = generated = 0
        while True:
            await anyio.sleep(1)
            if not self.pipeline:
                continue
            before, generated = generated, self.pipeline.scheduler.counters.generated_tokens
            stalled = self.requests and generated == before
            waited = waited + (self.state != "ready") if stalled else 0
            if waited > self._site.settings.failover_seconds:
                waited, reason = 0, self.reason or "it is loading"
                self.pipeline.fail_all(unavailable(f"{self.id} is not ready: {reason}"))

    def _become(self, state: Literal["loading", "waiting", "ready"], reason: str = "") -> None:
        if (state, reason) == (self.state, self.reason):
            return
        self.state, self.reason, self._transfer = state, reason, None
        if state == "ready":
            now = self.status()
            self._log.info(
                "model ready",
                stages=", ".join(f"{s.node} {s.layer_start}-{s.layer_end}" for s in now.stages),
                ctx_size=now.ctx_size,
                parallel=now.parallel,
                exact=now.exact,
                strategy=now.speculative_strategy,
            )
        elif reason:
            self._log.warning(f"model {state}", reason=reason)
        self._site.announce()

    def _note(self, what: str, done: int, total: int) -> None:
        self._transfer = Transfer(what, done, total)
        self._site.progress(what, done, total)

    def status(self) -> ModelStatus:
        site, fit, topology = self._site, self.fit, self.topology
        status = ModelStatus(
            id=self.id,
            state=self.state,
            head=site.settings.name,
            reason=self.reason,
            progress=self._transfer,
            manifest_sha256=self.shelf.sha256 if self.shelf else "",
        )
        if not (fit and self.pipeline):
            return status
        stages = topology.plan.stages if topology else ()
        busy = dict(enumerate(self.pipeline.busy_seconds))
        members = site.members()
        arithmetics = {members[s.node][1].arithmetic for s in stages if s.node in members}
        return replace(
            status,
            active_requests=len(self.pipeline.scheduler.active),
            queued_requests=len(self.pipeline.scheduler.queued),
            stages=tuple(
                StageStatus(
                    node=stage.name,
                    node_id=stage.node,
                    layer_start=stage.start,
                    layer_end=stage.end,
                    memory=stage.memory,
                    busy_seconds=busy.get(index, 0.0),
                    progress=topology.transfers.get(stage.node) if topology else None,
                )
                for index, stage in enumerate(stages)
            ),
            generation=topology.generation if topology else "",
            ctx_size=fit.options.context,
            parallel=fit.parallel,
            exact=fit.options.exact and arithmetics <= {site.offer().arithmetic},
            speculative_strategy=self.strategy,
            speculative_reason=fit.no_drafts,
            counters=replace(self.pipeline.scheduler.counters),
        )


def unavailable(message: str) -> RequestError:
    return RequestError(message, status=503, code="model_unavailable", retry_after=5)
