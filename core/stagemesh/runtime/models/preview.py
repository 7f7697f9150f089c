"""Answers `mesh plan`: where a model is, or where it would go."""

from typing import Annotated

from msgspec import Meta, Struct
from msgspec.structs import asdict, replace

from stagemesh.backend import Manifest, Progress, Store
from stagemesh.config.settings import ModelSettings
from stagemesh.config.values import format_size
from stagemesh.errors import UsageError
from stagemesh.placement.described import Described
from stagemesh.placement.lock import Lock, lock_for
from stagemesh.placement.planner import NoPlanError, Plan
from stagemesh.runtime import disk
from stagemesh.runtime.models import drafters
from stagemesh.runtime.models.fitting import Fit, Fitter
from stagemesh.runtime.models.head import Head
from stagemesh.runtime.models.placing import Placer, held_by
from stagemesh.runtime.models.speculation import Speculation, attached_drafter, find_drafters
from stagemesh.runtime.weights import naming
from stagemesh.runtime.weights.naming import Named
from stagemesh.runtime.weights.records import Record, own_files
from stagemesh.runtime.weights.resolving import outline, resolve
from stagemesh.runtime.weights.sourcing import Sources
from stagemesh.runtime.weights.store import ModelStore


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
    named: Named,
    head: Head | None,
    defaults: ModelSettings,
    sources: Sources,
    placer: Placer,
    progress: Progress,
) -> Preview:
    """It changes nothing, but that the store keeps hashes, and what had to be fetched."""
    changes = {name: value for name, value in asdict(question).items() if value}
    settings = replace(head.settings if head else defaults, **changes | {"model": named.id})
    store, weights = sources.store, head and head.weights
    if weights:
        _, model = await sources.without_layers(weights)
    else:
        record = await resolve(named, store, progress, settings.strategy, settings.mmproj)
        await disk.run(_keep, record, named, store)
        model = record.model

    async def hashed() -> Manifest:
        nonlocal record
        if not weights:
            record = await disk.run_long(record.hashed, progress)
            await disk.run(_keep, record, named, store)
            return record.model.manifest
        if not await sources.hash(weights, progress):
            raise UsageError(f"The files of {named.id} changed while they were hashed. Try again.")
        return weights.manifest

    if placer.lock and not model.manifest.hashed:
        await hashed()
        model = (await sources.without_layers(weights))[1] if weights else record.model
    fit, now = (head.fit, head.topology.plan) if head and head.topology else (None, None)
    resized = question.ctx_size or question.parallel
    if fit and now and not resized and len(now.stages) > question.split:
        plan = now
    else:
        backend, tokenizer = named.backend, head.tokenizer if head and head.fit else None
        finding = find_drafters(settings.strategy, backend, model, tokenizer, sources, progress)
        async with finding as found:
            fit, plan = await _choose(Fitter(placer, backend, model, settings, found), now)
    pinned = lock_for(named.id, await hashed(), plan) if len(plan.stages) > 1 else None
    return Preview(
        named.id, plan is now, fit.options.context, fit.parallel, plan, pinned, _drafts(fit)
    )


def _keep(record: Record, named: Named, store: ModelStore) -> None:
    earlier = naming.record_of(named, store)
    made = not named.is_path or any(map(store.owns, own_files(record.model)))
    if made or (earlier and earlier.ref == named.ref):
        naming.remember(record, store)


def _drafts(fit: Fit) -> str:
    if fit.draft and fit.draft.placement:
        memory = format_size(fit.draft.placement.memory)
        return f"{fit.draft.name} drafts on the head, in {memory} more. Its time is counted there."
    if not fit.options.drafts or fit.options.attached_tokens:
        return ""
    return fit.no_draft_model or drafters.advice(sum(fit.traits.work_bytes))


async def preview_described(
    named: Named, settings: ModelSettings, machines: Described, store: Store, progress: Progress
) -> Preview:
    async with outline(named, store, progress, settings.mmproj) as model:
        own = Speculation(attached_drafter(settings.strategy, model.manifest))
        fitter = Fitter(Placer.of_described(machines), named.backend, model, settings, own)
        fit, plan = await _choose(fitter)
    return Preview(named.id, False, fit.options.context, fit.parallel, plan, None, _drafts(fit))


async def _choose(fitter: Fitter, freed: Plan | None = None) -> tuple[Fit, Plan]:
    try:
        return await fitter.choose(freed=held_by(freed))
    except NoPlanError as error:
        raise UsageError(str(error)) from None
