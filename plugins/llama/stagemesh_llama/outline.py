"""The starts of a model's files, which are enough to plan for it without a download."""

from pathlib import Path

from stagemesh import Store
from stagemesh_llama import files, refs
from stagemesh_llama.download import Remote, download_start, shard_urls
from stagemesh_llama.hub import Repository

FIRST_BYTES, LATER_BYTES = 48 << 20, 2 << 20
"""The first shard's header holds the vocabulary, of up to about 16 MB. Later ones list tensors."""


def fetch_starts(ref: str, store: Store, folder: Path) -> list[str]:
    """Empty if the model is on this machine, or has to be imported."""
    paths = []
    for index, remote in enumerate([] if refs.fetched(ref, store) else _remotes(ref)):
        download_start(remote, path := folder / str(index), LATER_BYTES if index else FIRST_BYTES)
        files.check_start(path, remote.name)
        paths.append(str(path))
    return paths


def _remotes(ref: str) -> list[Remote]:
    match refs.parse(ref):
        case refs.Url(url):
            return [Remote(shard.path, str(shard), None) for shard in shard_urls(url)]
        case refs.Hub(repo, file, quant, revision):
            repository = Repository(repo, revision)
            if not repository.outage and (file or files.variants(repository.names)):
                names = files.choose(repository.names, repo, quant, file)
                return [repository.remote(name) for name in names]
    return []
