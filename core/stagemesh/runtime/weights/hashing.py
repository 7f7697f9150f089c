"""Hashes blobs where they lie, on a few threads. All of it blocks."""

import hashlib
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from msgspec.structs import replace

from stagemesh.backend import Blob, Extent, Model, Progress
from stagemesh.errors import UsageError

CHECKING = "Checking the weights"
THREADS = 4
_PIECE = 1 << 20


def digest(extent: Extent, size: int, advance: Callable[[int], None] = lambda _: None) -> str:
    """Empty if the bytes cannot all be read."""
    hasher = hashlib.sha256()
    try:
        with Path(extent.path).open("rb") as file:
            file.seek(extent.offset)
            for start in range(0, size, _PIECE):
                wanted = min(_PIECE, size - start)
                if len(piece := file.read(wanted)) < wanted:
                    return ""
                hasher.update(piece)
                advance(wanted)
    except OSError:
        return ""
    return hasher.hexdigest()


def digests(parts: Sequence[tuple[Blob, Extent]], what: str, progress: Progress) -> dict[str, str]:
    """By the hash that each blob claims, the one that its bytes have."""
    total = sum(blob.size for blob, _ in parts)
    if total <= _PIECE:
        return {blob.sha256: digest(extent, blob.size) for blob, extent in parts}
    done, counting, over = 0, threading.Lock(), False

    def advance(size: int) -> None:
        nonlocal done
        with counting:
            if over:
                raise InterruptedError
            done += size
            progress(what, done, total)

    with ThreadPoolExecutor(THREADS) as pool:
        try:
            found = pool.map(lambda part: digest(part[1], part[0].size, advance), parts)
            return {blob.sha256: each for (blob, _), each in zip(parts, found, strict=True)}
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
