"""Every way of naming a model, and how each becomes GGUF files on this machine."""

import json
import os
import re
from pathlib import Path
from urllib.parse import unquote, urlsplit

from msgspec import Struct

from stagemesh import Progress, Store, UsageError
from stagemesh_llama import files
from stagemesh_llama.importer import Folder, import_checkpoint

_NAME = r"\w[\w.-]*"
_REPOSITORY = re.compile(
    rf"(?P<repo>{_NAME}/{_NAME})(?:/(?P<file>.+\.gguf)|:(?P<quant>[\w.-]+))?(?:@(?P<revision>\S+))?",
    re.IGNORECASE | re.ASCII,
)
_HUB_PAGE = re.compile(
    rf"https://(?:huggingface|hf)\.co/(?P<repo>{_NAME}/{_NAME})"
    r"(?:/(?:blob|resolve|tree)/(?P<revision>[^/?#]+)(?:/(?P<file>[^?#]+))?)?/?(?:\?.*)?"
)


class Local(Struct, frozen=True):
    path: Path
    quant: str | None = None


class Hub(Struct, frozen=True):
    repo: str
    file: str | None = None
    quant: str | None = None
    revision: str | None = None


class Url(Struct, frozen=True):
    url: str


def parse(ref: str) -> Local | Hub | Url | None:
    """What exists on this machine wins over a repository of the same name."""
    if page := _HUB_PAGE.fullmatch(ref):
        return Hub(**{key: unquote(part) for key, part in page.groupdict().items() if part})
    if ref.lower().startswith(("http://", "https://")):
        return Url(ref)
    if not ref:
        return None
    # Unlike Path's, these functions answer for any text: an unknown user, an overlong name.
    expanded = os.path.expanduser(ref)  # noqa: PTH111
    exists = os.path.lexists
    if exists(expanded):
        return Local(_absolute(expanded))
    folder, _, quant = expanded.rpartition(":")
    if exists(folder):
        return Local(_absolute(folder), quant.upper())
    is_gguf = ref.lower().endswith(".gguf")
    named = _REPOSITORY.fullmatch(ref)
    if named and not named["repo"].lower().endswith(".gguf") and not exists(named["repo"]):
        tag = named["quant"] and named["quant"].upper()
        return Hub(named["repo"], named["file"], tag, named["revision"])
    return Local(_absolute(expanded)) if is_gguf or ref.startswith(("/", ".", "~")) else None


def identify(ref: str) -> str | None:
    """The model's id, without the network. None if the REF is of no kind that is known here."""
    match parse(ref):
        case Local(path, quant):
            return files.model_name(path.name) + (f":{quant}" if quant else "")
        case Hub(repo, None, quant, revision):
            return repo + (f":{quant}" if quant else "") + (f"@{revision}" if revision else "")
        case Hub(_, str(file)):
            return files.model_name(file)
        case Url(url):
            return files.model_name(unquote(_split(url)[1])) or _split(url)[0]
    return None


def fetch(ref: str, store: Store, progress: Progress) -> list[Path]:
    """The model's GGUF files in shard order. Once fetched, a REF needs the network no more."""
    source = parse(ref)
    try:
        if source is None:
            raise UsageError(
                f"{ref!r} names no model. Give a GGUF file, a safetensors folder, org/repo, "
                "org/repo:QUANT, org/repo/file.gguf or a URL."
            )
        if isinstance(source, Local):
            return _open(source, store, progress)
        if paths := _fetched(ref, store):
            return paths
        paths = _download(source, store, progress)
        with store.make(ref) as note:
            note.write_text(json.dumps([str(path) for path in paths]))
        return paths
    except OSError as error:
        raise UsageError(f"{error.filename or ref}: {error.strerror or error}.") from error


def _fetched(ref: str, store: Store) -> list[Path]:
    note = store.find(ref)
    paths = [Path(name) for name in json.loads(note.read_text())] if note else []
    return paths if all(path.exists() for path in paths) else []


def _download(source: Hub | Url, store: Store, progress: Progress) -> list[Path]:
    if isinstance(source, Url):
        from stagemesh_llama.download import fetch_url

        return fetch_url(source.url, store, progress)

    from stagemesh_llama.hub import Repository

    repository = Repository(source.repo, source.revision)
    try:
        if source.file or files.variants(repository.names):
            names = files.choose(repository.names, source.repo, source.quant, source.file)
            return files.checked([repository.get(name, progress) for name in names])
        return [import_checkpoint(repository, source.quant, store, progress)]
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

    folder = Folder(path)
    if files.variants(folder.names) and "config.json" not in folder.names:
        names = files.choose(folder.names, str(path), source.quant)
        return files.checked([path / name for name in names])
    return [import_checkpoint(folder, source.quant, store, progress)]


def _absolute(path: str) -> Path:
    # Links are not followed: in the hub's cache, only the link has the model's name.
    return Path(os.path.abspath(path))  # noqa: PTH100


def _split(url: str) -> tuple[str, str]:
    try:
        parts = urlsplit(url)
    except ValueError as error:
        raise UsageError(f"{url} is not a URL: {error}.") from error
    return parts.hostname or url, parts.path
