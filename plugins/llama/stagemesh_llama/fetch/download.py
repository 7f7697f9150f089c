"""Downloads that go on where they stopped, and are checked before they are used."""

import hashlib
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import unquote

import httpx
from msgspec import Struct

from stagemesh import Progress, Store, UsageError
from stagemesh_llama.fetch import files, naming

RETRY_SECONDS = (0.0, 1.0, 3.0)
"""The pauses between attempts that bring no new bytes."""
TIMEOUT = httpx.Timeout(120, connect=15)


class RefusedError(UsageError):
    def __init__(self, label: str, reply: httpx.Response) -> None:
        self.status = reply.status_code
        super().__init__(
            f"{label} cannot be downloaded: the server answers {reply.status_code} "
            f"{reply.reason_phrase}. Check the address."
        )


class Remote(Struct, frozen=True):
    name: str
    url: str
    size: int | None
    sha256: str | None = None
    headers: Mapping[str, str] = {}


def shard_urls(url: str) -> dict[httpx.URL, str | None]:
    """A GGUF file and its fellow shards, with any hash: the URL may end in `#sha256=HEX`."""
    try:
        address = httpx.URL(url)
    except httpx.InvalidURL:
        raise naming.malformed(url) from None
    folder, _, named = address.path.rpartition("/")
    digest = address.fragment.lower().partition("sha256=")[2] or None
    return dict(
        (address, digest) if name == named else (address.copy_with(path=f"{folder}/{name}"), None)
        for name in files.shards(named)
    )


def fetch_url(url: str, store: Store, progress: Progress) -> dict[str, Path]:
    """The shards in order, by their keys in the store."""
    return dict(_fetch_file(*shard, store, progress) for shard in shard_urls(url).items())


def _fetch_file(
    url: httpx.URL, digest: str | None, store: Store, progress: Progress
) -> tuple[str, Path]:
    label = unquote(naming.label(str(url)))
    try:
        with _get(str(url), label, {}) as response:
            length = response.headers.get("Content-Length")
            version = response.headers.get("ETag") or response.headers.get("Last-Modified")
    except (httpx.RequestError, httpx.HTTPStatusError) as error:
        raise UsageError(f"{label} cannot be downloaded: {_cause(error)}.") from error
    headers = {"If-Range": version} if version else {}
    remote = Remote(label, str(url), int(length) if length else None, digest, headers)
    # A key's end shows in its file's name.
    key = f"{hashlib.sha256(str(url).encode()).hexdigest()} {version} {length} {label}"
    # Without a version or a hash, nothing shows that earlier bytes are of the same file.
    with store.make(key, resume=bool(version or digest)) as path:
        if not store.find(key):
            download(remote, path, progress)
            try:
                files.check_start(path, label)
            except UsageError:
                path.unlink()
                raise
    return key, store.find(key) or path


def download(remote: Remote, path: Path, progress: Progress) -> None:
    """Complete the file at `path`. The caller makes sure that nobody else writes to it."""
    path.touch()
    failures, furthest = 0, path.stat().st_size
    while path.stat().st_size != remote.size:
        try:
            _append(remote, path, progress)
            break
        except (httpx.RequestError, httpx.HTTPStatusError) as error:
            if path.stat().st_size > furthest:
                failures, furthest = 0, path.stat().st_size
            if failures == len(RETRY_SECONDS):
                raise UsageError(
                    f"The download of {remote.name} stopped after {furthest:,} bytes: "
                    f"{_cause(error)}. Run the command again to go on."
                ) from error
            time.sleep(RETRY_SECONDS[failures])
            failures += 1
    if fault := _fault(remote, path):
        path.unlink()
        raise UsageError(f"{remote.name} arrived damaged, and was discarded: {fault}. Try again.")


def download_start(remote: Remote, path: Path, size: int) -> int:
    """Returns the length of the whole file, or 0 if the server does not say."""
    try:
        with _get(remote.url, remote.name, remote.headers) as response:
            path.write_bytes(next(response.iter_bytes(size), b""))
            return remote.size or int(response.headers.get("Content-Length", 0))
    except (httpx.RequestError, httpx.HTTPStatusError) as error:
        raise UsageError(f"{remote.name} cannot be downloaded: {_cause(error)}.") from error


def _append(remote: Remote, path: Path, progress: Progress) -> None:
    held = path.stat().st_size
    headers = {**remote.headers, "Range": f"bytes={held}-"} if held else remote.headers
    what = f"Downloading {remote.name.rpartition('/')[2]}"
    with (
        _get(remote.url, remote.name, headers) as response,
        path.open("ab" if response.status_code == httpx.codes.PARTIAL_CONTENT else "wb") as file,
    ):
        for chunk in response.iter_bytes():
            file.write(chunk)
            progress(what, file.tell(), remote.size or 0)
        progress(what, file.tell(), file.tell())


@contextmanager
def _get(url: str, label: str, headers: Mapping[str, str]) -> Iterator[httpx.Response]:
    """Raises httpx's errors for what may pass, and `RefusedError` for a refusal."""
    headers = {**headers, "Accept-Encoding": "identity"}
    # httpx drops the Authorization header when it is redirected to another host.
    with httpx.stream("GET", url, headers=headers, follow_redirects=True, timeout=TIMEOUT) as reply:
        if reply.is_client_error and reply.status_code != httpx.codes.TOO_MANY_REQUESTS:
            raise RefusedError(label, reply)
        yield reply.raise_for_status()


def _fault(remote: Remote, path: Path) -> str | None:
    if remote.size is not None and (size := path.stat().st_size) != remote.size:
        return f"it has {size:,} bytes, not {remote.size:,}"
    if remote.sha256:
        with path.open("rb") as file:
            if (digest := hashlib.file_digest(file, "sha256").hexdigest()) != remote.sha256:
                return f"its SHA-256 is {digest}, not {remote.sha256}"
    return None


def _cause(error: httpx.HTTPError) -> str:
    if isinstance(error, httpx.HTTPStatusError):
        return f"the server answers {error.response.status_code} {error.response.reason_phrase}"
    return str(error).rstrip(".") or type(error).__name__
