"""Answers `mesh plan`: where a model is, or where it would go."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Annotated

from msgspec import Meta, Struct
from msgspec.structs import asdict, replace

from stagemesh.backend import Manifest, Model, Progress, Store
from stagemesh.config.settings import ModelSettings, SplitMode
from stagemesh.config.values import format_size
from stagemesh.errors import UsageError
from stagemesh.placement.costs import Candidate
from stagemesh.placement.lock import Lock, lock_for
from stagemesh.placement.plans import NoPlanError, Plan
from stagemesh.requests import Adapter
from stagemesh.runtime import disk
from stagemesh.runtime.models import drafters
from stagemesh.runtime.models.assessing import Fit
from stagemesh.runtime.models.fitting import Fitter
from stagemesh.runtime.models.head import Head
from stagemesh.runtime.models.placing import Held, Placer, held_by
from stagemesh.runtime.models.speculation import find_drafters, outline_drafters
from stagemesh.runtime.weights import naming
from stagemesh.runtime.weights.adapting import joined, read_adapter
from stagemesh.runtime.weights.naming import Named
from stagemesh.runtime.weights.records import Record, own_files
from stagemesh.runtime.weights.resolving import outline, resolve
from stagemesh.runtime.weights.sourcing import Sources
from stagemesh.runtime.weights.store import ModelStore

CABLES = ((0.2, 2500), (0.1, 10000))
"""The round trips, in ms, and the Mbit of the links that a plan is compared with."""

WORTH_A_CABLE = 0.9


class Question(Struct, frozen=True, forbid_unknown_fields=True):
    """A REF, and the settings that should differ from the node's own."""

    model: str
    split: bool = False
    ctx_size: Annotated[int, Meta(ge=1, lt=2**31)] | None = None
    parallel: Annotated[int, Meta(ge=1, le=128)] | None = None
    split_mode: SplitMode | None = None
    draft_model: str | None = None
    experts_on_disk: bool | None = None
    lora: tuple[Adapter, ...] = ()


class Faster(Struct, frozen=True):
    """What the same nodes would give, if such links joined them."""

    rtt_ms: float
    mbit: float
    tokens_per_second: float
    nodes: int


class Preview(Struct, frozen=True):
    model: str
    running: bool
    """The model is being served on this plan now."""
    ctx_size: int
    parallel: int
    plan: Plan
    lock: Lock | None
    """None for a single node."""
    drafts: str = ""
    """What it drafts with, or what would pay."""
    faster: tuple[Faster, ...] | None = None
    """Only links that would help. None if there is no peer, or disks set the pace."""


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
    if question.experts_on_disk is False:
        changes["experts_on_disk"] = False
    settings = head.settings if head else defaults
    strategy = settings.strategy
    redrafted = changes.pop("draft_model", strategy.draft_model) != strategy.draft_model
    if redrafted:
        strategy = replace(strategy, draft_model=question.draft_model)
    settings = replace(settings, **changes | {"model": named.id, "strategy": strategy})
    store, weights = sources.store, head.weights if head and not redrafted else None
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
    resized = question.ctx_size or question.parallel or question.lora
    changed = resized or redrafted or (head and settings.split_mode != head.settings.split_mode)
    changed = changed or (now and now.on_disk and question.experts_on_disk is False)
    if fit and now and not changed and len(now.members) > question.split:
        plan = now
    else:
        backend, tokenizer = named.backend, head.tokenizer if head and head.fit else None
        held = head.adapters.loaded.values() if head else ()
        model = await _adapted(named, joined(model, held), question.lora, store, progress)
        finding = find_drafters(settings.strategy, backend, model, tokenizer, sources, progress)
        async with finding as found:
            fit, plan = await _choose(Fitter(placer, backend, model, settings, found), now)
    pinned = lock_for(named.id, await hashed(), plan) if len(plan.members) > 1 else None
    freed = [*held_by(now), *([] if plan is now else fit.for_draft)]
    faster = _faster(placer, model.manifest, settings, fit, plan, freed)
    sizes = fit.options.context, fit.parallel
    return Preview(named.id, plan is now, *sizes, plan, pinned, _drafts(fit), faster)


def _faster(
    placer: Placer,
    manifest: Manifest,
    settings: ModelSettings,
    fit: Fit,
    plan: Plan,
    freed: Sequence[Held],
) -> tuple[Faster, ...] | None:
    exact, seconds, found = bool(settings.exact), plan.seconds, []
    if len(placer.nodes(exact)) < 2 or plan.on_disk:
        return None
    for rtt_ms, mbit in CABLES:
        with suppress(NoPlanError):
            other = placer.rewired(rtt_ms / 1000, mbit * 125e3).place(
                manifest,
                fit.planned,
                alone=False,
                freed=freed,
                exact=exact,
                split=settings.splits,
                mode=settings.split_mode,
            )
            if other.seconds < WORTH_A_CABLE * seconds and len(other.members) > 1:
                seconds = other.seconds
                found.append(Faster(rtt_ms, mbit, 1 / seconds, len(other.members)))
    return tuple(found)


def _keep(record: Record, named: Named, store: ModelStore) -> None:
    earlier = naming.record_of(named, store)
    made = not named.is_path or any(map(store.owns, own_files(record.model)))
    if made or (earlier and earlier.ref == named.ref):
        naming.remember(record, store)


def _drafts(fit: Fit) -> str:
    if fit.draft and fit.draft.placement:
        memory = format_size(fit.draft.placement.memory)
        return f"{fit.draft.name} drafts on the head, in {memory} more. Its time is counted there."
    if fit.options.attached_tokens:
        return "Its attached drafter is counted with the last layer."
    if not fit.options.drafts:
        return ""
    return fit.no_draft_model or drafters.advice(sum(fit.traits.work_bytes))


async def preview_described(
    name: Callable[[str], Named],
    settings: ModelSettings,
    machines: Sequence[Candidate],
    store: ModelStore,
    progress: Progress,
) -> Preview:
    named, placer = name(settings.model), Placer.of_described(machines)
    settings, strategy = replace(settings, model=named.id), settings.strategy
    async with (
        outline(named, store, progress, strategy, settings.mmproj) as model,
        outline_drafters(strategy, named.backend, model, name, store, progress) as found,
    ):
        adapted = await _adapted(named, model, settings.lora, store, progress)
        fit, plan = await _choose(Fitter(placer, named.backend, adapted, settings, found))
    faster = _faster(placer, adapted.manifest, settings, fit, plan, fit.for_draft)
    sizes = fit.options.context, fit.parallel
    return Preview(named.id, False, *sizes, plan, None, _drafts(fit), faster)


async def _adapted(
    named: Named, model: Model, adapters: Sequence[Adapter], store: Store, progress: Progress
) -> Model:
    read = [await read_adapter(named.backend, model, a.ref, store, progress) for a in adapters]
    return joined(model, (each for each in read if each.id not in model.manifest.adapters))


async def _choose(fitter: Fitter, freed: Plan | None = None) -> tuple[Fit, Plan]:
    try:
        return await fitter.choose(freed=held_by(freed))
    except NoPlanError as error:
        raise UsageError(str(error)) from None
