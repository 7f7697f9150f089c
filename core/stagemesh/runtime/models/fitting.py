"""Settles a model's sizes, and where it will run."""

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from copy import copy
from functools import partial

import anyio
from msgspec.structs import replace

from stagemesh.backend import Backend, Model
from stagemesh.config.settings import ModelSettings, SplitMode
from stagemesh.errors import UsageError
from stagemesh.placement.costs import Candidate, rtt
from stagemesh.placement.disks import usable
from stagemesh.placement.fit import CONTEXT_FLOOR, quickest
from stagemesh.placement.planner import WORTH_MOVING
from stagemesh.placement.plans import Layout, NoPlanError, Plan
from stagemesh.runtime import disk
from stagemesh.runtime.models.assessing import Assessor, Fit, Size, with_projector
from stagemesh.runtime.models.draft_model import DraftFit, DraftModel
from stagemesh.runtime.models.measures import Measures
from stagemesh.runtime.models.placing import Held, Placer, held_by
from stagemesh.runtime.models.restraint import Restraint
from stagemesh.runtime.models.speculation import Speculation

DISK_WIDTHS = (4096, 2048, 1024)
"""Each frame of a prompt reads nearly all the experts that are on disk, so the fewer the better."""

FOR_SIZES, FOR_WIDTH = 1.05, 1.1
"""With experts on disk, more generous sizes, and then wider frames, may make a token this slow."""

NEAR_SECONDS = 0.01
"""A model that fits on its head does not wait for the measurement of a longer link."""


class Fitter:
    def __init__(
        self,
        placer: Placer,
        backend: Backend,
        model: Model,
        settings: ModelSettings,
        speculation: Speculation,
        layout: Layout = (),
    ) -> None:
        self.fit: Fit | None = None
        """Once it is set, it holds for every later topology: clients rely on the context size."""
        self.served = False
        """Whether a topology has been ready."""
        self.layout = layout
        """That of the last split, which may have been before a restart."""
        self.speculation = speculation
        self.restraint = Restraint()
        self.wants_split, self.mode = settings.splits, settings.split_mode
        self.gauged = placer.gauged
        self._placer = placer
        self._measures = Measures(placer)
        self._backend = backend
        self._model = model
        self._settings = settings
        self._assessor = Assessor(backend, model, settings, speculation, placer.offer)
        self._disk_speed: float | None = None
        self._drafts: dict[Size, DraftFit] = {}

    def nodes(self) -> Sequence[Candidate]:
        return self._placer.nodes(bool(self._settings.exact))

    def seconds_now(self, running: Plan) -> float:
        assert self.fit
        return self._placer.seconds_now(self._model.manifest, self.fit.planned, running)

    async def choose(
        self, shunned: Collection[str] = (), freed: Sequence[Held] = ()
    ) -> tuple[Fit, Plan]:
        """The most generous sizes that fit on this node or, failing that, on the mesh.

        Where there are GPUs, less generous ones or more nodes are taken if they are quicker.
        Experts stay on disk only if nothing else fits.
        `freed` is counted as free. Nodes have measured the plan's stages on their GPUs.
        """
        while await self.measure(*(chosen := await self._choose(shunned, freed))):
            pass
        return chosen

    async def measure(self, fit: Fit, plan: Plan) -> bool:
        """Whether its nodes have found anything new, so that the plan must be made again."""
        small, draft = self.speculation.draft_model, fit.draft
        learnt = False
        if small and draft and draft.placement and not self.fit:
            learnt = await self._measures.learn(small.model, draft.options, [draft.placement])
        return learnt or await self._measures.learn(self._model, fit.options, plan.stages)

    async def _choose(self, shunned: Collection[str], freed: Sequence[Held]) -> tuple[Fit, Plan]:
        try:
            return await self._in_memory(shunned, freed)
        except NoPlanError as problem:
            can = (
                self.fit or await self._assessor.fit(self._assessor.sizes(to_floor=False)[0])
            ).traits.disk
            if not (problem.missing and can) or self._settings.experts_on_disk is False:
                raise
            self._disk_speed = await self._placer.disk_speed(self._backend, self._model)
            try:
                return await self._on_disk(shunned, freed)
            except NoPlanError as error:
                raise NoPlanError(f"{problem} {error}", problem.missing) from None

    async def _on_disk(self, shunned: Collection[str], freed: Sequence[Held]) -> tuple[Fit, Plan]:
        """Memory that the sizes take is lost to the cache of experts, so they must cost little."""

        async def sized(size: Size, width: int = 0) -> tuple[Fit, Plan]:
            fit, small = await self._assessor.fit(size, width), self.speculation.draft_model
            if small and fit.options.drafts and self._settings.strategy.draft_model:
                fit = replace(fit, draft=await self._place_draft(small, size, freed))
            return replace(fit, for_disk=True), await self.spill(fit, shunned, freed)

        async def within(limit: float, size: Size, width: int = 0) -> bool:
            with suppress(NoPlanError, UsageError):
                return (await sized(size, width))[1].seconds <= limit * lean.seconds
            return False

        if self.fit:
            return self.fit, await self.spill(self.fit, shunned, freed)
        *generous, size = self._assessor.sizes(to_floor=True)
        _, lean = await sized(size)
        for each in generous:
            if await within(FOR_SIZES, each):
                size = each
                break
        for width in (width for width in DISK_WIDTHS if width <= size[0]):
            if await within(FOR_WIDTH, size, width):
                return await sized(size, width)
        return await sized(size)

    async def _in_memory(self, shunned: Collection[str], freed: Sequence[Held]) -> tuple[Fit, Plan]:
        if self.fit:
            return self.fit, self.place(self.fit, shunned, freed)
        small = self.speculation.draft_model
        if not small or self._settings.strategy.draft_model:
            return await self._search(shunned, freed, small)
        # One that nobody asked for must cost no context, request, hop or place on a GPU.
        fit, plan = await self._search(shunned, freed, None)
        try:
            both, other = await self._search(shunned, freed, small)
        except (NoPlanError, UsageError) as error:
            return replace(fit, no_draft_model=f"{small.name} could draft, but: {error}"), plan
        same = (both.options.context, both.parallel) == (fit.options.context, fit.parallel)
        if same and len(other.stages) <= len(plan.stages) and other.on_gpus == plan.on_gpus:
            return both, other
        why = f"{small.name} could draft, but there is too little memory. Name it to make room."
        return replace(fit, no_draft_model=why), plan

    async def fits_if_smaller(self) -> bool:
        """Whether sizes that were chosen now would fit, where its own do not."""
        if not self.fit:
            return False
        with suppress(NoPlanError):
            smaller, _ = await self._size((), (), None)
            return smaller.options != self.fit.options
        return False

    async def off_the_disk(self, shunned: Collection[str], freed: Sequence[Held]) -> Plan | None:
        """If its sizes were chosen for the disk: a plan in memory, with others that are as long."""
        if self.fit and self.fit.for_disk:
            with suppress(NoPlanError):
                fit, plan = await self._size(shunned, freed, None)
                if fit.options.context >= self.fit.options.context:
                    return plan
        return None

    async def spill(self, fit: Fit, shunned: Collection[str], freed: Sequence[Held]) -> Plan:
        split = self.wants_split and not (self.served and len(self.nodes()) == 1)
        search = self._placing(fit, shunned, freed, False, split, self._disk_speed)
        plan = await disk.run(search, abandon=True)
        return plan if self._settings.experts_on_disk else usable(plan)

    def place(self, fit: Fit, shunned: Collection[str], freed: Sequence[Held]) -> Plan:
        try:
            return self._place(fit, shunned, freed, alone=False, split=self.wants_split)
        except NoPlanError:
            # Having split once, a model carries on alone sooner than not at all.
            if not (self.wants_split and self.served):
                raise
        return self._place(fit, shunned, freed, alone=False, split=False)

    async def adapt(self, model: Model) -> Fit:
        """To the same model with other adapters. Its sizes stay."""
        assert self.fit
        traits = with_projector(await self._backend.assess(model, self.fit.options), model.manifest)
        options = replace(self.fit.options, notes=traits.notes)
        self._model, self._measures = model, Measures(self._placer)
        given = self._backend, model, self._settings, self.speculation, self._placer.offer
        self._assessor = Assessor(*given)
        self.fit = replace(self.fit, options=options, traits=traits)
        return self.fit

    async def try_adapting(self, running: Plan, model: Model) -> None:
        """Raises `NoPlanError` if that could not take the place of what is running."""
        await (trial := copy(self)).adapt(model)
        _, plan = await trial.choose(freed=held_by(running))
        if plan.on_disk and not running.on_disk:
            raise NoPlanError("Its experts would have to stay on disk.")

    async def weigh(self, shunned: Collection[str], running: Plan) -> Plan:
        """What it would take in place of that. The search may last a second, so it has a thread."""
        assert self.fit
        if running.on_disk:
            given = shunned, held_by(running)
            return await self.off_the_disk(*given) or (await self.choose(*given))[1]
        while True:
            search = self._placing(self.fit, shunned, held_by(running), False, self.wants_split)
            plan = await disk.run(search, abandon=True)
            # Measuring takes a little of a card that is in use.
            tempting = plan.seconds < WORTH_MOVING * running.seconds
            if not (tempting and await self.measure(self.fit, plan)):
                return plan

    async def _search(
        self, shunned: Collection[str], freed: Sequence[Held], small: DraftModel | None
    ) -> tuple[Fit, Plan]:
        fit, plan = await self._size(shunned, freed, small)
        head, *peers = self.nodes()
        if len(plan.members) > 1 or not peers:
            return fit, plan
        # It has the sizes that fit on the head, which it can keep if it is left alone there.
        if fit.traits.division and any(rtt(head, peer) < NEAR_SECONDS for peer in peers):
            await self.gauged()
        return fit, self._place(fit, shunned, freed, alone=False, split=False)

    async def _size(
        self, shunned: Collection[str], freed: Sequence[Held], small: DraftModel | None
    ) -> tuple[Fit, Plan]:
        sizes = self._assessor.sizes(to_floor=bool(self._settings.experts_on_disk))
        floor = min(CONTEXT_FLOOR, sizes[0][0])
        spread = [False] if self.wants_split or self._placer.lock else [True, False]
        any_gpu = any(node.vram for node in self.nodes())
        found: dict[Plan, Fit] = {}
        waited = False
        for alone in spread:
            for size in sizes:
                if found and size[0] < floor:
                    break
                fit = await self._assessor.fit(size)
                try:
                    if small and fit.options.drafts:
                        fit = replace(fit, draft=await self._place_draft(small, size, freed))
                    if (fit.traits.row_bytes or fit.traits.division) and not (alone or waited):
                        waited = True
                        await self.gauged()
                    plan = self._place(fit, shunned, freed, alone, self.wants_split)
                except NoPlanError as error:
                    problem = error
                    if error.missing:
                        continue
                    break
                found.setdefault(plan, fit)
                if plan.on_gpus or not any_gpu:
                    return found[best := quickest(list(found))], best
        if not found:
            raise problem
        return found[best := quickest(list(found))], best

    async def _place_draft(self, small: DraftModel, size: Size, freed: Sequence[Held]) -> DraftFit:
        if size not in self._drafts:
            self._drafts[size] = await small.fit((await self._assessor.fit(size)).options)
        draft = self._drafts[size]
        freed = [*freed, *self._measures.debits(draft.options)]
        try:
            plan = self._placer.place(small.model.manifest, draft.traits, alone=True, freed=freed)
        except NoPlanError as error:
            raise NoPlanError(
                f"The draft model does not fit on the head. {error}", error.missing
            ) from None
        return replace(draft, placement=self._measures.corrected(draft.options, plan).stages[0])

    def _place(
        self, fit: Fit, shunned: Collection[str], freed: Sequence[Held], alone: bool, split: bool
    ) -> Plan:
        return self._placing(fit, shunned, freed, alone, split)()

    def _placing(
        self,
        fit: Fit,
        shunned: Collection[str],
        freed: Sequence[Held],
        alone: bool,
        split: bool,
        disk_speed: float | None = None,
    ) -> Callable[[], Plan]:
        exact = bool(self._settings.exact)
        placer = self._placer.frozen(exact)
        wary = self.mode == "auto" and self.restraint.is_wary(anyio.current_time())
        drafting = [] if self.fit else fit.for_draft  # later, it is loaded
        freed = [*freed, *drafting, *self._measures.debits(fit.options)]

        def place(mode: SplitMode) -> Plan:
            return placer.place(
                self._model.manifest,
                fit.planned,
                exact=exact,
                alone=alone,
                split=split,
                shunned=shunned,
                freed=freed,
                previous=self.layout,
                mode=mode,
                corrected=partial(self._measures.corrected, fit.options),
                disk_speed=disk_speed,
            )

        def search() -> Plan:
            if wary and not placer.lock:
                with suppress(NoPlanError):
                    plan = place("layer")
                    why = "Shared stages have failed again and again, so none is used for now."
                    return replace(plan, reasons=(*plan.reasons, why))
            return place(self.mode)

        return search
