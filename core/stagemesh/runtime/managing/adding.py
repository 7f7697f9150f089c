"""Commands that add to a store: a pull, and the import of other programs' models."""

import re
from pathlib import Path

from msgspec import Struct
from msgspec.structs import asdict, replace

from stagemesh.backend import Found, Progress
from stagemesh.config.settings import NO_PROJECTOR
from stagemesh.errors import MeshError, UsageError
from stagemesh.presets import ANY, LATEST, plain
from stagemesh.runtime import disk
from stagemesh.runtime.managing.listing import Summary, summary
from stagemesh.runtime.managing.removing import discard_fetched
from stagemesh.runtime.managing.site import Errand, Site
from stagemesh.runtime.weights import naming, resolving
from stagemesh.runtime.weights.naming import Named
from stagemesh.runtime.weights.records import Record, own_files
from stagemesh.runtime.weights.store import ModelStore


class Pulled(Summary, frozen=True):
    name: str
    """To ask for it by. It is a preset's if the store had these weights under another id."""
    notes: tuple[str, ...]


class Pull(Errand, frozen=True):
    ref: str
    name: str | None = None

    async def run(self, site: Site, progress: Progress) -> Pulled:
        store, name = site.store, self.name
        if name is not None and not _is_a_name(name):
            raise UsageError(
                f"--name is {name!r}, but must be text with no space around it, and not *."
            )
        named = await disk.run(naming.named, self.ref, site.plugins, store, name or "")
        record, notes = await _pull(named, None, site, progress)
        if record.ref != named.ref:
            await disk.run(discard_fetched, named.ref, site)
        record = await disk.run(store.records.put, await disk.run_long(record.hashed, progress))
        if not name and not named.is_path and re.match(r"[^:/]+/", self.ref):
            await disk.run(_answer_to, self.ref.removesuffix(LATEST), named.id, record, store)
        return Pulled(**asdict(await disk.run(summary, record)), name=named.id, notes=notes)


class Taken(Struct, frozen=True):
    name: str
    source: str
    ref: str
    model: str = ""
    """The id of its weights."""
    weight_bytes: int = 0
    parts: tuple[str, ...] = ()
    """What came with them."""
    notes: tuple[str, ...] = ()
    problem: str = ""


class Imported(Struct, frozen=True):
    imported: list[Taken]
    skipped: list[Taken]


class Import(Errand, frozen=True):
    folder: str | None = None

    async def run(self, site: Site, progress: Progress) -> Imported:
        folder = await disk.run(_folder, self.folder) if self.folder is not None else None
        all_taken = []
        for backend in site.plugins.backends:
            for found in await disk.run(backend.find, folder, site.store, abandon=True):
                named = Named(found.preset.name, found.ref, backend)
                taken = Taken(_text(named.id), found.source, _text(found.ref))
                try:
                    all_taken.append(await _take(found, named, taken, site, progress))
                except MeshError as error:
                    all_taken.append(replace(taken, problem=_text(str(error))))
        return Imported(
            [each for each in all_taken if not each.problem],
            [each for each in all_taken if each.problem],
        )


async def _take(found: Found, named: Named, taken: Taken, site: Site, progress: Progress) -> Taken:
    """It is hashed only once that is needed, so a large library is not read."""
    store = site.store
    if not _is_a_name(named.id) or taken.ref != found.ref:
        raise UsageError("Its name or path has a character that cannot be stored. Rename it.")
    notes = found.notes
    if not found.problem:
        record, notes = await _pull(named, found, site, progress)
    elif (
        converted := await disk.run(naming.record_of, named, store)
    ) and converted.ref == found.ref:
        record = converted
    else:
        raise UsageError(found.problem)
    preset, manifest = found.preset, record.model.manifest
    if "mmproj" in record.model.side_files and not manifest.projector:
        notes += ("The projector is not used, so it reads only text.",)
    parts = {
        "projector": manifest.projector,
        "adapter": preset.adapters,
        "system prompt": preset.system,
        "messages": preset.messages,
        "parameters": preset.parameters,
    }
    had = tuple(name for name, part in parts.items() if part)
    return replace(taken, model=record.id, weight_bytes=manifest.size, parts=had, notes=notes)


async def _pull(
    named: Named, found: Found | None, site: Site, progress: Progress
) -> tuple[Record, tuple[str, ...]]:
    """With the notes on what came with it."""
    notes: list[str] = []

    def claim(record: Record, store: ModelStore, progress: Progress) -> Record:
        if not (described := found or named.backend.published(named.ref, store)):
            return naming.claim(record, store, progress)
        record, said = _adopt(described, record, store, progress)
        notes.extend(said)
        return record

    mmproj = NO_PROJECTOR if site.settings.defaults.mmproj == NO_PROJECTOR else None
    return await resolving.pull(named, site.store, progress, mmproj, claim), tuple(notes)


def _adopt(
    found: Found, record: Record, store: ModelStore, progress: Progress
) -> tuple[Record, tuple[str, ...]]:
    """One file is one model, however many names it has. A preset that is here already stays."""
    name, holder = record.id, store.records.get(record.id)
    if holder and not holder.present and Path(holder.ref).parent == Path(record.ref).parent:
        store.records.remove(name)  # its program has replaced the file with a newer one
        holder = None
    twins = (each for each in store.records if _will_do(each, record))
    twin = None if holder else next(twins, None)
    preset = replace(found.preset, name=name, model=twin.id if twin else name)
    if (kept := store.presets.get(name)) and kept.model != preset.model:
        raise UsageError(
            f"{kept.name} is already a preset of {kept.model}. "
            f"To replace it, first run `mesh models remove {kept.name}`."
        )
    if twin and twin.ref == record.ref:  # which may have gained a projector
        record = store.keep(replace(record, id=twin.id))
    else:
        record = twin or naming.claim(record, store, progress)
    if kept and not kept.does_as(preset):
        note = "It keeps the other settings that it has here. Remove it first to take these."
        return record, (*found.notes, note)
    if twin or not preset.changes_nothing:
        store.presets.put(preset)
    return record, found.notes


def _answer_to(typed: str, name: str, record: Record, store: ModelStore) -> None:
    """Such as `hf.co/org/repo`, whose id is `org/repo`."""
    ids = {each.id.casefold() for each in store.records}
    if _is_a_name(typed) and typed.casefold() not in ids and not store.presets.get(typed):
        preset = store.presets.get(name) or plain(record.id, ())
        store.presets.put(replace(preset, name=typed))


def _will_do(stored: Record, record: Record) -> bool:
    one, other = ([path.resolve() for path in own_files(each.model)] for each in (stored, record))
    blind = record.model.manifest.projector and not stored.model.manifest.projector
    return one == other and (stored.ref == record.ref or not blind)


def _text(path: str) -> str:
    """A file's name need not be UTF-8."""
    return path.encode(errors="replace").decode()


def _is_a_name(name: str) -> bool:
    return name.strip() == name != "" and name.isprintable() and name != ANY


def _folder(typed: str) -> Path:
    try:
        next((folder := Path(typed).expanduser().absolute()).iterdir(), None)
    except NotADirectoryError:
        raise UsageError(f"{typed} is not a folder. Take one file with `mesh pull`.") from None
    except (OSError, RuntimeError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise UsageError(f"The folder {typed} cannot be read: {cause}.") from error
    return folder
