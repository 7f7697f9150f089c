"""One sequence's drafts: the places to copy from, and how far to trust them."""

from collections.abc import Sequence
from copy import copy
from operator import itemgetter

from stagemesh import Draft
from stagemesh_suffix.cursor import NEAR, Cursor
from stagemesh_suffix.memory import Memory, Writer
from stagemesh_suffix.rewrites import WITHIN_A_REWRITE, Rewrites
from stagemesh_suffix.votes import Source, Voter, vote

_PER_MATCHED = 8  # Tokens drafted for each one that matches.
_OUTCLASSED = 3  # A match this many times shorter than the best has no say.


class SuffixDrafter:
    def __init__(self, memory: Memory, shortest: int, longest: int, *, resume: bool) -> None:
        self._memory = memory
        self._writer = Writer(memory)
        self._shortest = shortest
        self._longest = longest
        self._resume = resume
        self._length = 0
        self._cursor: Cursor | None = None
        """None during the prompt, which is not a copy that anyone wants continued."""
        self._rewrites = Rewrites()

    def extend(self, tokens: Sequence[int]) -> None:
        tokens = list(tokens)
        if self._cursor:
            tail = self._writer.tail
            kept = len(tail)
            tail += tokens  # A repeating phrase is copied from the tokens just before it.
            self._follow(self._cursor, tokens, committed=True)
            del tail[kept:]
        self._writer.write(tokens)
        self._length += len(tokens)

    def propose(self, guessed: Sequence[int], limit: int) -> Draft:
        cursor = self._cursor = self._cursor or Cursor()
        context, tail = self._writer.context, self._writer.tail
        kept = len(tail)
        if guessed:
            tail += guessed
            if not (cursor := copy(cursor)).skip(guessed):
                self._follow(cursor, guessed, committed=False)
            context = self._memory.after(context, guessed)
        sources = self._sources(cursor, context, self._length + len(guessed))
        voters = self._voters(sources, limit) if sources else []
        del tail[kept:]
        if not voters:
            return Draft()

        tokens, chances = vote(voters)
        self._rewrites.apply(cursor.owed[-1] if cursor.owed else cursor.last, tokens, chances)
        if cursor.owed:
            tokens[:0], chances[:0] = cursor.owed, [WITHIN_A_REWRITE] * len(cursor.owed)
        del tokens[limit:], chances[limit:]
        return Draft(tokens, chances)

    def _follow(self, cursor: Cursor, tokens: Sequence[int], *, committed: bool) -> None:
        context, done = self._writer.context, 0
        for at, token in enumerate(tokens, 1):
            if cursor.step(token, self._rewrites, learn=committed):
                continue
            if self._resume:
                cursor.break_off(self._shortest)
            context, done = self._memory.after(context, tokens[done:at]), at
            cursor.run, cursor.passage = 0, []
            if sources := self._sources(cursor, context, self._length + at):
                _, cursor.run, cursor.passage, cursor.offset = sources[0]

    def _sources(self, cursor: Cursor, context: int, length: int) -> list[Source]:
        """The longest matches and the cursor's places, the best first, and each once."""
        found = cursor.sources()
        if not cursor.owed:
            longest = min(self._longest, length)
            shortest = max(self._shortest, min(cursor.run, longest) // _OUTCLASSED)
            for run, passage, offset in self._memory.matches(context, shortest, longest):
                near = cursor.gap and cursor.is_near(passage, offset)
                found.append((run + NEAR * cursor.pull if near else run, run, passage, offset))
        if len(found) < 2:
            return found
        found.sort(key=itemgetter(0), reverse=True)
        places: dict[tuple[int, int], Source] = {}
        for source in found:
            places.setdefault((id(source[2]), source[3]), source)
        return list(places.values())

    def _voters(self, sources: list[Source], limit: int) -> list[Voter]:
        best = sources[0][0]
        limit = min(limit, _PER_MATCHED * (1 + int(best)))
        voters = []
        for worth, _, passage, offset in sources:
            if worth * _OUTCLASSED < min(best, self._longest):
                break
            following = passage[offset : offset + limit]
            if len(following) < limit and passage is self._writer.tail:
                following = (following * (limit // len(following) + 1))[:limit]
            voters.append((worth, following))
        return voters
