"""Follows the place that an answer is copying from, across the edits that it makes."""

from collections.abc import Sequence

from msgspec import Struct

from stagemesh_suffix.memory import Passage
from stagemesh_suffix.rewrites import Rewrites
from stagemesh_suffix.votes import Source

_REACH = 20  # Tokens that an edit may skip.
_PATIENCE = 128  # Tokens that it may insert.
_SLIGHT = 3  # An edit of this many tokens is slight, and as many matching ones show it has ended.

# Evidence for a place, as the number of matching tokens that it is worth.
NEAR = 4
_FAR = 2
_SAME_LENGTH = 2
_STAYING = 1


class Cursor(Struct):
    """Its lists are replaced and never changed, so a shallow copy can try out guesses."""

    last: int = -1
    """The token that it last stepped over."""
    passage: Passage = []
    offset: int = 0
    run: int = 0
    """Tokens that have matched up to `offset`."""
    owed: list[int] = []
    """The rest of a rewrite, which comes before `offset`."""
    left: Passage = []
    left_at: int = 0
    """Where a copy broke off."""
    pull: float = 0.0
    """How strongly that draws the answer back: nearly 1 after a long copy, or several."""
    gap: list[int] = []
    """The tokens since then. Empty once that copy has been picked up again, or given up."""

    def skip(self, tokens: Sequence[int]) -> bool:
        """Step over all the tokens at once, if they are plainly copied."""
        end = self.offset + len(tokens)
        if self.gap or self.owed or self.passage[self.offset : end] != tokens:
            return False
        self.last, self.offset, self.run = tokens[-1], end, self.run + len(tokens)
        return True

    def step(self, token: int, rewrites: Rewrites, *, learn: bool) -> bool:
        """Step over a token. False if it was not expected, so that a new place is needed."""
        before, self.last = self.last, token
        passage, offset = self.passage, self.offset
        if self.owed:
            expected = self.owed[0] == token
            self.owed = self.owed[1:] if expected else []
            return expected
        if offset >= len(passage):
            return False
        copied = passage[offset] == token
        if not self.gap and (rewrite := rewrites.at(before, passage, offset)):
            end = offset + len(rewrite.old)
            made = not copied and token in (rewrite.new[:1] or passage[end : end + 1])
            if learn:
                rewrite.made += made
                rewrite.passed += not made
            if made:
                self.offset, self.owed = end + (not rewrite.new), rewrite.new[1:]
                return True
        if copied:
            self.offset, self.run = offset + 1, self.run + 1
            if self.gap:
                self._lengthen_gap()
                if self.run >= _SLIGHT and self.is_near(passage, offset):
                    self._close_gap(rewrites if learn else None)
        return copied

    def break_off(self, shortest: int) -> None:
        """Note where the last token left a copy, unless that was only a detour from another."""
        if self.is_near(self.passage, self.offset):
            solid = _SLIGHT - 1
        else:
            solid = 2 * shortest if self.gap else shortest
        if self.run >= solid:
            self.left, self.left_at, self.gap = self.passage, self.offset, [self.last]
            self.pull = max(self.run / (self.run + 5), 0.9 * self.pull)
        elif self.gap:
            self._lengthen_gap()

    def is_near(self, passage: Passage, offset: int) -> bool:
        """Whether this place could be where the copy that was left goes on."""
        reach = _REACH + len(self.gap)
        return bool(self.gap) and passage is self.left and 0 <= offset - self.left_at <= reach

    def sources(self) -> list[Source]:
        """Where it stands, and the ways back to a copy that it has left."""
        found: list[Source] = []
        if self.run and self.offset < len(self.passage):
            found.append((self.run + _STAYING, self.run, self.passage, self.offset))
        left, start, gap = self.left, self.left_at, self.gap
        if not gap:
            return found
        if len(gap) <= _SLIGHT and start + 1 < len(left):
            found.append((_SAME_LENGTH * self.pull / len(gap), 0, left, start + 1))
        near = left[start : min(start + _REACH, len(left) - 1)]
        if self.last in near:
            found.append(self._way_back(near))
        return found

    def _way_back(self, near: list[int]) -> Source:
        """The place just past the break that ends most like the gap."""
        gap, end, best = self.gap, 0, (0, 0, 0)
        for _ in range(near.count(self.last)):
            run, end = 1, near.index(self.last, end) + 1
            while run < end and run < len(gap) and near[end - 1 - run] == gap[-1 - run]:
                run += 1
            worth = run + (NEAR if end - run <= _SLIGHT else _FAR)
            if worth > best[0]:
                best = worth, run, end
        worth, run, end = best
        return worth * self.pull, run, self.left, self.left_at + end

    def _lengthen_gap(self) -> None:
        self.gap = [*self.gap, self.last] if len(self.gap) < _PATIENCE else []

    def _close_gap(self, rewrites: Rewrites | None) -> None:
        run = min(self.run, len(self.gap), self.offset - self.left_at)
        if rewrites:
            old = self.left[self.left_at : self.offset - run]
            rewrites.learn(self.left[self.left_at - 1], old, self.gap[:-run])
        self.gap, self.run = [], self.run + NEAR
