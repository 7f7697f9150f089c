"""The hashes of slices that this node can vouch for. All of it blocks."""

import hashlib
import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping

import msgspec

from stagemesh.backend import Blob, Progress
from stagemesh.runtime.weights.hashing import digest, in_parallel
from stagemesh.runtime.weights.library import Library, Weights
from stagemesh.runtime.weights.records import Sliced
from stagemesh.runtime.weights.slices import Cut

KEPT = 32
"""How many are remembered of a model, for each of its blobs. The oldest go first."""


class SliceHashes:
    def __init__(self, library: Library) -> None:
        self._library = library
        self._stored = library.store.sliced
        self._writing = threading.Lock()

    def recall(self, weights: Weights, cuts: Collection[Cut]) -> dict[Cut, str]:
        hashes = self._read(weights)
        return {cut: sha256 for cut in cuts if (sha256 := hashes.get(_key(cut)))}

    def remember(self, weights: Weights, found: Mapping[Cut, str]) -> None:
        manifest = weights.manifest
        with self._writing:
            hashes = self._read(weights) | {_key(cut): sha256 for cut, sha256 in found.items()}
            newest = dict([*hashes.items()][-KEPT * len(manifest.blobs) :])
            self._stored.put(Sliced(weights.model, str(manifest.bare_sha256), newest))

    def compute(
        self, weights: Weights, cuts: Collection[Cut], progress: Progress
    ) -> dict[Cut, str]:
        """Of those whose blobs are here and sound. Each blob is read once, for all its cuts.

        Its own hash is checked in the same pass: else damage would get a hash, and pass for good.
        """
        library, by_blob = self._library, defaultdict[str, list[Cut]](list)
        for cut in cuts:
            by_blob[cut.blob].append(cut)
        blobs = [*{b.sha256: b for b in weights.manifest.blobs if b.sha256 in by_blob}.values()]

        def sift(blob: Blob, advance: Callable[[bytes], None]) -> dict[Cut, str]:
            sieves = {cut: _Sieve(cut) for cut in by_blob[blob.sha256]}

            def feed(piece: bytes) -> None:
                advance(piece)
                for sieve in sieves.values():
                    sieve.feed(piece)

            if digest(located[blob.sha256], blob.size, feed) != blob.sha256:
                library.doubt([blob])
                return {}
            return {cut: sieve.hasher.hexdigest() for cut, sieve in sieves.items()}

        with library.using(blobs):
            located = library.located(blobs)
            here = [blob for blob in blobs if blob.sha256 in located]
            total = sum(blob.size for blob in here)
            sifted = in_parallel(sift, here, total, "Hashing the shares", progress)
        if found := {cut: sha256 for each in sifted for cut, sha256 in each.items()}:
            self.remember(weights, found)
        return found

    def _read(self, weights: Weights) -> dict[str, str]:
        stored = self._stored.get(str(weights.manifest.bare_sha256))
        return stored.hashes if stored else {}


class _Sieve:
    """Is fed all of a blob, and hashes one slice of it."""

    def __init__(self, cut: Cut) -> None:
        self.hasher = hashlib.sha256()
        self._ranges = cut.ranges()
        self._next = next(self._ranges, None)
        self._fed = 0

    def feed(self, piece: bytes) -> None:
        view, start = memoryview(piece), self._fed
        self._fed += len(piece)
        while self._next and self._next.start < self._fed:
            self.hasher.update(view[max(self._next.start - start, 0) : self._next.stop - start])
            if self._next.stop > self._fed:
                return
            self._next = next(self._ranges, None)


def _key(cut: Cut) -> str:
    return hashlib.sha256(msgspec.json.encode(cut)).hexdigest()[:32]
