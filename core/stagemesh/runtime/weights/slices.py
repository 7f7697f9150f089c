"""A slice is one node's part of a blob. It is a blob too, with a hash of its own."""

from collections.abc import Iterator, Mapping, Sequence

from msgspec import Struct

from stagemesh.backend import Blob
from stagemesh.errors import MeshError
from stagemesh.sharing import Share, Slicing

MOST_RANGES = 1 << 20
"""In one slice. A peer describes it, and each costs a call to read."""


class Cut(Struct, frozen=True, array_like=True):
    """Which bytes of which blob. Shares that come to the same units have the same cut."""

    blob: str
    """Its hash."""
    slicing: Slicing
    start: int
    end: int

    @property
    def size(self) -> int:
        return self.slicing.size(self._share)

    def ranges(self) -> Iterator[range]:
        return self.slicing.ranges(self._share)

    def fits(self, blob: Blob) -> bool:
        """Ask this first, of one that came from a peer."""
        units, parts, matrices = self.slicing.units, self.slicing.parts, self.slicing.matrices
        return (
            self.blob == blob.sha256
            and 0 <= self.start < self.end <= units
            and 0 < len(parts) * matrices <= MOST_RANGES
            and all(part > 0 and part % units == 0 for part in parts)
            and sum(parts) * matrices == blob.size
        )

    @property
    def _share(self) -> Share:
        return Share((self.start, self.end - self.start, self.slicing.units - self.end), 1)


class Slice(Blob, frozen=True):
    cut: Cut


class Portion(Struct, frozen=True):
    """What a node needs of its stage's blobs. It needs whole all that this does not name."""

    slices: Mapping[str, tuple[Cut, str]] = {}
    """By the blob's name, each with its hash. The whole blob will do as well."""
    unneeded: frozenset[str] = frozenset()

    def select(self, blobs: Sequence[Blob]) -> dict[Blob, Blob]:
        """Each of the stage's blobs that the node needs, with the least of it that will do."""
        if strange := {*self.slices, *self.unneeded} - {blob.name for blob in blobs}:
            raise MeshError(f"its share names {min(strange)!r}, which is no blob of the stage")
        return {blob: self._least(blob) for blob in blobs if blob.name not in self.unneeded}

    def _least(self, blob: Blob) -> Blob:
        if blob.name not in self.slices:
            return blob
        cut, sha256 = self.slices[blob.name]
        if not cut.fits(blob):
            raise MeshError(f"its share of {blob.name} does not fit that blob")
        return Slice(blob.name, sha256, cut.size, blob.layers, cut)
