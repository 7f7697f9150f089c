"""Where a prompt's images lie, and what that means for its windows.

An image is laid out as some tokens and some tiles. Each row of a tile has a position, like a token,
and an ordinary token stands in for it. Only the prefix cache and the stages tell it from text.
"""

import hashlib
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate

from msgspec import Struct
from msgspec.structs import replace

from stagemesh.windows import Tile

AHEAD = 2
"""So many of a sequence's tiles are encoded before their turn."""


class Picture(Struct, frozen=True):
    """An image's file, as its caller sent it."""

    key: bytes
    """A hash of the caller and the file."""
    data: bytes
    param: str


class Placed(Struct, frozen=True):
    """The tile of this number in a picture, at a position in a prompt."""

    start: int
    tile: Tile
    picture: Picture
    number: int

    @property
    def end(self) -> int:
        return self.start + self.tile.rows

    @property
    def mark(self) -> int:
        """What the prefix cache sees at each of its positions. No token's id is negative."""
        digest = hashlib.sha256(self.picture.key + str(self.number).encode()).digest()
        return -1 - (int.from_bytes(digest[:8]) >> 1)


class Tiles:
    """One sequence's, with the rows of those that are about to be sent."""

    def __init__(self, placed: Sequence[Placed]) -> None:
        self._placed = placed
        self._ends = [each.end for each in placed]
        self._lags = [0, *accumulate(each.tile.rows - each.tile.span for each in placed)]
        self._rows: dict[int, bytes] = {}

    def marked(self, tokens: Sequence[int]) -> list[int]:
        marks = list(tokens)
        for each in self._placed:
            marks[each.start : each.end] = [each.mark] * each.tile.rows
        return marks

    def at(self, position: int) -> Placed | None:
        return next((each for each in self._coming(position, 1) if each.start <= position), None)

    def stretch(self, position: int, most: int) -> int:
        """How many positions from here could share a window now: text, or one tile's rows."""
        for each in self._coming(position, 1):
            if position < each.start:
                return each.start - position
            return each.end - position if each.start in self._rows else 0
        return most

    def wanted(self, position: int) -> Placed | None:
        """The next to encode. One that the prefix cache has spared is never asked for."""
        return next((e for e in self._coming(position, AHEAD) if e.start not in self._rows), None)

    def give(self, placed: Placed, rows: bytes) -> None:
        self._rows[placed.start] = rows

    def part(self, position: int, length: int) -> tuple[Tile | None, int]:
        """The part of a tile that a window here holds, if any, and its `lag`."""
        lag = self._lags[bisect_right(self._ends, position)]
        if not (placed := self.at(position)):
            return None, lag
        first, offsets = position - placed.start, placed.tile.offsets
        part = replace(placed.tile, rows=length, offsets=offsets[4 * first : 4 * (first + length)])
        return part, lag + first * bool(offsets)

    def take(self, position: int, length: int) -> bytes:
        """The rows of a window. They are forgotten with their tile's last."""
        placed = self.at(position)
        assert placed
        rows, first = self._rows[placed.start], position - placed.start
        if position + length == placed.end:
            del self._rows[placed.start]
        size = len(rows) // placed.tile.rows
        return rows[first * size : (first + length) * size]

    def _coming(self, position: int, count: int) -> Sequence[Placed]:
        first = bisect_right(self._ends, position)
        return self._placed[first : first + count]
