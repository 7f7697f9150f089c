"""Ollama's registry, or another that speaks as it does: a manifest, and then blobs by digest."""

import os
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx

from stagemesh import Progress, Store, UsageError
from stagemesh_llama.fetch import files, ollama
from stagemesh_llama.fetch.download import RefusedError, Remote, download, download_start
from stagemesh_llama.fetch.naming import Registered, label
from stagemesh_llama.fetch.notes import MANIFEST, File, Note

OLLAMAS = "https://registry.ollama.ai"
MIRROR = "STAGEMESH_OLLAMA_REGISTRY"
_ACCEPT = {"Accept": "application/vnd.docker.distribution.manifest.v2+json"}


def pull(source: Registered, earlier: Note | None, store: Store, progress: Progress) -> Note:
    """The manifest is fetched only once, so that whatever goes missing comes back the same."""
    key = f"manifest of {source.ref}"
    if not (earlier and store.find(key)):  # one that was never pulled whole may be out of date
        with store.make(key) as path:
            _fetch_manifest(source, path)
            ollama.read_manifest(path, source.id)
    kept = _kept(key, store)
    manifest = ollama.read_manifest(Path(kept.path), source.id)
    blobs = {
        layer.sha256: _blob(source, layer, store, progress)
        for layer in (*manifest.of(*ollama.TEXTS), *manifest.of(*ollama.WEIGHTS))
    }
    projectors = manifest.of("projector")
    sides = {"mmproj": blobs[projectors[0].sha256].path} if projectors else {}
    model = blobs[manifest.model.sha256]
    files.check_start(Path(model.path), source.id)
    return Note({"": model}, side_files=sides, sources=blobs | {MANIFEST: kept})


def weights(source: Registered) -> dict[str, Remote]:
    """By kind, where the model and its side files are. None is downloaded."""
    with TemporaryDirectory() as folder:
        _fetch_manifest(source, path := Path(folder, "manifest"))
        layers = ollama.read_manifest(path, source.id).of(*ollama.WEIGHTS)
    return {layer.kind: _remote(source, layer) for layer in reversed(layers)}


def _fetch_manifest(source: Registered, path: Path) -> None:
    url, place = f"{_base(source)}/manifests/{source.tag}", label(_origin(source))
    try:
        remote = Remote(f"The manifest of {source.id} at {place}", url, None, None, _ACCEPT)
        download_start(remote, path, files.MOST_TEXT_BYTES + 1)
    except RefusedError as error:
        if error.status == httpx.codes.NOT_FOUND:
            raise UsageError(
                f"{source.id} is neither a stored model, a path here, nor a model of the registry "
                f"{place}. Check its name and its tag."
            ) from error
        if error.status in (httpx.codes.UNAUTHORIZED, httpx.codes.FORBIDDEN):
            raise UsageError(
                f"{place} gives {source.id} only to an account, or has no such model. If it is "
                "private, get it with `ollama pull`, and then run `mesh models import`."
            ) from error
        raise


def _blob(source: Registered, layer: ollama.Layer, store: Store, progress: Progress) -> File:
    if not store.find(key := f"sha256-{layer.sha256}"):
        with store.make(key, resume=True) as path:
            if not store.find(key):
                download(_remote(source, layer), path, progress)
    return _kept(key, store)


def _kept(key: str, store: Store) -> File:
    if not (path := store.find(key)):
        raise UsageError(f"The store lost {key} while it was being pulled. Try again.")
    return File(str(path), key)


def _remote(source: Registered, layer: ollama.Layer) -> Remote:
    url = f"{_base(source)}/blobs/sha256:{layer.sha256}"
    return Remote(f"{source.id}'s {layer.kind}", url, layer.size, layer.sha256)


def _base(source: Registered) -> str:
    return f"{_origin(source)}/v2/{source.namespace}/{source.name}"


def _origin(source: Registered) -> str:
    origin = source.origin or os.environ.get(MIRROR, "").strip().rstrip("/") or OLLAMAS
    try:
        if httpx.URL(origin).scheme in ("http", "https"):
            return origin
    except httpx.InvalidURL:
        pass
    raise UsageError(f"The registry {label(origin)} is not a URL such as https://example.org.")
