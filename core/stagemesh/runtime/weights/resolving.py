"""Turns a REF into a record in the store. A large model is hashed only once that is needed."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial

import structlog
from anyio import to_thread
from msgspec.structs import replace

from stagemesh.backend import Backend, Model, Progress, Store
from stagemesh.config.settings import NO_PROJECTOR, Strategy
from stagemesh.errors import MeshError, UsageError
from stagemesh.runtime.weights.hashing import CHECKING, digests, true_hashes, with_hashes
from stagemesh.runtime.weights.records import Record, paths_of
from stagemesh.runtime.weights.stamps import stamp
from stagemesh.runtime.weights.store import ModelStore

HASHED_AT_ONCE = 64 << 20
"""With no more bytes than this left to hash, waiting would save nothing."""

log = structlog.get_logger()


async def resolve(
    backend: Backend,
    ref: str,
    store: ModelStore,
    progress: Progress,
    strategy: Strategy | None = None,
    mmproj: str | None = None,
) -> Record:
    """With its projector, and the side file that `strategy` drafts with, if there are any."""
    model_id = backend.identify(ref) or ref
    if earlier := store.records.get(model_id):
        await _discard_damaged(earlier, store, progress)
    model = await backend.resolve(ref, store, progress)
    model = await _with_projector(backend, model, mmproj, store, progress)
    if strategy and hasattr(backend, "attach") and model.manifest.purpose == "generate":
        model = await _with_drafter(
            backend, model, strategy, partial(backend.attach, model, store=store, progress=progress)
        )
    stamps = {str(path): found for path in paths_of(model) if (found := stamp(path))}
    if not model.manifest.hashed:
        known = _known_hashes(model, earlier) if earlier else {}
        if sum(b.size for b in model.manifest.blobs if b.sha256 not in known) <= HASHED_AT_ONCE:
            model = with_hashes(model, await true_hashes(model, lambda *_: None, known))
    for path, then in earlier.stamps.items() if earlier else ():
        if stamps.get(path, then).written_ns != then.written_ns and not store.owns(path):
            log.warning("weights have changed since their last use, and count as new", path=path)
    return store.records.put(Record(model_id, ref, model, stamps))


@asynccontextmanager
async def outline(
    backend: Backend, ref: str, store: Store, progress: Progress, mmproj: str | None
) -> AsyncIterator[Model]:
    """Enough of a model and its projector to plan with, for as little download as may be."""
    async with AsyncExitStack() as stack:
        if hasattr(backend, "outline"):
            model = await stack.enter_async_context(backend.outline(ref, store, progress))
        else:
            model = await backend.resolve(ref, store, progress)
        yield await _with_projector(backend, model, mmproj, store, progress, whole=False)


async def _with_projector(
    backend: Backend,
    model: Model,
    named: str | None,
    store: Store,
    progress: Progress,
    whole: bool = True,
) -> Model:
    """One that nobody asked for must not cost the model."""
    if named == NO_PROJECTOR or not (ref := named or model.side_files.get("mmproj")):
        return model
    try:
        if model.manifest.purpose != "generate":
            raise UsageError(f"{ref} is of no use: only a model that generates takes images.")
        if not hasattr(backend, "attach_projector"):
            raise UsageError(f"The {backend.name} backend takes no images. Leave out --mmproj.")
        attach = backend.attach_projector
        attach = attach if whole else getattr(backend, "outline_projector", attach)
        attached: Model = await attach(model, ref, store, progress)
    except MeshError as error:
        if named:
            raise
        log.warning("the model will read only text", reason=str(error))
        return model
    return attached


async def _with_drafter(
    backend: Backend,
    model: Model,
    strategy: Strategy,
    attach: Callable[[str], Awaitable[Model | None]],
) -> Model:
    """The one that was named or else, unless its own MTP head will do, the best beside it."""
    if named := strategy.draft_model:
        return (await attach(named) if backend.identify(named) else None) or model
    kinds = [spec.native_kind for spec in strategy.attached]
    if model.manifest.mtp and "mtp" in kinds:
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


async def hashed(record: Record, store: ModelStore, progress: Progress) -> Record:
    if record.model.manifest.hashed:
        return record
    model = with_hashes(record.model, await true_hashes(record.model, progress))
    for path in record.changed():
        raise UsageError(f"{path} changed while it was being hashed. Try again once it is whole.")
    return store.records.put(replace(record, model=model))


async def _discard_damaged(record: Record, store: ModelStore, progress: Progress) -> None:
    """Of the store's own files, so that the backend makes them again."""
    manifest, extents = record.model.manifest, record.model.extents
    for path in filter(store.owns, paths_of(record.model)):
        if store.seals.get(path):
            if not store.seals.holds(path):
                await to_thread.run_sync(store.intact, path, abandon_on_cancel=True)
        elif manifest.hashed and stamp(path) not in (None, record.stamps.get(str(path))):
            # Version 0.1 made it, and kept only its blobs' hashes.
            parts = [(b, e) for b in manifest.blobs if (e := extents[b.sha256]).path == str(path)]
            found = await digests(parts, CHECKING, progress)
            if any(claimed != actual for claimed, actual in found.items()):
                store.discard_damaged(path)


def _known_hashes(model: Model, earlier: Record) -> dict[str, str]:
    """Those of the blobs whose files are as they were when they were hashed."""
    if not earlier.model.manifest.hashed:
        return {}
    unchanged = earlier.stamps.keys() - earlier.changed()
    was = {(blob.name, blob.size): blob.sha256 for blob in earlier.model.manifest.blobs}
    return {
        blob.sha256: was[blob.name, blob.size]
        for blob in model.manifest.blobs
        if model.extents[blob.sha256].path in unchanged and (blob.name, blob.size) in was
    }
