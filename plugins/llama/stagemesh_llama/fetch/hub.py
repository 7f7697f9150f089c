"""A repository on the Hugging Face hub, or on the mirror that `HF_ENDPOINT` names.

huggingface_hub neither resumes an earlier run's download nor checks its hash, and has no call that
puts a file into its cache. So weights that the cache lacks are downloaded into the store.
"""

import difflib
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from http.client import responses
from pathlib import Path

import huggingface_hub as hf
from huggingface_hub import constants, errors
from huggingface_hub.utils import (  # type: ignore[attr-defined]
    build_hf_headers,
    disable_progress_bars,
)

from stagemesh import MeshError, Progress, Store, UsageError
from stagemesh_llama.fetch.download import Remote, download
from stagemesh_llama.fetch.files import ENCODER_QUANTS, PREFERRED_QUANTS, listing, visible
from stagemesh_llama.fetch.naming import label
from stagemesh_llama.fetch.notes import SHA256, File, linked_hash

TIMEOUT_SECONDS = 15
_WEIGHTS = (".gguf", ".safetensors")
_ENCODER_TASKS = ("feature-extraction", "sentence-similarity", "text-ranking")
_ENCODER_ARCHITECTURE = re.compile(r"bert|-embed(ding\d*)?$")


class HubError(UsageError):
    """A file cannot be had. It says nothing against the model."""


class _UnreachableError(HubError):
    pass


class Repository:
    """One commit's files. When the hub cannot be reached, those that are on this machine."""

    def __init__(
        self,
        repo: str,
        revision: str | None,
        store: Store,
        commit: str | None = None,
        earlier: Mapping[str, File] = {},
    ) -> None:
        """`earlier` has, by name, the files of `commit` that were fetched before."""
        self.label = repo
        self.outage: UsageError | None = None
        self.used: dict[str, File] = {}
        self.preferred_quants: tuple[str, ...] = PREFERRED_QUANTS
        self._revision = revision or "main"
        self._pinned = commit
        self._earlier = earlier
        self._store = store
        self._api = hf.HfApi()
        disable_progress_bars()
        try:
            with self._explained():
                info = self._api.model_info(
                    repo, revision=commit or revision, timeout=TIMEOUT_SECONDS
                )
            self.commit = info.sha or self._revision
            self.names = visible(file.rfilename for file in info.siblings or ())
            architecture = str((info.gguf or {}).get("architecture"))
            if info.pipeline_tag in _ENCODER_TASKS or _ENCODER_ARCHITECTURE.search(architecture):
                self.preferred_quants = ENCODER_QUANTS
        except _UnreachableError as error:
            self.outage = error
            folder = _snapshot(repo, commit or self._revision)
            self.commit = folder.name if folder else commit or self._revision
            held = {name for name, file in self._earlier.items() if Path(file.path).exists()}
            if folder:
                held |= {str(p.relative_to(folder)) for p in folder.rglob("*") if p.is_file()}
            self.names = visible(held)
            if not self.names:
                raise

    @property
    def version(self) -> str:
        """An import from only some of the files may lack what the others would have told it."""
        return f"{self.names} {self.commit}" if self.outage else self.commit

    def remote(self, name: str) -> Remote:
        with self._explained():
            url = hf.hf_hub_url(self.label, name, revision=self.commit)
            file = hf.get_hf_file_metadata(url, timeout=TIMEOUT_SECONDS)
        sha256 = file.etag if SHA256.fullmatch(file.etag or "") else None
        return Remote(name, url, file.size, sha256, build_hf_headers())

    def history(self) -> list[str]:
        with self._explained():
            found = self._api.list_repo_commits(self.label, revision=self.commit)
        return [commit.commit_id for commit in found]

    def get(self, name: str, progress: Progress) -> Path:
        if name not in self.used:
            with self._explained():
                self.used[name] = self._held(name, progress) or self._download(name, progress)
        return Path(self.used[name].path)

    def _held(self, name: str, progress: Progress) -> File | None:
        """The cache is other programs' too, so a damaged file there is only passed over."""
        known = self._earlier.get(name)
        if known and (whole := known.checked(self._store, progress)):
            return whole
        cached = hf.try_to_load_from_cache(self.label, name, revision=self.commit)
        if not isinstance(cached, str) or (known and known.sha256 and known.path == cached):
            return None
        if not name.endswith(_WEIGHTS):
            return File(cached)
        sha256 = linked_hash(Path(cached)) or (None if self.outage else self.remote(name).sha256)
        return File(cached, sha256=sha256 or "").checked(self._store, progress)

    def _download(self, name: str, progress: Progress) -> File:
        if self.outage:
            raise HubError(f"{name} is damaged.")
        remote = self.remote(name)
        if not (name.endswith(_WEIGHTS) and remote.sha256):
            return File(hf.hf_hub_download(self.label, name, revision=self.commit))
        key = f"{remote.sha256} {Path(name).name}"
        if found := self._store.find(key):
            return File(str(found), key)
        for folder in snapshots(self.label, self._revision):  # most commits change no weights
            path = folder / name
            same = folder.name != self.commit and linked_hash(path) == remote.sha256
            file = File(str(path), sha256=remote.sha256)
            if same and (whole := file.checked(self._store, progress)):
                return whole
        if (remote.size or 0) > constants.MAX_HTTP_DOWNLOAD_SIZE:
            cached = hf.hf_hub_download(self.label, name, revision=self.commit)
            if whole := File(cached, sha256=remote.sha256).checked(self._store, progress):
                return whole
            raise HubError(f"{cached} is damaged. Replace it with `hf download --force-download`.")
        with self._store.make(key, resume=True) as path:
            if not self._store.find(key):
                download(remote, path, progress)
        return File(str(self._store.find(key) or path), key)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        repo, hub = self.label, label(constants.ENDPOINT)
        try:
            yield
        except HubError:
            raise
        except MeshError as error:
            raise HubError(str(error)) from error
        except errors.GatedRepoError as error:
            raise HubError(
                f"{repo} is gated. Accept its terms at {hub}/{repo}, and set HF_TOKEN to a token "
                "of that account."
            ) from error
        except errors.RepositoryNotFoundError as error:
            raise HubError(
                f"{repo} is neither a path here nor a repository on {hub}. Check its spelling or, "
                f"if it is private, set HF_TOKEN.{self._similar()} "
                f"If it is in Ollama's registry, name it ollama.com/{repo}."
            ) from error
        except errors.RevisionNotFoundError as error:
            if self._pinned:
                raise HubError(
                    f"{repo} no longer has commit {self._pinned}, from which the model came. "
                    "Remove the model and pull it again."
                ) from error
            raise HubError(f"{repo} has no revision {self._revision}.{self._refs()}") from error
        except errors.HFValidationError as error:
            raise HubError(f"{repo} is not a repository's name. {error}") from error
        except errors.OfflineModeIsEnabled as error:
            raise _UnreachableError(
                f"{repo} has not been downloaded, and HF_HUB_OFFLINE is set. Unset it once."
            ) from error
        except errors.HfHubHTTPError as error:
            status = error.response.status_code
            kind = HubError if status < 500 and status != 429 else _UnreachableError
            raise kind(
                f"{hub} answers {status} {responses.get(status, '')} for {repo}. "
                "Check its spelling, HF_TOKEN and HF_ENDPOINT."
            ) from error
        except Exception as error:
            # Which HTTP client fails here, and so with which errors, depends on the hub's version.
            if isinstance(error, OSError) and error.errno:
                raise
            cause = str(error).replace(constants.ENDPOINT, hub).rstrip(".")
            raise _UnreachableError(
                f"{repo} cannot be fetched from {hub}: {cause}. "
                "Check the network and HF_ENDPOINT, or name a local file."
            ) from error

    def _similar(self) -> str:
        try:
            found = self._api.list_models(author=self.label.split("/")[0], limit=1000)
            models = [model.id for model in found]
        except errors.HfHubHTTPError:
            return ""
        near = difflib.get_close_matches(self.label, models, 5)
        return f" There is {listing(near)}." if near else ""

    def _refs(self) -> str:
        try:
            refs = self._api.list_repo_refs(self.label)
        except errors.HfHubHTTPError:
            return ""
        return f" It has {listing([ref.name for ref in (*refs.branches, *refs.tags)])}."


def commits(repo: str, revision: str | None, store: Store) -> Iterator[str]:
    """Those that `revision` may have meant. The hub is asked only once the cache's have run out."""
    yield from (folder.name for folder in snapshots(repo, revision))
    repository = Repository(repo, revision, store)
    yield repository.commit
    yield from repository.history()


def snapshots(repo: str, revision: str | None) -> list[Path]:
    """The cache's folder for each of a repository's commits, that of `revision` first."""
    folder = _snapshot(repo, revision) or _snapshot(repo, None)
    return sorted(folder.parent.iterdir(), key=lambda other: other != folder) if folder else []


def _snapshot(repo: str, revision: str | None) -> Path | None:
    with suppress(errors.LocalEntryNotFoundError):
        return Path(
            hf.snapshot_download(
                repo, revision=revision, local_files_only=True, ignore_patterns="*"
            )
        )
    return None
