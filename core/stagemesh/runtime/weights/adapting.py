"""An adapter as a source of blobs. The store keeps no record of it: each head reads it anew."""

from collections.abc import Iterable
from functools import partial

from msgspec.structs import replace

from stagemesh.backend import Backend, Manifest, Model, Progress, Store
from stagemesh.runtime import disk
from stagemesh.runtime.weights.records import Record, paths_of
from stagemesh.runtime.weights.stamps import stamp


async def read_adapter(
    backend: Backend, model: Model, ref: str, store: Store, progress: Progress
) -> Record:
    """Its id is its key, which depends on its contents alone."""
    own = await backend.read_adapter(model, ref, store, progress)
    return await disk.run_long(partial(keyed, ref, own), progress)


def joined(model: Model, adapters: Iterable[Record]) -> Model:
    """The model with their blobs too."""
    blobs, extents = [*model.manifest.blobs], dict(model.extents)
    for _, own in sorted({each.id: each.model for each in adapters}.items()):
        blobs += own.manifest.blobs
        extents |= own.extents
    return replace(model, manifest=replace(model.manifest, blobs=tuple(blobs)), extents=extents)


def keyed(ref: str, own: Model, progress: Progress) -> Record:
    """Hashes an adapter's blobs, and names them for its key. It blocks."""
    stamps = {str(path): found for path in paths_of(own) if (found := stamp(path))}
    own = Record("", ref, own, stamps).hashed(progress).model
    key = str(own.manifest.sha256)[:32]
    blobs = (replace(b, name=f"{Manifest.ADAPTERS}{key}/{b.name}") for b in own.manifest.blobs)
    return Record(key, ref, Model(replace(own.manifest, blobs=tuple(blobs)), own.extents), stamps)
