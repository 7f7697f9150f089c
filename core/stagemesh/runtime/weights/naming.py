"""A name in the store means one set of weights. All of it blocks."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import structlog
from msgspec.structs import replace

from stagemesh.backend import Backend, Progress
from stagemesh.config.installed import Plugins
from stagemesh.config.spelling import match
from stagemesh.errors import UsageError
from stagemesh.presets import LATEST, Preset
from stagemesh.runtime.peers.state import Order
from stagemesh.runtime.weights.records import Record, own_files
from stagemesh.runtime.weights.store import ModelStore

log = structlog.get_logger()


class Named(NamedTuple):
    """A model as it was asked for."""

    id: str
    ref: str
    backend: Backend

    @property
    def is_path(self) -> bool:
        return Path(self.ref).is_absolute()


def named(typed: str, plugins: Plugins, store: ModelStore, name: str = "") -> Named:
    """A stored model's id or preset, or else a REF. It is to be known by `name`, if given."""
    records = {record.id: record for record in store.records}
    for each in dict.fromkeys((typed, typed.removesuffix(LATEST))):
        preset = store.presets.get(each)
        if key := match(each, records) or (preset and match(preset.model, records)):
            backend = plugins.backend_named(records[key].model.manifest.backend)
            return Named(name or key, records[key].ref, backend)
    backend = plugins.backend_for(typed)
    ref, name = backend.locate(typed), name or backend.identify(typed) or typed
    if (earlier := records.get(name)) and backend.locate(earlier.ref) == ref:
        ref = earlier.ref  # the spelling under which the backend has kept it
    return Named(name, ref, backend)


def configured(preset: Preset, plugins: Plugins, store: ModelStore) -> Preset:
    """With its model's id. That of a model which only a peer has is taken as it is."""
    if base := store.presets.get(preset.model.removesuffix(LATEST)):
        return preset.over(base)
    with suppress(UsageError):
        return replace(preset, model=named(preset.model, plugins, store).id)
    return preset


def ordered(order: Order, plugins: Plugins, store: ModelStore) -> Named:
    """What a load meant. Of a relative path, only the store knows where it led."""
    ref = order.model
    plain = order.located or "://" in ref or Path(ref).is_absolute() or store.find(ref)
    if plain or not store.records.get(order.id):
        return Named(order.id, ref, plugins.backend_for(ref))
    return named(order.id, plugins, store)


def record_of(model: Named, store: ModelStore) -> Record | None:
    """What the store has of that source or else, since a link may lead there, of that name."""
    near = (each for each in store.records if each.ref == model.ref or each.id == model.id)
    return max(near, key=lambda each: (each.ref == model.ref, each.id == model.id), default=None)


def check_free(model: Named, store: ModelStore) -> None:
    """Before a download. A file may turn out to hold the same weights, and is quick to read."""
    if not model.is_path and (holder := store.records.get(model.id)) and holder.ref != model.ref:
        raise _taken(holder)


def claim(record: Record, store: ModelStore, progress: Progress) -> Record:
    """Store it under its id, or refuse if that means other weights."""
    holder = store.records.get(record.id)
    if holder and holder.ref != record.ref:
        manifests = holder.model.manifest, record.model.manifest
        if manifests[0].hashed and manifests[0].size == manifests[1].size:
            record = record.hashed(progress)
        if not _same_weights(holder, record):
            raise _taken(holder)
        if holder.present and not holder.changed():
            return holder
    return store.keep(record)


def remember(record: Record, store: ModelStore) -> Record:
    """For a model that is served by its REF. If its id is taken, the store gives it another."""
    holder = store.records.get(record.id)
    if holder and (holder.ref == record.ref or _same_weights(holder, record)):
        kept = holder.ref != record.ref and holder.present and not holder.changed()
        return record if kept else store.keep(record)
    if known := [other.id for other in store.records if other.ref == record.ref]:
        record = replace(record, id=known[0])
    elif holder:
        mark = hashlib.sha256(os.fsencode(record.ref)).hexdigest()[:6]
        record = replace(record, id=f"{record.id}-{mark}")
        log.warning(f"The store's {holder.id} is another model, so it keeps this as {record.id}.")
    return store.keep(record)


def _same_weights(earlier: Record, record: Record) -> bool:
    if earlier.model.manifest.bare_sha256 == record.model.manifest.bare_sha256:
        return True
    with suppress(OSError, ValueError):
        pairs = zip(own_files(earlier.model), own_files(record.model), strict=True)
        return all(one.samefile(other) for one, other in pairs)
    return False


def _taken(holder: Record) -> UsageError:
    where = f", from {holder.ref}" if Path(holder.ref).is_absolute() else ""
    return UsageError(
        f"The store has another model named {holder.id}{where}. Pull this one with --name NAME, "
        f"or first run `mesh models remove {holder.id}`."
    )
