"""Settles how a model will run: its sizes, exactness and drafts, and then where."""

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from copy import copy
from functools import partial

import anyio
from msgspec import Struct
from msgspec.structs import replace

from stagemesh.backend import Backend, Manifest, Model, StageOptions, Traits
from stagemesh.config.settings import ModelSettings, SplitMode
from stagemesh.decoding import packing
from stagemesh.errors import UsageError
from stagemesh.placement.costs import Candidate, rtt
from stagemesh.placement.disks import usable
from stagemesh.placement.fit import CONTEXT_FLOOR, choices, quickest
from stagemesh.placement.planner import WORTH_MOVING
from stagemesh.placement.plans import Layout, NoPlanError, Plan
from stagemesh.runtime import disk
from stagemesh.runtime.models.draft_model import DraftFit, DraftModel
from stagemesh.runtime.models.measures import Measures
from stagemesh.runtime.models.placing import Held, Placer, held_by
from stagemesh.runtime.models.reach import reach_of
from stagemesh.runtime.models.restraint import Restraint
from stagemesh.runtime.models.speculation import Speculation
from stagemesh.runtime.serving.projecting import KEPT_BYTES

CPU_WIDTH, FULL_WIDTH = 128, 512
"""The widest frame. A stage's buffers grow with it, and a CPU gains from more only with experts."""

DISK_WIDTHS = (4096, 2048, 1024)
"""Each frame of a prompt reads nearly all the experts that are on disk, so the fewer the better."""

FOR_SIZES, FOR_WIDTH = 1.05, 1.1
"""With experts on disk, more generous sizes, and then wider frames, may make a token this slow."""

NEAR_SECONDS = 0.01
"""A model that fits on its head does not wait for the measurement of a longer link."""


class Fit(Struct, frozen=True):
    options: StageOptions
    traits: Traits
    parallel: int
    no_drafts: str = ""
    """Why `auto` makes none."""
    draft: DraftFit | None = None
    no_draft_model: str = ""
    """Why `auto` does without the one that it found."""

    @property
    def planned(self) -> Traits:
        """With its draft model's time."""
        return self.draft.added_to(self.traits) if self.draft else self.traits

    @property
    def for_draft(self) -> list[Held]:
        """The memory of its draft model, as a debit."""
        if not (taken := self.draft and self.draft.placement):
            return []
        return [Held(taken.node, -taken.ram, tuple(-n for n in taken.offload.memory))]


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
        self._reach = reach_of(settings, model.manifest.context, model.manifest.causal)
        if settings.ctx_size and not model.manifest.causal:  # it may be meant for a chat model
            self._settings = replace(settings, ctx_size=min(settings.ctx_size, self._reach))
        self._fits: dict[tuple[int, int, int, int], Fit] = {}
        self._has_experts = False
        self._disk_speed: float | None = None
        self._drafts: dict[tuple[int, int, int], DraftFit] = {}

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
            can = (self.fit or next(iter(self._fits.values()))).traits.disk
            if not (problem.missing and can) or self._settings.experts_on_disk is False:
                raise
            self._disk_speed = await self._placer.disk_speed(self._backend, self._model)
            try:
                return await self._on_disk(shunned, freed)
            except NoPlanError as error:
                raise NoPlanError(f"{problem} {error}", problem.missing) from None

    async def _on_disk(self, shunned: Collection[str], freed: Sequence[Held]) -> tuple[Fit, Plan]:
        """Memory that the sizes take is lost to the cache of experts, so they must cost little."""

        async def placed(fit: Fit) -> tuple[Fit, Plan]:
            return fit, await disk.run(self._spilling(fit, shunned, freed), abandon=True)

        async def sized(size: tuple[int, int, int], width: int = 0) -> tuple[Fit, Plan]:
            fit, small = await self._assessed(size, width), self.speculation.draft_model
            if small and fit.options.drafts and self._settings.strategy.draft_model:
                fit = replace(fit, draft=await self._place_draft(small, size, freed))
            return await placed(fit)

        async def within(limit: float, size: tuple[int, int, int], width: int = 0) -> bool:
            with suppress(NoPlanError, UsageError):
                return (await sized(size, width))[1].seconds <= limit * lean.seconds
            return False

        if self.fit:
            return await placed(self.fit)
        *generous, size = self._sizes(to_floor=True)
        _, lean = await sized(size)
        for each in generous:
            if await within(FOR_SIZES, each):
                size = each
                break
        for width in (width for width in DISK_WIDTHS if width <= size[0]):
            if await within(FOR_WIDTH, size, width):
                return await sized(size, width)
        return await sized(size)

    def _spilling(
        self, fit: Fit, shunned: Collection[str], freed: Sequence[Held]
    ) -> Callable[[], Plan]:
        split = self.wants_split and not (self.served and len(self.nodes()) == 1)
        search = self._placing(fit, shunned, freed, False, split, self._disk_speed)
        return search if self._settings.experts_on_disk else lambda: usable(search())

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

    def place(
        self, fit: Fit, shunned: Collection[str], freed: Sequence[Held], on_disk: bool = False
    ) -> Plan:
        if on_disk:
            return self._spilling(fit, shunned, freed)()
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
        self._model, self._fits, self._measures = model, {}, Measures(self._placer)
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
            return (await self.choose(shunned, held_by(running)))[1]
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
        sizes = self._sizes(to_floor=bool(self._settings.experts_on_disk))
        floor = min(CONTEXT_FLOOR, sizes[0][0])
        spread = [False] if self.wants_split or self._placer.lock else [True, False]
        any_gpu = any(node.vram for node in self.nodes())
        found: dict[Plan, Fit] = {}
        waited = False
        for alone in spread:
            for size in sizes:
                if found and size[0] < floor:
                    break
                fit = await self._assessed(size)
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

    def _sizes(self, *, to_floor: bool) -> list[tuple[int, int, int]]:
        settings, manifest = self._settings, replace(self._model.manifest, context=self._reach)
        sizes = choices(manifest, settings.ctx_size, settings.parallel)
        return [size for size in sizes if size[0] >= to_floor * min(CONTEXT_FLOOR, sizes[0][0])]

    async def _assessed(self, size: tuple[int, int, int], width: int = 0) -> Fit:
        if (key := (*size, width)) not in self._fits:
            self._fits[key] = await self._assess(*key)
        return self._fits[key]

    async def _place_draft(
        self, small: DraftModel, size: tuple[int, int, int], freed: Sequence[Held]
    ) -> DraftFit:
        if size not in self._drafts:
            self._drafts[size] = await small.fit((await self._assessed(size)).options)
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

    async def _assess(self, context: int, parallel: int, slots: int, wide: int) -> Fit:
        settings, strategy, offer = self._settings, self._settings.strategy, self._placer.offer()
        manifest, name = self._model.manifest, settings.model
        attached = self.speculation.attached
        generates = manifest.purpose == "generate"
        width = FULL_WIDTH if offer.vram or self._has_experts else CPU_WIDTH
        width = max(width, wide, manifest.projector.width if manifest.projector else 0)
        if not generates:
            width = packing.TOKENS if manifest.causal else context
        options = StageOptions(
            context=context,
            slots=slots if settings.prefix_cache and generates else parallel,
            width=min(width, context),
            cache_type_k=settings.cache_type_k,
            cache_type_v=settings.cache_type_v,
            activation_type=settings.activation_type,
            rope_scaling=settings.rope_scaling,
            rope_scale=settings.rope_scale,
            yarn_orig_ctx=settings.yarn_orig_ctx,
            exact=bool(settings.exact),
            drafts=generates and bool(strategy.proposer or attached or self.speculation.batch),
            attached_tokens=attached.tokens if attached else 0,
            images=bool(manifest.projector),
        )
        traits = with_projector(await self._backend.assess(self._model, options), manifest)
        self._has_experts = bool(traits.expert_blobs)
        if self._has_experts and generates and options.width < min(FULL_WIDTH, context):
            return await self._assess(context, parallel, slots, wide)

        if (rows := options.activation_type) not in traits.activation_types:
            raise UsageError(f"The backend of {name} has no --activation-type {rows}. Use f32.")
        inexact = traits.inexact or ("" if offer.arithmetic else "this node computes on a GPU")
        if rows != "f32":
            inexact = f"--activation-type {rows} rounds what crosses a link"
        if settings.exact and inexact:
            raise UsageError(f"--exact cannot hold for {name}: {inexact}. Use --no-exact.")
        options = replace(options, notes=traits.notes)
        if settings.exact is None and traits.exact_is_free and not inexact:
            options = replace(options, exact=True)

        if traits.rewind or not options.drafts:
            return Fit(options, traits, parallel)
        why = f"the {manifest.architecture} architecture cannot roll back a wrong draft"
        if not strategy.auto:
            raise UsageError(f'{name} cannot use {strategy.sources[-1].name}: {why}. Use "auto".')
        return Fit(replace(options, drafts=False, attached_tokens=0), traits, parallel, why)


def with_projector(traits: Traits, manifest: Manifest) -> Traits:
    """Its memory goes to the first layer, which is always the head's, as its blob has."""
    if not manifest.projector:
        return traits
    weights = sum(blob.size for blob in manifest.blobs if blob.name == manifest.PROJECTOR)
    first = traits.cache_bytes[0] + max(manifest.projector.memory - weights, 0) + KEPT_BYTES
    kept, *later = traits.ram_bytes or (0,)
    return replace(
        traits,
        cache_bytes=(first, *traits.cache_bytes[1:]),
        ram_bytes=(kept + manifest.projector.ram + KEPT_BYTES, *later),
    )
