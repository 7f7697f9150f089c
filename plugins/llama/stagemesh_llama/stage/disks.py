"""Experts that stay on disk: which can, and how fast a disk gives them."""

import fcntl
import mmap
import os
import random
import re
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from stagemesh import DiskNeeds, Manifest, Model, Store
from stagemesh_llama.binding import ffi

_MATRICES = re.compile(r"blk\.(\d+)\.ffn_(?:up|down|gate|gate_up)_(?:ch)?exps\.weight")
READERS = 4
"""As in `native/stage/experts/experts.cpp`."""
PIECE, _HUGE_PAGE = 1 << 20, 2 << 20
_TRIAL_PIECES, _TRIAL_SECONDS = 256, 2.0


def disk_blobs(manifest: Manifest) -> dict[str, int]:
    """With the layer of each. A drafter's experts stay in memory."""
    found = (_MATRICES.fullmatch(blob.name) for blob in manifest.blobs)
    return {each[0]: int(each[1]) for each in found if each and int(each[1]) < manifest.layers}


def disk_needs(manifest: Manifest) -> DiskNeeds | None:
    """The cache has places of each size, and must hold any one layer's."""
    if not (layers := disk_blobs(manifest)):
        return None
    counts = Counter((b.size, layers[b.name]) for b in manifest.blobs if b.name in layers)
    most = {size: count for (size, _), count in sorted(counts.items(), key=lambda item: item[1])}
    least = sum(size * count for size, count in most.items())
    return DiskNeeds(tuple(layers), least + least // 32)  # each place is padded to whole blocks


def disk_speed(store: Store, model: Model | None) -> float:
    """Of the disk with that model's experts, or else the store's. Each is measured once."""
    weights = model and _file_of_experts(model)
    key = f"disk speed 1 of {weights.stat().st_dev if weights else 'the store'}"
    if not (kept := store.find(key)):
        with store.make(key) as trial:
            speed = read_speed(weights or _filled(trial))
            trial.write_text(repr(speed), encoding="ascii")
        return speed
    return float(kept.read_bytes())


def _file_of_experts(model: Model) -> Path | None:
    """Blobs that came from a peer are in the store."""
    names = disk_blobs(model.manifest)
    extents = (model.extents.get(b.sha256) for b in model.manifest.blobs if b.name in names)
    return next((Path(extent.path) for extent in extents if extent and extent.offset), None)


def _filled(path: Path) -> Path:
    """With bytes that no file system can compress. A slow disk gets fewer."""
    deadline = time.monotonic() + _TRIAL_SECONDS
    with path.open("wb", buffering=0) as file:
        while file.tell() < _TRIAL_PIECES * PIECE and time.monotonic() < deadline:
            file.write(os.urandom(16 * PIECE))
            os.fsync(file.fileno())
    return path


def _buffers() -> list[memoryview]:
    """In huge pages, as the cache is."""
    memory = mmap.mmap(-1, READERS * PIECE + _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    memory.write(bytes(len(memory)))
    first = -int(ffi.cast("uintptr_t", ffi.from_buffer(memory))) % _HUGE_PAGE
    return [memoryview(memory)[first + n * PIECE :][:PIECE] for n in range(READERS)]


def read_speed(path: Path, pieces: int = _TRIAL_PIECES) -> float:
    """Bytes a second, for pieces from all over the file that are read as a stage reads experts."""
    with path.open("rb", buffering=0) as file:
        descriptor, places = file.fileno(), range(0, max(path.stat().st_size, 1), PIECE)
        if sys.platform == "darwin":
            fcntl.fcntl(descriptor, fcntl.F_NOCACHE, 1)
        else:
            os.posix_fadvise(descriptor, 0, pieces * PIECE, os.POSIX_FADV_DONTNEED)
            with suppress(OSError):  # some file systems have no direct reads
                fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_DIRECT)
        offsets = iter(random.sample(places, min(pieces, len(places))))

        def read(buffer: memoryview) -> int:
            done = 0
            for offset in offsets:
                done += os.preadv(descriptor, [buffer], offset)
                if time.perf_counter() > start + _TRIAL_SECONDS * pieces / _TRIAL_PIECES:
                    break
            return done

        buffers = _buffers()
        with ThreadPoolExecutor(READERS) as readers:
            start = time.perf_counter()
            return sum(readers.map(read, buffers)) / (time.perf_counter() - start)
