"""Turns a REF into a record in the store. A large model is hashed only once that is needed."""

import structlog
from msgspec.structs import replace

from stagemesh.backend import Backend, Model, Progress
from stagemesh.errors import UsageError
from stagemesh.runtime.weights.hashing import true_hashes, with_hashes
from stagemesh.runtime.weights.records import Record, paths_of
from stagemesh.runtime.weights.stamps import stamp
from stagemesh.runtime.weights.store import ModelStore

HASHED_AT_ONCE = 64 << 20
"""With no more bytes than this left to hash, waiting would save nothing."""

log = structlog.get_logger()


async def resolve(backend: Backend, ref: str, store: ModelStore, progress: Progress) -> Record:
    model_id = backend.identify(ref) or ref
    model = await backend.resolve(ref, store, progress)
    stamps = {str(path): found for path in paths_of(model) if (found := stamp(path))}
    earlier = store.records.get(model_id)
    if not model.manifest.hashed:
        known = _known_hashes(model, earlier) if earlier else {}
        if sum(b.size for b in model.manifest.blobs if b.sha256 not in known) <= HASHED_AT_ONCE:
            model = with_hashes(model, await true_hashes(model, lambda *_: None, known))
    for path, then in earlier.stamps.items() if earlier else ():
        if stamps.get(path, then).written_ns != then.written_ns and not store.owns(path):
            log.warning("weights have changed since their last use, and count as new", path=path)
    return store.records.put(Record(model_id, ref, model, stamps))


async def hashed(record: Record, store: ModelStore, progress: Progress) -> Record:
    if record.model.manifest.hashed:
        return record
    model = with_hashes(record.model, await true_hashes(record.model, progress))
    for path in record.changed():
        raise UsageError(f"{path} changed while it was being hashed. Try again once it is whole.")
    return store.records.put(replace(record, model=model))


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
