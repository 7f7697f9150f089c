"""A small model that runs whole on the head, for a proposer."""

import secrets
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager

import anyio
import structlog
from anyio.abc import TaskStatus
from msgspec import Struct
from msgspec.structs import replace

from stagemesh.backend import Backend, Model, StageOptions, Traits
from stagemesh.decoding.frames import Frame, Text
from stagemesh.errors import (
    DeviceError,
    MeshError,
    NoMemoryError,
    StageError,
    UsageError,
    first_error,
)
from stagemesh.placement.plans import Placement
from stagemesh.runtime.serving.messages import Assign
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
        """Raises if it does not start: `UsageError`, unless another plan would help.

        Later, it starts again after each failure.
        """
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
        started = False
        while True:
            error, self._lost = None, anyio.Event()
            try:
                async with open_stage(assign) as stage:
                    await self.use(fit, stage)
                    if not started:
                        task_status.started()
                        started = True
                    await self._lost.wait()
            except* MeshError as errors:
                error = first_error(errors)
            finally:
                self._stage = None
            if not started:
                if isinstance(error, NoMemoryError | DeviceError):
                    raise error
                raise UsageError(f"The draft model {self.name} does not start: {error}")
            reason = str(error or "")
            log.warning("the draft model will start again", model=self.name, reason=reason)
            await anyio.sleep(RETRY_SECONDS)

    async def use(self, fit: DraftFit, stage: LocalStage) -> None:
        """Prove a stage that has been opened, and `run` on it from now on."""
        await warm_up(Ring((self.name,), stage, None, stage.compute, 0), fit.options)
        self.options, self.traits, self._stage = fit.options, fit.traits, stage

    async def run(self, windows: Sequence[Window]) -> Sequence[Outcome]:
        if not (stage := self._stage):
            raise StageError(f"the draft model {self.name} is starting again")
        stage.put(Frame(0, Text(windows), PATIENCE))
        try:
            # A frame that was left half way would be taken for the answer to the next.
            with anyio.move_on_after(PATIENCE, shield=True):
                return (await stage.compute()).outcomes
            raise StageError(f"the draft model made no progress in {PATIENCE:.0f} s")
        except MeshError:
            self._stage = None
            self._lost.set()
            raise
