"""Reads and hashes blobs where they lie, on a few threads. All of it blocks."""

import errno
import hashlib
import os
import threading
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from msgspec.structs import replace

from stagemesh.backend import Blob, Extent, Model, Progress
from stagemesh.errors import UsageError
from stagemesh.system import crowds_out, uncache

CHECKING = "Checking the weights"
THREADS = 4
_PIECE = 1 << 20

T = TypeVar("T")
Result = TypeVar("Result")


def pieces(
    extent: Extent, ranges: Iterable[range], size: int, skip: int = 0
) -> Generator[bytes, None, None]:
    """Those ranges of a blob, joined and less their first `skip` bytes, in pieces of `size`."""
    parts: list[bytes] = []
    room = size
    with Path(extent.path).open("rb", buffering=0) as file:
        passing = crowds_out(os.fstat(file.fileno()).st_size)
        for span in ranges:
            start, skip = span.start + skip, max(skip - len(span), 0)
            while start < span.stop:
                part = os.pread(file.fileno(), min(room, span.stop - start), extent.offset + start)
                if not part:
                    raise OSError(errno.EIO, "It ends too soon", extent.path)
                if passing:
                    uncache(file.fileno(), extent.offset + start, len(part))
                parts.append(part)
                start, room = start + len(part), room - len(part)
                if not room:
                    yield b"".join(parts)
                    parts, room = [], size
    if parts:
        yield b"".join(parts)


def digest(extent: Extent, size: int, advance: Callable[[bytes], None] = lambda _: None) -> str:
    """Empty if the bytes cannot all be read."""
    hasher = hashlib.sha256()
    try:
        for piece in pieces(extent, [range(size)], _PIECE):
            hasher.update(piece)
            advance(piece)
    except OSError:
        return ""
    return hasher.hexdigest()


def digests(parts: Sequence[tuple[Blob, Extent]], what: str, progress: Progress) -> dict[str, str]:
    """By the hash that each blob claims, the one that its bytes have."""

    def one(part: tuple[Blob, Extent], advance: Callable[[bytes], None]) -> str:
        return digest(part[1], part[0].size, advance)

    found = in_parallel(one, parts, sum(blob.size for blob, _ in parts), what, progress)
    return {blob.sha256: each for (blob, _), each in zip(parts, found, strict=True)}


def in_parallel(
    work: Callable[[T, Callable[[bytes], None]], Result],
    items: Sequence[T],
    total: int,
    what: str,
    progress: Progress,
) -> list[Result]:
    """The work reports each piece that it has read, of `total` bytes for all the items."""
    if total <= _PIECE:
        return [work(item, lambda _: None) for item in items]
    done, counting, over = 0, threading.Lock(), False

    def advance(piece: bytes) -> None:
        nonlocal done
        with counting:
            if over:
                raise CancelledError
            done += len(piece)
            progress(what, done, total)

    with ThreadPoolExecutor(THREADS) as pool:
        try:
            return list(pool.map(lambda item: work(item, advance), items))
        finally:
            over = True


def true_hashes(model: Model, progress: Progress, known: Mapping[str, str] = {}) -> dict[str, str]:
    """For each stand-in of a model that is not hashed. Those in `known` are not read."""
    parts = [(b, model.extents[b.sha256]) for b in model.manifest.blobs if b.sha256 not in known]
    found = digests(parts, "Hashing the weights", progress)
    for blob, extent in parts:
        if not found[blob.sha256]:
            raise UsageError(f"{extent.path} cannot be read as far as the end of {blob.name}.")
    return {**known, **found}


def with_hashes(model: Model, hashes: Mapping[str, str]) -> Model:
    blobs = tuple(replace(blob, sha256=hashes[blob.sha256]) for blob in model.manifest.blobs)
    extents = {hashes[key]: extent for key, extent in model.extents.items()}
    manifest = replace(model.manifest, blobs=blobs, hashed=True)
    return replace(model, manifest=manifest, extents=extents)
