"""A small model that runs whole on the head, for a proposer."""

import math
import secrets
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager, suppress

import anyio
import anyio.from_thread
import structlog
from anyio.abc import TaskStatus
from msgspec import Struct
from msgspec.structs import replace

from stagemesh.backend import Backend, Model, StageOptions, Traits
from stagemesh.decoding.controller import Bounds
from stagemesh.decoding.costs import Costs
from stagemesh.decoding.frames import Frame
from stagemesh.decoding.scheduler import Scheduler
from stagemesh.decoding.steps import Job
from stagemesh.errors import MeshError, RequestError, StageError, UsageError, first_error
from stagemesh.placement.planner import Placement
from stagemesh.proposer import Draft
from stagemesh.requests import Sampling
from stagemesh.runtime.faults import unavailable
from stagemesh.runtime.serving.messages import Assign
from stagemesh.runtime.serving.pipeline import Pipeline
from stagemesh.runtime.serving.ring import LocalStage, Ring
from stagemesh.runtime.serving.warm_up import warm_up
from stagemesh.tokenizer import Tokenizer
from stagemesh.windows import Outcome, Window

PATIENCE = 60.0
RETRY_SECONDS = 30.0
DRAFTED_PER_TRIP = 2

log = structlog.get_logger()


class DraftFit(Struct, frozen=True):
    """How a draft model runs beside a model of some size."""

    name: str
    options: StageOptions
    traits: Traits
    placement: Placement | None = None

    def added_to(self, traits: Traits) -> Traits:
        """For the planner: its time goes to the first layer, which is always the head's."""
        work = traits.work_bytes[0] + DRAFTED_PER_TRIP * sum(self.traits.work_bytes)
        return replace(traits, work_bytes=(work, *traits.work_bytes[1:]))


class DraftModel:
    """The `DraftStage` contract. Its failure costs drafts, and never the model that it serves."""

    options: StageOptions
    traits: Traits

    def __init__(self, name: str, backend: Backend, model: Model, tokenizer: Tokenizer) -> None:
        self.name = name
        self.model = model
        self.tokenizer = tokenizer
        self._backend = backend
        self._stage: LocalStage | None = None
        self._pipeline: Pipeline | None = None
        self._lost = anyio.Event()

    async def fit(self, served: StageOptions) -> DraftFit:
        """Past the context that it was trained for, its proposer leaves out part of the text."""
        manifest = self.model.manifest
        context = min(served.context, manifest.context)
        width = min(served.width, context)
        options = StageOptions(context=context, slots=served.slots, width=width, drafts=True)
        traits = await self._backend.assess(self.model, options)
        return DraftFit(self.name, replace(options, notes=traits.notes), traits)

    async def serve(
        self,
        served: str,
        fit: DraftFit,
        open_stage: Callable[[Assign], AbstractAsyncContextManager[LocalStage]],
        *,
        task_status: TaskStatus[None],
    ) -> None:
        """Raises `UsageError` if it does not start. Later, it starts again after each failure."""
        assert fit.placement
        manifest = self.model.manifest
        assign = Assign(
            model=served,  # whose leaving frees it
            manifest=manifest,
            options=fit.options,
            generation=secrets.token_hex(8),
            start=0,
            end=manifest.layers,
            ram=fit.placement.ram,
            offload=fit.placement.offload,
        )
        traits = replace(fit.traits, copies=False)  # every wrong guess would be saved
        scheduler = Scheduler(fit.options, traits, Bounds(), fit.options.slots, reuse=True)
        pipeline, started = Pipeline(self.name, scheduler, None, lambda _: None), False
        while True:
            reason, self._lost = "", anyio.Event()
            try:
                async with open_stage(assign) as stage, anyio.create_task_group() as tasks:
                    tasks.start_soon(pipeline.drive, *await self.use(fit, stage))
                    self._pipeline = pipeline
                    if not started:
                        task_status.started()
                        started = True
                    await self._lost.wait()
                    tasks.cancel_scope.cancel()
            except* MeshError as errors:
                reason = str(first_error(errors))
            finally:
                self._stage = self._pipeline = None
                pipeline.fail_all(unavailable("The draft model has stopped."))
                pipeline.disconnect(None)
            if not started:
                raise UsageError(f"The draft model {self.name} does not start: {reason}")
            log.warning("the draft model will start again", model=self.name, reason=reason)
            await anyio.sleep(RETRY_SECONDS)

    async def use(self, fit: DraftFit, stage: LocalStage) -> tuple[Ring, Costs]:
        """Prove a stage that has been opened, and `run` on it from now on."""
        ring = Ring((self.name,), stage, None, stage.compute, 0)
        costs = await warm_up(ring, fit.options)
        self.options, self.traits, self._stage = fit.options, fit.traits, stage
        return ring, costs

    async def run(self, windows: Sequence[Window]) -> Sequence[Outcome]:
        if not (stage := self._stage):
            raise StageError(f"the draft model {self.name} is starting again")
        stage.put(Frame(0, windows, PATIENCE))
        try:
            # A frame that was left half way would be taken for the answer to the next.
            with anyio.move_on_after(PATIENCE, shield=True):
                return (await stage.compute()).outcomes
            raise StageError(f"the draft model made no progress in {PATIENCE:.0f} s")
        except MeshError:
            self._stage = None
            self._lost.set()
            raise

    def predict(self, tokens: Sequence[int], limit: int, caller: str) -> Draft:
        return anyio.from_thread.run(self._predict, tokens, limit, caller)

    async def _predict(self, tokens: Sequence[int], limit: int, caller: str) -> Draft:
        # A text that has outgrown it loses its start, in steps, so that the cache mostly holds.
        context = self.options.context
        excess, cut = len(tokens) + min(limit, context // 2) - context, context // 4
        tokens = tokens[max(math.ceil(excess / cut), 0) * cut :]
        job = Job(
            prompt=tokens,
            max_tokens=min(limit, self.options.context - len(tokens)),
            sampling=Sampling(temperature=0, logprobs=0),
            ends=self.tokenizer.ends,
            caller=caller,
        )
        drafted: list[int] = []
        chances: list[float] = []
        if job.max_tokens > 0 and self._pipeline:
            with anyio.CancelScope(shield=True), suppress(RequestError):
                async with self._pipeline.run(job) as steps:
                    async for step in steps:
                        drafted += step.tokens
                        chances += (math.exp(own[0][1]) for own in step.logprobs)
        return Draft(drafted, chances)
