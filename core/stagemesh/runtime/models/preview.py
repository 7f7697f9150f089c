"""Answers `mesh plan`: where a model is, or where it would go."""

from typing import Annotated

from msgspec import Meta, Struct
from msgspec.structs import asdict, replace

from stagemesh.backend import Progress, Store
from stagemesh.config.installed import Plugins
from stagemesh.config.settings import ModelSettings
from stagemesh.config.values import format_size
from stagemesh.errors import UsageError
from stagemesh.placement.described import Described
from stagemesh.placement.lock import Lock, lock_for
from stagemesh.placement.planner import NoPlanError, Plan
from stagemesh.runtime.models import drafters
from stagemesh.runtime.models.fitting import Fit, Fitter
from stagemesh.runtime.models.head import Head
from stagemesh.runtime.models.placing import Placer, held_by
from stagemesh.runtime.models.speculation import Speculation, attached_drafter, find_drafters
from stagemesh.runtime.weights.library import Weights
from stagemesh.runtime.weights.resolving import outline
from stagemesh.runtime.weights.sourcing import Sources


class Question(Struct, frozen=True, forbid_unknown_fields=True):
    """A REF, and the settings that should differ from the node's own."""

    model: str
    split: bool = False
    ctx_size: Annotated[int, Meta(ge=1, lt=2**31)] | None = None
    parallel: Annotated[int, Meta(ge=1, le=128)] | None = None


class Preview(Struct, frozen=True):
    model: str
    running: bool
    """The model is being served on this plan now."""
    ctx_size: int
    parallel: int
    plan: Plan
    lock: Lock | None
    """None for a single stage."""
    drafts: str = ""
    """What it drafts with, or what would pay."""


async def preview(
    question: Question,
    head: Head | None,
    defaults: ModelSettings,
    sources: Sources,
    placer: Placer,
    progress: Progress,
) -> Preview:
    model_id = sources.model_id(question.model)
    changes = {name: value for name, value in asdict(question).items() if value}
    settings = replace(head.settings if head else defaults, **changes)
    weights = head and head.weights
    if not weights:
        record = await sources.resolve(question.model, progress, settings.strategy, settings.mmproj)
        weights = sources.library.add(record)
    if placer.lock:
        await _hash(weights, sources, progress)
    backend, model = sources.without_layers(weights)

    fit, now = (head.fit, head.topology.plan) if head and head.topology else (None, None)
    resized = question.ctx_size or question.parallel
    if fit and now and not resized and len(now.stages) > question.split:
        plan = now
    else:
        tokenizer = head.tokenizer if head and head.fit else None
        found = await find_drafters(settings.strategy, backend, model, tokenizer, sources, progress)
        fit, plan = await _choose(Fitter(placer, backend, model, settings, found), now)
    pinned = None
    if len(plan.stages) > 1:
        await _hash(weights, sources, progress)
        pinned = lock_for(model_id, weights.manifest, plan)
    return Preview(
        model_id, plan is now, fit.options.context, fit.parallel, plan, pinned, _drafts(fit)
    )


def _drafts(fit: Fit) -> str:
    if fit.draft and fit.draft.placement:
        memory = format_size(fit.draft.placement.memory)
        return f"{fit.draft.name} drafts on the head, in {memory} more. Its time is counted there."
    if not fit.options.drafts or fit.options.mtp_tokens:
        return ""
    return fit.no_draft_model or drafters.advice(sum(fit.traits.work_bytes))


async def preview_described(
    settings: ModelSettings, machines: Described, plugins: Plugins, store: Store, progress: Progress
) -> Preview:
    backend = plugins.backend_for(settings.model)
    async with outline(backend, settings.model, store, progress, settings.mmproj) as model:
        own = Speculation(attached_drafter(settings.strategy, model.manifest))
        fitter = Fitter(Placer.of_described(machines), backend, model, settings, own)
        fit, plan = await _choose(fitter)
    model_id = plugins.model_id(settings.model)
    return Preview(model_id, False, fit.options.context, fit.parallel, plan, None, _drafts(fit))


async def _choose(fitter: Fitter, freed: Plan | None = None) -> tuple[Fit, Plan]:
    try:
        return await fitter.choose(freed=held_by(freed))
    except NoPlanError as error:
        raise UsageError(str(error)) from None


async def _hash(weights: Weights, sources: Sources, progress: Progress) -> None:
    if not await sources.library.hash(weights, progress):
        raise UsageError(f"The files of {weights.model} changed while they were hashed. Try again.")
