"""Commands that take away: a model or preset from a store, all that is unused, or a load."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from functools import partial
from pathlib import Path

from msgspec import Struct

from stagemesh.backend import Progress
from stagemesh.config.spelling import match, suggest
from stagemesh.errors import UsageError
from stagemesh.presets import LATEST, Preset, aliases, look_up
from stagemesh.runtime import disk
from stagemesh.runtime.managing.listing import files_of, from_peers, size_of
from stagemesh.runtime.managing.site import Errand, Running, Site
from stagemesh.runtime.weights.records import Record, own_files, paths_of

NOTE_BYTES = 64 << 10
"""A smaller file is not pruned: it may be what lets a REF start without the network."""
_IN_USE = "A node is computing with peers' weights from this store. Give that node's --url."


class Left(Struct, frozen=True):
    """A file outside the store, or the folder of several."""

    path: str
    files: int
    bytes: int


class Removed(Struct, frozen=True):
    id: str
    freed_bytes: int = 0
    left: tuple[Left, ...] = ()
    notes: tuple[str, ...] = ()


class Remove(Errand, frozen=True):
    model: str
    """An id, the REF that it was pulled by, or a preset's name."""
    path: str = ""
    """What that means as a path in the user's folder."""

    FOR_WORKERS = True

    async def run(self, site: Site, progress: Progress) -> Removed:
        given = site.node and look_up(self.model, site.node.status().presets)
        if given and not given.modified:
            raise UsageError(
                f"{given.name} is given by a node's settings. Take it out there, or unload "
                f"{given.model} if `mesh load` gave it."
            )
        match meant := await disk.run(_meant, self.model, self.path or self.model, site):
            case Preset():
                await disk.run(site.store.presets.remove, meant.name)
                return Removed(meant.name, notes=(f"It was a preset of {meant.model}.",))
            case Record():
                return await _remove_model(meant, site)
        if meant in site.served():
            raise UsageError(f"The mesh is serving {meant}. Run `mesh unload {meant}` first.")
        return Removed(meant, await disk.run(_remove_lent, meant, site))


def _meant(typed: str, path: str, site: Site) -> Record | Preset | str:
    """Text is the id of a model that peers have served."""
    store, backends = site.store, () if site.lent_only else site.plugins.backends
    records = {} if site.lent_only else {record.id: record for record in store.records}
    presets = {} if site.lent_only else {preset.name: preset for preset in store.presets}
    names, lent = (typed, typed.removesuffix(LATEST)), list(store.learnt)
    refs = {typed, *(backend.locate(path) for backend in backends)}
    for key in filter(None, (match(name, records) for name in names)):
        return records[key]
    preset = next(map(presets.get, filter(None, (match(name, presets) for name in names))), None)
    for record in records.values():
        # A preset's name may also be that of a file in the user's folder.
        if record.ref in refs and not (preset and Path(record.ref).is_absolute()):
            return record
    if preset:
        return preset
    spelt = [*names, *filter(None, (backend.identify(typed) for backend in backends))]
    for each in lent:
        if match(each.id, spelt) or each.ref in refs - {""}:
            return each.id
    known = {*records, *presets, *(each.id for each in lent)}
    place = "That store" if site.lent_only else store.folder
    raise UsageError(f"{place} has no model {typed}. {suggest(typed, known)}")


async def _unload_guest(model: str, node: Running) -> None:
    status = node.status()
    for each in status.models:
        if each.id == model and each.head_id in ("", status.node.id):
            if not each.on_request:
                raise UsageError(f"{status.node.name} serves {model}. Unload it first.")
            await node.unload(model)


async def _remove_model(record: Record, site: Site) -> Removed:
    """Presets are the whole mesh's, so they stay for as long as another owner may need them."""
    key, store, notes = record.id, site.store, []
    presets = [each for each in await disk.run(lambda: [*store.presets]) if each.model == key]
    names = [each.name for each in presets]
    if names and site.is_elsewhere(key):
        notes.append(f"Its presets stay, for other members that have it: {', '.join(names)}.")
        names = []
    elif others := sorted({*names} - {key, *aliases(presets).get(key, ())}):
        raise UsageError(f"These presets need {key}: {', '.join(others)}. Remove them first.")
    if site.node:
        await _unload_guest(key, site.node)
    served = site.served()

    def remove() -> Removed:
        before = store.size()
        for name in names:
            store.presets.remove(name)
        outside = store.forget(record, partial(files_of, site), _adapters(site))
        if key not in served:
            _remove_lent(key, site, insist=False)
        if any(store.owns(path) and path.exists() for path in own_files(record.model)):
            notes.append("Its weights stay in the store, since another model has them too.")
        return Removed(key, max(before - store.size(), 0), _by_folder(outside), tuple(notes))

    return await disk.run(remove)


def _remove_lent(model: str, site: Site, insist: bool = True) -> int:
    store = site.store
    before, sent = store.peer_bytes(), from_peers(store)
    hashes = {path.name for path in sent.pop(model, ())}
    hashes -= {path.name for paths in sent.values() for path in paths}
    if hashes and not _discard_peers(hashes, site):
        if insist:
            raise UsageError(_IN_USE)
        return 0
    for each in store.learnt:
        if each.id == model:
            store.learnt.remove(each.key)
    store.sweep_slice_hashes()
    return max(before - store.peer_bytes(), 0)


class Pruned(Struct, frozen=True):
    freed_bytes: int
    peer_bytes: int
    """Of those, the ones that peers had sent."""
    notes: tuple[str, ...]


class Prune(Errand, frozen=True):
    FOR_WORKERS = True

    async def run(self, site: Site, progress: Progress) -> Pruned:
        return await disk.run(_prune, site, site.served())


def _prune(site: Site, served: Collection[str]) -> Pruned:
    store, notes = site.store, []
    before, peers_before, sent = store.size(), store.peer_bytes(), from_peers(store)
    needed = {path.name for key in served for path in sent.get(key, ())}
    if (idle := store.peer_hashes() - needed) and not _discard_peers(idle, site):
        notes.append(_IN_USE)
    if kept := sorted(key for key in served if sent.get(key)):
        notes.append(f"The weights of {', '.join(kept)} stay, since the mesh is serving that.")
    store.drop_unfinished(peers_only=site.lent_only)
    if not site.lent_only:
        with store.unless_adding() as alone:
            for path in _unused(site) if alone else ():
                store.discard(path)
        if not alone:
            notes.append("A model is being fetched, so the store's own files were left.")
        notes += (
            f"{record.id} has lost its files. `mesh models remove` forgets it."
            for record in store.records
            if not record.present
        )
    freed = before - store.size(), peers_before - store.peer_bytes()
    return Pruned(max(freed[0], 0), max(freed[1], 0), tuple(notes))


def discard_fetched(ref: str, site: Site) -> None:
    """All that was fetched for it, and that no model or preset has."""
    site.store.discard_unused({*files_of(site, ref)} - _adapters(site), partial(files_of, site))


def _unused(site: Site) -> list[Path]:
    used = _adapters(site)
    for record in site.store.records:
        used.update(paths_of(record.model))
        for ref in (record.ref, *record.model.side_files.values()):
            used.update((Path(ref), *files_of(site, ref)))
    names = {path.name for path in used}  # the store may be reached by another path
    return [p for p in site.store.made() if p.name not in names and size_of([p]) > NOTE_BYTES]


def _adapters(site: Site) -> set[Path]:
    presets, models = (*site.store.presets, *site.settings.presets), site.settings.models
    lists = *(each.adapters for each in presets), *(each.lora for each in models)
    refs = {adapter.ref for adapters in lists for adapter in adapters}
    refs |= site.node.adapters() if site.node else set()
    return {path for ref in refs for path in (Path(ref), *files_of(site, ref))}


def _discard_peers(hashes: Collection[str], site: Site) -> bool:
    """False if another process may be computing with them."""
    if site.node:
        site.node.transfers.library.discard(hashes)
        return True
    with site.store.unless_lending() as alone:
        site.store.discard_peers(hashes if alone else ())
    return alone


def _by_folder(paths: Iterable[Path]) -> tuple[Left, ...]:
    folders = defaultdict[Path, list[Path]](list)
    for path in sorted(filter(Path.exists, paths), key=lambda each: len(each.parts)):
        folders[next((p for p in path.parents if p in folders), path.parent)].append(path)
    return tuple(
        Left(str(folder if files[1:] else files[0]), len(files), size_of(files))
        for folder, files in folders.items()
    )


class Unloaded(Struct, frozen=True):
    id: str


class Unload(Errand, frozen=True):
    model: str

    async def run(self, site: Site, progress: Progress) -> Unloaded:
        assert site.node
        await site.node.unload(self.model)
        return Unloaded(self.model)
