"""Every way of naming a model, and how each becomes GGUF files on this machine."""

import hashlib
import json
import os
import re
from collections.abc import Callable
from pathlib import Path
from urllib.parse import unquote, urlsplit

import structlog
from msgspec import Struct
from msgspec.structs import replace

from stagemesh import Progress, Store, UsageError
from stagemesh_llama import files
from stagemesh_llama.importer import PROJECTOR, Folder, has_projector, import_checkpoint

_SIDE_FILES = "side files of"
_NAME = r"\w[\w.-]*"
_REPOSITORY = re.compile(
    rf"(?:(?:huggingface|hf)\.co/)?(?P<repo>{_NAME}/{_NAME})"
    r"(?:/(?P<file>.+\.gguf)|:(?P<quant>[\w.-]+))?(?:@(?P<revision>\S+))?",
    re.IGNORECASE | re.ASCII,
)
_HUB_PAGE = re.compile(
    rf"https://(?:huggingface|hf)\.co/(?P<repo>{_NAME}/{_NAME})"
    r"(?:/(?:blob|resolve|tree)/(?P<revision>[^/?#]+)(?:/(?P<file>[^?#]+))?)?/?(?:\?.*)?"
)

log = structlog.get_logger()


class Local(Struct, frozen=True):
    path: Path
    quant: str | None = None


class Hub(Struct, frozen=True):
    repo: str
    file: str | None = None
    quant: str | None = None
    revision: str | None = None

    @property
    def at(self) -> str:
        return f"@{self.revision}" if self.revision else ""

    def __str__(self) -> str:
        part = f"/{self.file}" if self.file else f":{self.quant}" if self.quant else ""
        return self.repo + part + self.at

    def side_files(self, names: list[str], model: str) -> dict[str, str]:
        """By kind, the REFs of those of the repository's files that belong to one of them."""
        found = files.side_files(names, model)
        return {kind: f"{self.repo}/{name}{self.at}" for kind, name in found.items()}


class Url(Struct, frozen=True):
    url: str


def parse(ref: str, exists: Callable[[str], bool] = os.path.lexists) -> Local | Hub | Url | None:
    """What exists on this machine wins over a repository of the same name."""
    if page := _HUB_PAGE.fullmatch(ref):
        return Hub(**{key: unquote(part) for key, part in page.groupdict().items() if part})
    if ref.lower().startswith(("http://", "https://")):
        return Url(ref)
    if not ref:
        return None
    # Unlike Path's, these functions answer for any text: an unknown user, an overlong name.
    expanded = os.path.expanduser(ref)  # noqa: PTH111
    if exists(expanded):
        return Local(_absolute(expanded))
    folder, _, quant = expanded.rpartition(":")
    if exists(folder):
        return Local(_absolute(folder), quant.upper())
    is_gguf = ref.lower().endswith(".gguf")
    named = _REPOSITORY.fullmatch(ref)
    place = ref[: named.end("repo")] if named else ""
    if named and not place.lower().endswith(".gguf") and not exists(place):
        tag = named["quant"] and named["quant"].upper()
        return Hub(named["repo"], named["file"], tag, named["revision"])
    return Local(_absolute(expanded)) if is_gguf or ref.startswith(("/", ".", "~")) else None


def meant(ref: str, store: Store) -> Local | Hub | Url | None:
    """A REF that was fetched keeps its meaning, whatever the working folder holds."""
    return parse(ref, lambda _: False) if store.find(ref) else parse(ref)


def locate(ref: str) -> str:
    """One spelling for each source, which has the same id. Of shards it names the first."""
    match parse(ref):
        case Local(path, quant):
            first = path.parent / files.shards(path.name)[0]
            return f"{first if first.exists() else path}" + (f":{quant}" if quant else "")
        case Hub() as hub:
            if hub.file:  # otherwise the revision is part of the id
                revision = None if hub.revision == "main" else hub.revision
                hub = replace(hub, file=files.shards(hub.file)[0], revision=revision)
            # The second is for when a path here has the repository's name.
            return next((name for name in (f"{hub}", f"hf.co/{hub}") if parse(name) == hub), ref)
    return ref


def identify(ref: str) -> str | None:
    """The model's id, without the network. None if the REF is of no kind that is known here."""
    match parse(ref):
        case Local(path, quant):
            return files.model_name(path.name) + (f":{quant}" if quant else "")
        case Hub(repo, None, quant) as hub:
            return repo + (f":{quant}" if quant else "") + hub.at
        case Hub(_, str(file)):
            return files.model_name(file)
        case Url(url):
            return files.model_name(unquote(_split(url)[1])) or _split(url)[0]
    return None


def fetch(ref: str, store: Store, progress: Progress) -> list[Path]:
    """The model's GGUF files in shard order. Once fetched, a REF needs the network no more."""
    try:
        source = meant(ref, store)
        if source is None:
            raise UsageError(
                f"{ref!r} names no model. Give a GGUF file, a safetensors folder, org/repo, "
                "org/repo:QUANT, org/repo/file.gguf or a URL."
            )
        if isinstance(source, Local):
            return _open(source, store, progress)
        if paths := fetched(ref, store):
            return paths
        paths = _download(ref, source, store, progress)
        _note(ref, paths, store)
        return paths
    except OSError as error:
        raise UsageError(f"{error.filename or ref}: {error.strerror or error}.") from error


def side_files(ref: str, paths: list[Path], store: Store) -> dict[str, str]:
    """By kind, the REFs of the files that belong to a fetched model. They are not fetched."""
    source = meant(ref, store)
    if not isinstance(source, Local):
        note = store.find(f"{_SIDE_FILES} {ref}")
        return dict(json.loads(note.read_text())) if note else {}
    folder = source.path if source.path.is_dir() else source.path.parent
    if not paths[0].is_relative_to(folder) or paths[0].suffix.lower() != ".gguf":
        sees = source.path.is_dir() and has_projector(Folder(folder))
        return {"mmproj": f"{folder}:{PROJECTOR}"} if sees else {}
    found = files.side_files(_gguf_names(folder), paths[0].relative_to(folder).as_posix())
    return {kind: str(folder / name) for kind, name in found.items()}


def _gguf_names(folder: Path) -> list[str]:
    """Those in the folder and in its folders of side files or, if it has no model, in any."""
    try:
        own = [path.name for path in folder.iterdir()]
        subfolders = [name for name in own if files.side_kind(f"{name}/")]
        if not files.variants(own):
            subfolders = [] if "config.json" in own else own
        deeper = [
            f"{name}/{path.name}" for name in subfolders for path in (folder / name).glob("*")
        ]
    except OSError:  # a file can be readable in a folder that cannot be listed
        return []
    return sorted(own + deeper)


def fetched(ref: str, store: Store) -> list[Path]:
    note = store.find(ref)
    paths = [Path(name) for name in json.loads(note.read_text())] if note else []
    if not (note and all(path.exists() for path in paths)):
        return []
    # The hub's cache names a large file by its hash. The store checks its own files itself.
    touched = [
        blob
        for blob in map(Path.resolve, paths)
        if re.fullmatch("[0-9a-f]{64}", blob.name) and blob.stat().st_ctime > note.stat().st_mtime
    ]
    for blob in touched:
        with blob.open("rb") as file:
            if hashlib.file_digest(file, "sha256").hexdigest() != blob.name:
                log.warning(
                    "a downloaded file is damaged, and will be fetched again", path=str(blob)
                )
                blob.unlink()
                return []
    if touched:
        _note(ref, paths, store)
    return paths


def _note(ref: str, paths: list[Path], store: Store) -> None:
    with store.make(ref) as note:
        note.write_text(json.dumps([str(path) for path in paths]))


def _download(ref: str, source: Hub | Url, store: Store, progress: Progress) -> list[Path]:
    if isinstance(source, Url):
        from stagemesh_llama.download import fetch_url

        return fetch_url(source.url, store, progress)

    from stagemesh_llama.hub import Repository

    repository = Repository(source.repo, source.revision)
    try:
        if source.file or files.variants(repository.names):
            names = files.choose(repository.names, source.repo, source.quant, source.file)
            paths = files.checked([repository.get(name, progress) for name in names])
            sides = source.side_files(repository.names, names[0])
        else:
            paths = [import_checkpoint(repository, source.quant, store, progress)]
            if not has_projector(repository):
                return paths
            sides = {"mmproj": f"{source.repo}:{PROJECTOR}{source.at}"}
        with store.make(f"{_SIDE_FILES} {ref}") as note:
            note.write_text(json.dumps(sides))
        return paths
    except UsageError as error:
        if repository.outage:
            raise UsageError(f"{repository.outage} In the hub's cache: {error}") from error
        raise


def _open(source: Local, store: Store, progress: Progress) -> list[Path]:
    path = source.path
    if not path.exists():
        near = files.listing(sorted(other.name for other in path.parent.glob("*.gguf")))
        raise UsageError(f"{path} does not exist." + (f" Its folder has {near}." if near else ""))
    if not path.is_dir():
        if source.quant:
            raise UsageError(f"{path} is a file, and is used as it is. Leave out :{source.quant}.")
        files.checked([path])
        return files.checked([path.with_name(name) for name in files.shards(path.name)])

    folder, names = Folder(path), _gguf_names(path)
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
    return [import_checkpoint(folder, source.quant, store, progress)]


def _absolute(path: str) -> Path:
    # Links are not followed: in the hub's cache, only the link has the model's name.
    whole = Path(path).absolute()
    if ".." not in whole.parts:
        return whole
    # But `link/..` is the folder above the link's target.
    end = len(whole.parts) - whole.parts[::-1].index("..")
    return Path(os.path.realpath(Path(*whole.parts[:end])), *whole.parts[end:])


def _split(url: str) -> tuple[str, str]:
    try:
        parts = urlsplit(url)
    except ValueError as error:
        raise UsageError(f"{url} is not a URL: {error}.") from error
    return parts.hostname or url, parts.path
