"""Turns a REF into a record for the store. A large model is hashed only once that is needed."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path

import structlog
from msgspec.structs import replace

from stagemesh.backend import Backend, Model, Progress, StandIn
from stagemesh.config.settings import NO_PROJECTOR, Strategy
from stagemesh.config.spelling import match
from stagemesh.errors import MeshError, UsageError
from stagemesh.runtime import disk
from stagemesh.runtime.weights import naming
from stagemesh.runtime.weights.hashing import CHECKING, digests, true_hashes, with_hashes
from stagemesh.runtime.weights.naming import Named
from stagemesh.runtime.weights.records import Record, paths_of
from stagemesh.runtime.weights.stamps import stamp
from stagemesh.runtime.weights.store import ModelStore

HASHED_AT_ONCE = 64 << 20
"""With no more bytes than this left to hash, waiting would save nothing."""

log = structlog.get_logger()


async def pull(
    named: Named,
    store: ModelStore,
    progress: Progress,
    mmproj: str | None = None,
    claim: Callable[[Record, ModelStore, Progress], Record] = naming.claim,
) -> Record:
    """Put it into the store under its id, which must not mean other weights."""
    await disk.run(naming.check_free, named, store)
    async with disk.within(store.adding()):
        record = await resolve(named, store, progress, None, mmproj)
        return await disk.run_long(partial(claim, record, store), progress)


async def resolve(
    named: Named,
    store: ModelStore,
    progress: Progress,
    strategy: Strategy | None = None,
    mmproj: str | None = None,
) -> Record:
    """With its projector, and the side file that `strategy` drafts with, if there are any."""
    backend = named.backend
    if earlier := await disk.run(naming.record_of, named, store):
        await disk.run_long(partial(_discard_damaged, earlier, store), progress)
    model = await backend.resolve(named.ref, store, progress)
    if (
        earlier and earlier.ref == named.ref and await disk.run(store.owns, named.ref)
    ):  # an import that has lost its folder
        model = replace(model, side_files=earlier.model.side_files)
    attach = partial(backend.attach_projector, model, store=store, progress=progress)
    model = await _with_projector(model, mmproj, attach)
    drafter = partial(backend.attach, model, store=store, progress=progress)
    model = await _with_drafter(backend, store, model, strategy, drafter)
    return await disk.run(_record, named, model, earlier, store)


def _may_be_a_side_file(ref: str, backend: Backend, store: ModelStore) -> bool:
    """A stored model's name may look like a REF, which must then not be fetched."""
    stored = match(ref, (record.id for record in store.records)) or store.presets.get(ref)
    return not stored and backend.identify(ref) is not None


def _record(named: Named, model: Model, earlier: Record | None, store: ModelStore) -> Record:
    stamps = {str(path): found for path in paths_of(model) if (found := stamp(path))}
    name = model.manifest.sha256_without(model.manifest.ATTACHED)
    if not model.manifest.hashed:
        known = _known_hashes(model, earlier) if earlier else {}
        if sum(b.size for b in model.manifest.blobs if b.sha256 not in known) <= HASHED_AT_ONCE:
            model = with_hashes(model, true_hashes(model, lambda *_: None, known))
    for path, then in earlier.stamps.items() if earlier else ():
        if stamps.get(path, then).written_ns != then.written_ns and not store.owns(path):
            log.warning("weights have changed since their last use, and count as new", path=path)
    return Record(named.id, named.ref, model, stamps, name if isinstance(name, StandIn) else None)


@asynccontextmanager
async def outline(
    named: Named,
    store: ModelStore,
    progress: Progress,
    strategy: Strategy | None,
    mmproj: str | None,
) -> AsyncIterator[Model]:
    """Enough of a model and its side files to plan with, for as little download as may be."""
    backend = named.backend
    async with backend.outline(named.ref, store, progress) as bare:
        attach = partial(backend.outline_projector, bare, store=store, progress=progress)
        model = await _with_projector(bare, mmproj, attach)
        drafter = partial(backend.outline_drafter, model, store=store, progress=progress)
        yield await _with_drafter(backend, store, model, strategy, drafter)


async def _with_projector(
    model: Model, named: str | None, attach: Callable[[str], Awaitable[Model]]
) -> Model:
    """One that nobody asked for must not cost the model."""
    if named == NO_PROJECTOR or not (ref := named or model.side_files.get("mmproj")):
        return model
    try:
        if model.manifest.purpose != "generate":
            raise UsageError(f"{ref} is of no use: only a model that generates takes images.")
        return await attach(ref)
    except MeshError as error:
        if named:
            raise
        log.warning("the model will read only text", reason=str(error))
        return model


async def _with_drafter(
    backend: Backend,
    store: ModelStore,
    model: Model,
    strategy: Strategy | None,
    attach: Callable[[str], Awaitable[Model | None]],
) -> Model:
    """The one that was named or else, unless its own MTP head will do, the best beside it."""
    if not strategy or model.manifest.purpose != "generate":
        return model
    if named := strategy.draft_model:
        unknown = await disk.run(_may_be_a_side_file, named, backend, store)
        return (await attach(named) if unknown else None) or model
    kinds = [spec.name for spec in strategy.attached]
    if model.manifest.attached in kinds:
        return model
    for ref in filter(None, map(model.side_files.get, kinds)):
        try:
            if attached := await attach(ref):
                log.info("drafting with a side file", ref=ref)
                return attached
        except MeshError as error:
            if not strategy.auto:
                raise
            log.warning("a side file is left out", reason=str(error))
    return model


def _discard_damaged(record: Record, store: ModelStore, progress: Progress) -> None:
    """Of the store's own files, so that the backend makes them again."""
    manifest, extents = record.model.manifest, record.model.extents
    for path in filter(store.owns, paths_of(record.model)):
        if store.seals.get(path):
            store.intact(path)
        elif manifest.hashed and stamp(path) not in (None, record.stamps.get(str(path))):
            # Version 0.1 made it, and kept only its blobs' hashes.
            parts = [(b, e) for b in manifest.blobs if (e := extents[b.sha256]).path == str(path)]
            found = digests(parts, CHECKING, progress)
            if any(claimed != actual for claimed, actual in found.items()):
                store.discard_damaged(path)


def _known_hashes(model: Model, earlier: Record) -> dict[str, str]:
    """Those of the blobs whose files are as they were when they were hashed."""
    if not earlier.model.manifest.hashed:
        return {}
    before = {Path(path).resolve() for path in earlier.stamps.keys() - earlier.changed()}
    unchanged = {str(path) for path in paths_of(model) if path.resolve() in before}
    was = {(blob.name, blob.size): blob.sha256 for blob in earlier.model.manifest.blobs}
    return {
        blob.sha256: was[blob.name, blob.size]
        for blob in model.manifest.blobs
        if model.extents[blob.sha256].path in unchanged and (blob.name, blob.size) in was
    }
