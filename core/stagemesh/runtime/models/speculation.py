"""Finds what a model's strategy has to draft with, and builds its proposers and bounds."""

from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import ExitStack, asynccontextmanager, closing

import structlog
from msgspec import Struct

from stagemesh.backend import Backend, Manifest, Model, Progress, StageOptions
from stagemesh.config.settings import NO_PROJECTOR, Strategy
from stagemesh.decoding.controller import Bounds
from stagemesh.errors import MeshError, UsageError
from stagemesh.proposer import AttachedSpec, BatchSpec, DraftStage, ProposerContext, ProposerSpec
from stagemesh.runtime import disk
from stagemesh.runtime.models import drafters
from stagemesh.runtime.models.draft_model import DraftModel
from stagemesh.runtime.serving.drafter import Batched, Hired, Inline, Threaded
from stagemesh.runtime.weights.naming import Named
from stagemesh.runtime.weights.records import Record
from stagemesh.runtime.weights.resolving import outline
from stagemesh.runtime.weights.sourcing import Sources
from stagemesh.runtime.weights.store import ModelStore
from stagemesh.tokenizer import Tokenizer

log = structlog.get_logger()


class Speculation(Struct, frozen=True):
    """What one model can draft with."""

    attached: AttachedSpec | None = None
    draft_model: DraftModel | None = None
    batch: Hired | None = None
    """The proposer that uses `draft_model`."""


def attached_drafter(strategy: Strategy, manifest: Manifest) -> AttachedSpec | None:
    attached = next((spec for spec in strategy.attached if spec.name == manifest.attached), None)
    if strategy.attached and not (attached or strategy.auto):
        wanted = strategy.attached[0].name
        lacks = "MTP head" if wanted == "mtp" else f"{wanted} drafter"
        raise UsageError(
            f"The model has no {lacks}. Name its side file "
            'with --speculative-draft-model, or use strategy = "auto".'
        )
    return attached


@asynccontextmanager
async def find_drafters(
    strategy: Strategy,
    backend: Backend,
    model: Model,
    tokenizer: Tokenizer | None,
    sources: Sources,
    progress: Progress,
) -> AsyncIterator[Speculation]:
    """The one that was named or else, for `auto`, the model's own or the best in the store.

    The model's tokenizer is loaded if it is needed and not given.
    """
    if model.manifest.purpose != "generate":
        yield Speculation()
        return
    spec, (attached, whole) = strategy.batch, _named(strategy, model.manifest)
    choices: Sequence[str | Record] = [whole] if whole else []
    if spec and not (whole or attached):
        choices = await _stored(backend, model, sources)
    for choice in choices:
        assert spec
        with ExitStack() as opened:
            try:
                own = await _draft_model(choice, sources, progress)
                opened.callback(own.tokenizer.close)
                served = tokenizer or opened.enter_context(closing(await backend.tokenizer(model)))
                batch = hire(spec, strategy, served, own)
            except MeshError as error:
                if isinstance(choice, str):
                    raise
                log.info("a stored model cannot draft", draft_model=choice.id, reason=str(error))
                continue
            yield Speculation(None if strategy.auto else attached, own, batch)
            return
    yield Speculation(attached)


@asynccontextmanager
async def outline_drafters(
    strategy: Strategy,
    backend: Backend,
    model: Model,
    name: Callable[[str], Named],
    store: ModelStore,
    progress: Progress,
) -> AsyncIterator[Speculation]:
    """For machines that are only described, and so have stored no model that could be found."""
    generates = model.manifest.purpose == "generate"
    attached, whole = _named(strategy, model.manifest) if generates else (None, None)
    if not (whole and strategy.batch):
        yield Speculation(attached)
        return
    named = await disk.run(name, whole)
    async with outline(named, store, progress, None, NO_PROJECTOR) as small:
        with (
            closing(await backend.tokenizer(model)) as served,
            closing(await named.backend.tokenizer(small)) as tokenizer,
        ):
            own = DraftModel(named.id, named.backend, small, tokenizer)
            batch = hire(strategy.batch, strategy, served, own)
            yield Speculation(None if strategy.auto else attached, own, batch)


def _named(strategy: Strategy, manifest: Manifest) -> tuple[AttachedSpec | None, str | None]:
    """The model's attached drafter, and the REF of a whole model that is to draft for it."""
    attached, ref = attached_drafter(strategy, manifest), strategy.draft_model
    if ref and manifest.has_side_file and not attached:
        raise UsageError(
            f'{ref} is a side file of the kind {manifest.attached}. Use strategy = "auto".'
        )
    whole = None if manifest.has_side_file else ref
    if whole and not strategy.batch:
        raise UsageError(f"{ref} is no drafter's side file, and this strategy runs no other.")
    return attached, whole


async def _stored(backend: Backend, model: Model, sources: Sources) -> list[Record]:
    def suited(work: int) -> list[Record]:
        return drafters.candidates(model.manifest, work, sources.store.records)

    if not await disk.run(suited, model.manifest.size):
        return []
    # With experts, a token reads far less than all the weights.
    traits = await backend.assess(model, StageOptions(context=256, slots=1, width=16))
    return await disk.run(suited, sum(traits.work_bytes))


async def _draft_model(choice: str | Record, sources: Sources, progress: Progress) -> DraftModel:
    if isinstance(choice, str):
        weights = await sources.obtain(await sources.name(choice), None, progress)
    else:
        weights = await disk.run(sources.library.add, choice.id, choice)
    backend, model = await sources.without_layers(weights)
    return DraftModel(weights.model, backend, model, await backend.tokenizer(model))


def hire(
    spec: ProposerSpec | BatchSpec,
    strategy: Strategy,
    tokenizer: Tokenizer,
    draft_model: DraftStage | None = None,
) -> Hired:
    matches = isinstance(spec, ProposerSpec) and bool(spec.ngram)
    context = ProposerContext(
        tokenizer=tokenizer,
        ngram_min=strategy.ngram_min * matches,
        ngram_max=strategy.ngram_max * matches,
        history_scope=strategy.history_scope,
        draft_model=draft_model,
        encode=tokenizer.encode_now,
    )
    if isinstance(spec, BatchSpec):
        return Batched(spec.name, spec.create(context))
    return (Inline if spec.inline else Threaded)(spec.name, spec.create(context))


def bounds_for(strategy: Strategy) -> Bounds:
    usual = Bounds()
    least = strategy.verify_window_min_tokens or usual.least
    most = strategy.verify_window_max_tokens or max(usual.most, least)
    proposal = strategy.ngram_max_proposal_tokens or max(usual.proposal, most)
    return Bounds(
        least=least,
        most=most,
        depth=strategy.verify_window_pipeline_depth or usual.depth,
        proposal=proposal,
        extension=min(strategy.extension_max_tokens or proposal, proposal),
    )


def strategy_name(attached: AttachedSpec | None, hired: Sequence[Hired]) -> str:
    names = [each.name for each in hired]
    if attached:
        names.insert(0, f"native-{attached.name}" if names else attached.name)
    return "+".join(names) or "disabled"
