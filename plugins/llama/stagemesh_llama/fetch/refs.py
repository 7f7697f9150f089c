"""How each kind of REF becomes GGUF files on this machine."""

from contextlib import suppress
from pathlib import Path

from stagemesh import Found, Progress, Store, UsageError
from stagemesh_llama.fetch import files, notes, ollama, shelves
from stagemesh_llama.fetch.importer import PROJECTOR, Folder, has_projector, import_checkpoint
from stagemesh_llama.fetch.naming import Local, Registered, Source, identify, label, locate, parse
from stagemesh_llama.stage.manifest import kept_files

__all__ = ["fetch", "held", "identify", "locate", "meant", "side_files"]


def meant(ref: str, store: Store) -> Source | None:
    """A REF that was fetched keeps its meaning, whatever the working folder holds."""
    return parse(ref, lambda _: False) if notes.stored(ref, store) else parse(ref)


def fetch(ref: str, store: Store, progress: Progress) -> list[Path]:
    """The model's GGUF files in shard order. Once fetched, a REF needs the network no more."""
    try:
        source = meant(ref, store)
        if source is None:
            raise UsageError(
                f"{label(ref)!r} names no model. Give a GGUF file, a safetensors folder, org/repo, "
                "org/repo:QUANT, org/repo/file.gguf, Ollama's NAME:TAG or an http(s) URL."
            )
        if isinstance(source, Local):
            return _ggufs(source) or [
                import_checkpoint(Folder(source.path), source.quant, store, progress)
            ]
        earlier = notes.read(ref, store)
        note = earlier and earlier.checked(store, progress)
        if isinstance(source, Registered):
            from stagemesh_llama.fetch import registry

            note = registry.pull(source, earlier, store, progress)
        elif not note or note.partial or note.outdated:
            from stagemesh_llama.fetch.pulling import pull  # the hub's client is slow to import

            note = pull(source, earlier, note, store, progress)
        notes.write(ref, note, store)
        return note.paths
    except OSError as error:
        raise UsageError(f"{error.filename or label(ref)}: {error.strerror or error}.") from error


def is_unproven(ref: str, store: Store) -> bool:
    """Whether its start should be tried before all of it is downloaded."""
    return isinstance(meant(ref, store), Registered) and not notes.read(ref, store)


def refusal(ref: str) -> str:
    """How to begin saying that llama.cpp cannot read a model."""
    if not (isinstance(parse(ref, lambda _: False), Registered) or "/blobs/sha256-" in ref):
        return f"Cannot use {label(ref)}"
    return (
        f"Cannot use {label(ref)}. Ollama writes some models in a layout of its own, so pull a "
        "GGUF of it from the hub. The cause"
    )


def published(ref: str, store: Store) -> Found | None:
    """What came with a model that was pulled from a registry."""
    if not (
        isinstance(source := meant(ref, store), Registered) and (note := notes.read(ref, store))
    ):
        return None
    paths = {key: Path(file.path) for key, file in note.sources.items()}
    manifest = ollama.read_manifest(paths[notes.MANIFEST], source.id)
    preset, unused = ollama.preset_of(source.id, manifest, lambda layer: paths[layer.sha256])
    return Found(ref=ref, preset=preset, source=shelves.OLLAMA, notes=unused)


def find(folder: Path | None, store: Store) -> list[Found]:
    """The store is told of each projector that would not be found beside its model."""
    found = shelves.search(folder)
    for each in reversed(found):  # of the names for one file, the first decides
        if each.projector:
            note = notes.Note({"": notes.File(each.ref)}, side_files={"mmproj": each.projector})
            notes.write(each.ref, note, store)
    return [*found]


def held(ref: str, store: Store) -> list[Path]:
    """Every file that was fetched or made for a REF, or for its side files."""
    found = []
    first = notes.read(ref, store)
    for each in (ref, *(first.side_files.values() if first else ())):
        if note := notes.read(each, store):
            found += [*notes.stored(each, store), *note.paths]
            found += [Path(file.path) for file in note.sources.values()]
    paths = first.paths if first else []
    if isinstance(source := meant(ref, store), Local):
        with suppress(UsageError, OSError):
            paths = _ggufs(source)
    found += kept_files([str(path) for path in paths], store)
    return [path for path in dict.fromkeys(found) if path.exists()]


def side_files(ref: str, paths: list[Path], store: Store) -> dict[str, str]:
    """By kind, the REFs of the files that belong to a fetched model. They are not fetched."""
    source, noted = meant(ref, store), note.side_files if (note := notes.read(ref, store)) else {}
    return (_beside(source, paths) if isinstance(source, Local) else {}) | noted


def _beside(source: Local, paths: list[Path]) -> dict[str, str]:
    folder = source.path if source.path.is_dir() else source.path.parent
    if not paths[0].is_relative_to(folder) or paths[0].suffix.lower() != ".gguf":
        sees = source.path.is_dir() and has_projector(Folder(folder))
        return {"mmproj": f"{folder}:{PROJECTOR}"} if sees else {}
    found = files.side_files(_gguf_names(folder), paths[0].relative_to(folder).as_posix())
    return {kind: str(folder / name) for kind, name in found.items()}


def _gguf_names(folder: Path) -> list[str]:
    """Those in the folder and in its folders of side files or, if it has no model, in any."""
    try:
        own = files.visible(path.name for path in folder.iterdir())
        subfolders = [name for name in own if files.side_kind(f"{name}/")]
        if not files.variants(own):
            subfolders = [] if "config.json" in own else own
        deeper = [
            f"{name}/{path.name}" for name in subfolders for path in (folder / name).glob("*")
        ]
    except OSError:  # a file can be readable in a folder that cannot be listed
        return []
    return files.visible(own + deeper)


def _ggufs(source: Local) -> list[Path]:
    """Empty if it is a folder to import."""
    path = source.path
    if not path.exists():
        near = files.listing(files.visible(other.name for other in path.parent.glob("*.gguf")))
        raise UsageError(f"{path} does not exist." + (f" Its folder has {near}." if near else ""))
    if not path.is_dir():
        if source.quant:
            raise UsageError(f"{path} is a file, and is used as it is. Leave out :{source.quant}.")
        files.checked([path])
        return files.checked([path.with_name(name) for name in files.shards(path.name)])

    names = _gguf_names(path)
    if files.variants(names):
        try:
            chosen = files.choose(names, str(path), source.quant)
        except UsageError:
            # A quant that none of the files has can still be imported.
            if not (source.quant and any(name.endswith(".safetensors") for name in names)):
                raise
        else:
            return files.checked([path / name for name in chosen])
    elif "config.json" not in names and (
        sides := [n for n in names if n.lower().endswith(".gguf")]
    ):
        raise UsageError(
            f"{path} has only {files.listing(sides)}, and no model that they belong to."
        )
    elif "config.json" not in names and (
        within := [each.preset.name for each in shelves.search(path, levels=3) if not each.problem]
    ):
        raise UsageError(
            f"{path} is no model, but a folder that holds {files.listing(within, 5)}. "
            f"Take them all with `mesh models import {path}`."
        )
    return []
