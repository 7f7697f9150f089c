"""Changes that an answer has made to the text it copies, and may make again: a renamed variable."""

from collections.abc import Iterable
from itertools import compress, count

from msgspec import Struct

from stagemesh_suffix.memory import Passage

WITHIN_A_REWRITE = 0.95
"""The chance of each of its tokens after the first."""

_LONGEST = 6  # Tokens taken out, or put in.


class Rewrite(Struct):
    old: list[int]
    new: list[int]
    made: int = 1
    passed: int = 0
    """Times that it could have been made, and was not."""

    @property
    def chance(self) -> float:
        return (self.made + 0.2) / (self.made + self.passed + 0.9)


class Rewrites:
    def __init__(self) -> None:
        self._replacing: dict[int, Rewrite] = {}
        """By the first token that is replaced."""
        self._following: dict[int, Rewrite] = {}
        """Those that only insert or only delete, by the token before them."""

    def learn(self, before: int, old: list[int], new: list[int]) -> None:
        if old == new or max(len(old), len(new)) > _LONGEST:
            return
        table, key = (self._replacing, old[0]) if old and new else (self._following, before)
        if key not in table:
            table[key] = Rewrite(old, new)
        elif table[key].chance < 0.5:
            # A value that changes each time leaves its record to the next, so that none is drafted.
            table[key] = Rewrite(old, new, passed=table[key].passed + 1)

    def at(self, before: int, passage: Passage, offset: int) -> Rewrite | None:
        """The rewrite that could be made at `offset`, which follows the token `before`."""
        rewrite = self._replacing.get(passage[offset]) or self._following.get(before)
        if not rewrite or passage[offset : offset + len(rewrite.old)] != rewrite.old:
            return None
        inserted = not rewrite.old and passage[offset : offset + len(rewrite.new)] == rewrite.new
        return None if inserted else rewrite

    def apply(self, before: int, tokens: list[int], chances: list[float]) -> None:
        """Make the likely rewrites in a draft, and lower its chances at the others."""
        if not (self._replacing or self._following):
            return
        lasts = [before, *tokens[:-1]]
        sites = {*_places(tokens, self._replacing), *_places(lasts, self._following)}
        untouched = len(tokens)
        for at in sorted(sites, reverse=True):
            rewrite = self.at(lasts[at], tokens, at)
            if not rewrite or (end := at + len(rewrite.old)) > untouched:
                continue
            if rewrite.chance < 0.5:
                chances[at] *= 1 - rewrite.chance
                continue
            tokens[at:end], untouched = rewrite.new, at
            chances[at:end] = [WITHIN_A_REWRITE] * len(rewrite.new)
            if at < len(tokens):
                chances[at] = rewrite.chance


def _places(tokens: list[int], table: dict[int, Rewrite]) -> Iterable[int]:
    return compress(count(), map(table.__contains__, tokens)) if table else ()
