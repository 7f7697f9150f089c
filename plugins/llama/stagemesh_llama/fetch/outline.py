"""The starts of a model's files, which are enough to plan for it without a download."""

import os
from pathlib import Path

from stagemesh import Store
from stagemesh_llama.fetch import files, naming, notes, refs, registry
from stagemesh_llama.fetch.download import Remote, download_start, shard_urls
from stagemesh_llama.fetch.hub import Repository

FIRST_BYTES, LATER_BYTES = 48 << 20, 2 << 20
"""The first shard's header holds the vocabulary, of up to about 16 MB. Later ones list tensors."""


def fetch_starts(ref: str, store: Store, folder: Path) -> tuple[list[str], dict[str, str]]:
    """With its side files' REFs. Empty if the model is on this machine, or has to be imported."""
    paths = []
    remotes, side_files = _remotes(ref, store)
    for index, remote in enumerate(remotes):
        download_start(remote, path := folder / str(index), LATER_BYTES if index else FIRST_BYTES)
        files.check_start(path, remote.name)
        paths.append(str(path))
    return paths, side_files


def fetch_hollow(ref: str, store: Store, path: Path) -> bool:
    """A projector's start, and a hole for the rest: mtmd opens only a file of the full length."""
    remotes, _ = _remotes(ref, store)
    if not (remotes and (length := download_start(remotes[0], path, LATER_BYTES))):
        return False
    files.check_start(path, remotes[0].name)
    os.truncate(path, length)
    return True


def _remotes(ref: str, store: Store) -> tuple[list[Remote], dict[str, str]]:
    note = notes.read(ref, store)
    match None if note and all(path.exists() for path in note.paths) else refs.meant(ref, store):
        case naming.Url(url):
            return [Remote(shard.path, str(shard), None) for shard in shard_urls(url)], {}
        case naming.Registered() as registered:
            found = registry.weights(registered)
            sides = {"mmproj": found["projector"].url} if "projector" in found else {}
            return [found["model"]], sides
        case naming.Hub(repo, file, quant, revision) as hub:
            repository = Repository(repo, revision, store, note.commit if note else None)
            if not repository.outage and (file or files.variants(repository.names)):
                earlier = list(note.files) if note and not note.imported else []
                names = earlier or files.choose(
                    repository.names, repo, quant, file, repository.preferred_quants
                )
                remotes = [repository.remote(name) for name in names]
                return remotes, hub.side_files(repository.names, names[0], repository.commit)
    return [], {}
