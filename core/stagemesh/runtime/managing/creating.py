"""The command that stores a preset."""

import hashlib
import re
from functools import partial
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from stagemesh.backend import Progress
from stagemesh.callers import Role
from stagemesh.errors import UsageError
from stagemesh.presets import Preset, look_up, plain
from stagemesh.requests import Adapter
from stagemesh.runtime import disk
from stagemesh.runtime.managing.adding import Pull
from stagemesh.runtime.managing.site import Errand, Site
from stagemesh.runtime.weights import naming
from stagemesh.runtime.weights.records import Record, own_files
from stagemesh.runtime.weights.store import ModelStore


class Created(Struct, frozen=True):
    preset: Preset
    notes: tuple[str, ...]


class Create(Errand, frozen=True):
    preset: Preset
    """Its `model` is the name of a model or preset, which it starts as a copy of, or a REF."""
    file_name: str = ""
    """What the REF was called, if it is an upload."""

    async def run(self, site: Site, progress: Progress) -> Created:
        own, notes = self.preset.checked(), tuple[str, ...]()
        if site.node:
            if (role := site.node.status().node.role) is not Role.OWNER:
                raise UsageError(f"This node is a {role}, so it keeps no presets. Ask an owner.")
            await site.node.refresh()
        known = await _known(site)
        taken = look_up(own.name, known)
        if taken and not taken.modified and taken != Preset(name=taken.model, model=taken.model):
            raise UsageError(f"{taken.name} is given by a node's settings. Change it there.")
        if not (base := look_up(own.model, known)):
            name, notes = await self._fetch(site, known, progress)
            base = look_up(name, await _known(site))
            assert base
        if taken and taken.name == taken.model != base.model:
            raise UsageError(
                f"{taken.name} is another model's name. Choose another, or first run "
                f"`mesh models remove {taken.name}`."
            )
        adapters = [await _checked(each, base.model, site, progress) for each in own.adapters]
        if adapters and site.node and site.is_elsewhere(base.model):
            notes += (f"Each node that heads {base.model} needs the adapter, at the same path.",)
        name = base.model if base.model.casefold() == own.name.casefold() else own.name
        preset = replace(own, name=name, adapters=tuple(adapters)).over(base).checked()
        return Created(await disk.run(site.store.presets.put, preset), notes)

    async def _fetch(
        self, site: Site, known: list[Preset], progress: Progress
    ) -> tuple[str, tuple[str, ...]]:
        """The name of the REF's weights, which are stored once, whatever their files are called."""
        store, ref = site.store, self.preset.model
        named = await disk.run(naming.named, ref, site.plugins, store)
        for record in await disk.run(_whole, store):
            if record.ref == named.ref:
                return record.id, ()
        if not named.is_path:
            pulled = await Pull(ref).run(site, progress)
            return pulled.name, pulled.notes
        name = Path(self.file_name).name.removesuffix(".gguf").strip() or named.id
        if re.fullmatch("sha256-[0-9a-f]{64}", name):  # one of Ollama's blobs
            name = f"{self.preset.checked().name}-base"
        if look_up(name, known):
            name += "-" + hashlib.sha256(named.ref.encode()).hexdigest()[:6]
        pulled = await Pull(ref, name).run(site, progress)
        return await disk.run_long(partial(_once, pulled.id, store), progress), pulled.notes


async def _known(site: Site) -> list[Preset]:
    """Every name that it may start from. As for a request, the first of each counts."""
    store, status = site.store, site.node.status() if site.node else None

    def read() -> list[Preset]:
        models = site.settings.models
        given = [Preset(name=name, model=each.model) for each in models for name in each.alias]
        presets = [
            replace(naming.configured(each, site.plugins, store), modified=0)
            for each in ([] if status else [*given, *site.settings.presets])
        ]
        presets += store.presets
        return [*presets, *(plain(record.id, presets) for record in store.records)]

    return [*(status.names().values() if status else ()), *await disk.run(read)]


async def _checked(adapter: Adapter, model: str, site: Site, progress: Progress) -> Adapter:
    """It is tried on the model if that is here. Otherwise the model's head will."""
    if record := next((r for r in await disk.run(_whole, site.store) if r.id == model), None):
        backend = site.plugins.backend_named(record.model.manifest.backend)
        ref = await disk.run(backend.locate, adapter.ref)
        await backend.read_adapter(record.model, ref, site.store, progress)
        return replace(adapter, ref=ref)
    return await disk.run(_located, adapter, site)


def _located(adapter: Adapter, site: Site) -> Adapter:
    ref = site.plugins.backend_for(adapter.ref).locate(adapter.ref)
    if Path(ref).is_absolute() and not Path(ref).is_file():
        raise UsageError(f"The adapter {ref} is not a file. Name its GGUF file.")
    return replace(adapter, ref=ref)


def _whole(store: ModelStore) -> list[Record]:
    return [each for each in store.records if each.present and not each.changed()]


def _once(key: str, store: ModelStore, progress: Progress) -> str:
    """That record's id or, if the store had the same weights already, theirs."""

    def size(record: Record) -> int:
        return sum(path.stat().st_size for path in own_files(record.model))

    new = store.records.get(key)
    for other in _whole(store):
        if new and other.id != key and size(other) == size(new):
            hashed = store.records.put(other.hashed(progress))
            if hashed.model.manifest.bare_sha256 == new.model.manifest.bare_sha256:
                store.forget(new)
                return other.id
    return key
