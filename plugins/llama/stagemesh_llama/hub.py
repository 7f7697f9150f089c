"""A repository on the Hugging Face hub, or on the mirror that `HF_ENDPOINT` names."""

import difflib
import re
from collections.abc import Iterator
from contextlib import contextmanager
from http.client import responses
from pathlib import Path

import huggingface_hub as hf
from huggingface_hub import constants, errors
from huggingface_hub.utils import (  # type: ignore[attr-defined]
    WeakFileLock,
    build_hf_headers,
    disable_progress_bars,
)

from stagemesh import MeshError, Progress, UsageError
from stagemesh_llama.download import Remote, download
from stagemesh_llama.files import listing

TIMEOUT_SECONDS = 15


class Repository:
    """One revision's files. When the hub cannot be reached, those that its cache holds."""

    def __init__(self, repo: str, revision: str | None) -> None:
        self.label = repo
        self._revision = revision or "main"
        self._cache = Path(constants.HF_HUB_CACHE, "--".join(["models", *repo.split("/")]))
        self._api = hf.HfApi()
        self.outage: UsageError | None = None
        disable_progress_bars()
        try:
            with self._explained():
                info = self._api.model_info(repo, revision=revision, timeout=TIMEOUT_SECONDS)
            self._commit = info.sha or self._revision
            self.names = [file.rfilename for file in info.siblings or ()]
        except _UnreachableError as error:
            self.outage = error
            ref = self._cache / "refs" / self._revision
            self._commit = ref.read_text().strip() if ref.is_file() else self._revision
            cached = (path for path in self._snapshot.rglob("*") if path.is_file())
            self.names = [path.relative_to(self._snapshot).as_posix() for path in cached]
            if not self.names:
                raise

    @property
    def version(self) -> str:
        return self._commit

    def remote(self, name: str) -> Remote:
        with self._explained():
            url = hf.hf_hub_url(self.label, name, revision=self._revision)
            file = hf.get_hf_file_metadata(url, timeout=TIMEOUT_SECONDS)
        return Remote(name, url, file.size, file.etag, build_hf_headers())

    def get(self, name: str, progress: Progress) -> Path:
        if (self._snapshot / name).exists():
            return self._snapshot / name
        remote = self.remote(name)
        with self._explained():
            # huggingface_hub neither resumes an earlier run's download nor checks its hash. So a
            # large file's blob is put in its cache first, and it only has to make the links.
            is_large = re.fullmatch("[0-9a-f]{64}", remote.sha256 or "")
            if is_large and (remote.size or 0) <= constants.MAX_HTTP_DOWNLOAD_SIZE:
                self._put_blob(remote, progress)
            return Path(hf.hf_hub_download(self.label, name, revision=self._revision))

    @property
    def _snapshot(self) -> Path:
        return self._cache / "snapshots" / self._commit

    def _put_blob(self, remote: Remote, progress: Progress) -> None:
        blob = self._cache / "blobs" / str(remote.sha256)
        lock = self._cache.parent / ".locks" / self._cache.name / f"{blob.name}.lock"
        for path in (blob, lock):
            path.parent.mkdir(parents=True, exist_ok=True)
        with WeakFileLock(lock):
            if not blob.exists():
                download(remote, partial := blob.with_suffix(".incomplete"), progress)
                partial.replace(blob)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        repo, hub = self.label, constants.ENDPOINT
        try:
            yield
        except MeshError:
            raise
        except errors.GatedRepoError as error:
            raise UsageError(
                f"{repo} is gated. Accept its terms at {hub}/{repo}, and set HF_TOKEN to a token "
                "of that account."
            ) from error
        except errors.RepositoryNotFoundError as error:
            raise UsageError(
                f"{repo} is neither a path here nor a repository on {hub}. Check its spelling or, "
                f"if it is private, set HF_TOKEN.{self._similar()}"
            ) from error
        except errors.RevisionNotFoundError as error:
            raise UsageError(f"{repo} has no revision {self._revision}.{self._refs()}") from error
        except errors.HFValidationError as error:
            raise UsageError(f"{repo} is not a repository's name. {error}") from error
        except errors.OfflineModeIsEnabled as error:
            raise _UnreachableError(
                f"{repo} has not been downloaded, and HF_HUB_OFFLINE is set. Unset it once."
            ) from error
        except errors.HfHubHTTPError as error:
            status = error.response.status_code
            kind = UsageError if status < 500 and status != 429 else _UnreachableError
            raise kind(
                f"{hub} answers {status} {responses.get(status, '')} for {repo}. "
                "Check its spelling, HF_TOKEN and HF_ENDPOINT."
            ) from error
        except Exception as error:
            # Which HTTP client fails here, and so with which errors, depends on the hub's version.
            if isinstance(error, OSError) and error.errno:
                raise
            raise _UnreachableError(
                f"{repo} cannot be fetched from {hub}: {str(error).rstrip('.')}. "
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


class _UnreachableError(UsageError):
    pass
