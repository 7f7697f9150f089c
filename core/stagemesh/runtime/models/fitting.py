"""Settles how a model will run: its sizes, exactness and drafts, and then where."""

from collections.abc import Collection, Sequence

from msgspec import Struct
from msgspec.structs import replace

from stagemesh.backend import Backend, Model, StageOptions, Traits
from stagemesh.config.settings import ModelSettings
from stagemesh.errors import UsageError
from stagemesh.placement.fit import CONTEXT_FLOOR, choices, quickest
from stagemesh.placement.planner import NoPlanError, Plan
from stagemesh.runtime.models.placing import Held, Placer

CPU_WIDTH, GPU_WIDTH = 128, 512
"""The widest frame. A CPU gains nothing from more, and a stage's buffers grow with it."""

MTP_TOKENS = 3


class Fit(Struct, frozen=True):
    options: StageOptions
    traits: Traits
    parallel: int
    no_drafts: str = ""
    """Why `auto` makes none."""


class Fitter:
    def __init__(
        self,
        placer: Placer,
        backend: Backend,
        model: Model,
        settings: ModelSettings,
        alone: bool = False,
    ) -> None:
        self.fit: Fit | None = None
        """Once it is set, it holds for every later topology: clients rely on the context size."""
        self.served: tuple[str, ...] = ()
        """The nodes of the last topology that was ready."""
        self._placer = placer
        self._backend = backend
        self._model = model
        self._settings = settings
        self._alone = alone
        self._fits: dict[tuple[int, int, int], Fit] = {}

    async def choose(
        self, shunned: Collection[str] = (), freed: Sequence[Held] = ()
    ) -> tuple[Fit, Plan]:
        """The most generous sizes that fit on this node or, failing that, on the mesh.

        Where there are GPUs, less generous ones or more nodes are taken if they are quicker.
        `freed` is counted as free.
        """
        if self.fit:
            return self.fit, self.place(self.fit, shunned, freed)
        return await self._search(shunned, freed)

    def place(self, fit: Fit, shunned: Collection[str], freed: Sequence[Held]) -> Plan:
        try:
            return self._place(fit, shunned, freed, self._alone, self._settings.split)
        except NoPlanError:
            # Having split once, a model carries on alone sooner than not at all.
            if not (self._settings.split and self.served):
                raise
        return self._place(fit, shunned, freed, self._alone, split=False)

    async def _search(self, shunned: Collection[str], freed: Sequence[Held]) -> tuple[Fit, Plan]:
        settings = self._settings
        sizes = choices(self._model.manifest, settings.ctx_size, settings.parallel)
        floor = min(CONTEXT_FLOOR, sizes[0][0])
        spread = [False] if settings.split or self._placer.lock else [True, False]
        any_gpu = any(node.vram for node in self._placer.nodes(bool(settings.exact)))
        found: dict[Plan, Fit] = {}
        for alone in [True] if self._alone else spread:
            for size in sizes:
                if found and size[0] < floor:
                    break
                if size not in self._fits:
                    self._fits[size] = await self._assess(*size)
                fit = self._fits[size]
                try:
                    plan = self._place(fit, shunned, freed, alone, settings.split)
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

    def _place(
        self, fit: Fit, shunned: Collection[str], freed: Sequence[Held], alone: bool, split: bool
    ) -> Plan:
        return self._placer.place(
            self._model.manifest,
            fit.traits,
            exact=bool(self._settings.exact),
            alone=alone,
            split=split,
            shunned=shunned,
            freed=freed,
            previous=self.served,
        )

    async def _assess(self, context: int, parallel: int, slots: int) -> Fit:
        settings, strategy, offer = self._settings, self._settings.strategy, self._placer.offer()
        manifest, name = self._model.manifest, settings.model
        if strategy.mtp and not manifest.mtp:
            raise UsageError(f'{name} has no MTP head. Use strategy = "auto" or another proposer.')
        mtp = manifest.mtp and (strategy.mtp or (strategy.auto and bool(strategy.proposer)))
        options = StageOptions(
            context=context,
            slots=slots if settings.prefix_cache else parallel,
            width=min(GPU_WIDTH if offer.vram else CPU_WIDTH, context),
            cache_type_k=settings.cache_type_k,
            cache_type_v=settings.cache_type_v,
            exact=bool(settings.exact),
            drafts=strategy.proposer is not None,
            mtp_tokens=MTP_TOKENS if mtp else 0,
        )
        traits = await self._backend.assess(self._model, options)

        inexact = traits.inexact or ("" if offer.arithmetic else "this node computes on a GPU")
        if settings.exact and inexact:
            raise UsageError(f"--exact cannot hold for {name}: {inexact}. Use --no-exact.")
        options = replace(options, notes=traits.notes)
        if settings.exact is None and traits.exact_is_free and not inexact:
            options = replace(options, exact=True)

        if traits.rewind or not strategy.proposer:
            return Fit(options, traits, parallel)
        why = f"the {manifest.architecture} architecture cannot roll back a wrong draft"
        if not strategy.auto:
            raise UsageError(f'{name} cannot use {strategy.proposer.name}: {why}. Use "auto".')
        return Fit(replace(options, drafts=False, mtp_tokens=0), traits, parallel, why)
