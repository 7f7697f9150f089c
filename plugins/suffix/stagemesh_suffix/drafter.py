"""One sequence's drafts: which earlier places to copy from, and how far to trust them."""

from array import array
from collections.abc import Sequence
from typing import NamedTuple

from stagemesh import Draft
from stagemesh_suffix.memory import Match, Memory, Passage, Writer, agreement

_PROMPT_PIECE = 128  # More tokens at once than any window commits.
_REACH = 24  # An edit adds or removes at most this many tokens.
_SOLID = 6  # A copy of this many tokens is worth coming back to.
_NOWHERE: Passage = array("I")
_CHANCES = [1 - 1.6 / (length + 2.4) for length in range(2048)]


class Copy(NamedTuple):
    """Where the sequence is copying from, and where it last broke off a solid copy."""

    source: Match = (0, _NOWHERE, 0)
    left: Match = (0, _NOWHERE, 0)
    since: int = 0


class SuffixDrafter:
    def __init__(self, memory: Memory, shortest: int, longest: int, *, resume: bool) -> None:
        self._memory = memory
        self._writer = Writer(memory)
        self._shortest = shortest
        self._longest = longest
        self._resume = resume
        self._copy = Copy()

    def extend(self, tokens: Sequence[int]) -> None:
        fresh = array("I", tokens)
        writer = self._writer
        if len(fresh) > _PROMPT_PIECE:
            self._copy = Copy()
        else:
            kept = len(writer.tail)
            writer.tail.extend(fresh)
            self._copy = self._follow(fresh)
            del writer.tail[kept:]
        writer.write(fresh)

    def propose(self, guessed: Sequence[int], limit: int) -> Draft:
        writer = self._writer
        if writer.length + len(guessed) < self._shortest:
            return Draft()
        ahead = array("I", guessed)
        kept = len(writer.tail)
        writer.tail.extend(ahead)
        copy = self._follow(ahead)
        context = self._memory.after(writer.context, ahead)
        sources = self._sources(context, copy, writer.length + len(ahead))
        draft = self._vote(sources, limit) if sources else Draft()
        del writer.tail[kept:]
        return draft

    def _follow(self, tokens: Passage) -> Copy:
        if not tokens:
            return self._copy
        (run, passage, offset), left, since = self._copy
        context, done = self._writer.context, 0
        while True:
            agreed = agreement(passage, offset, tokens, done)
            run, offset, since = run + agreed, offset + agreed, since + agreed
            if done + agreed == len(tokens):
                return Copy((run, passage, offset), left, since)
            if run >= max(_SOLID, self._shortest):
                left, since = (run, passage, offset), 0
            context = self._memory.after(context, tokens[done : done + agreed + 1])
            done, since = done + agreed + 1, since + 1
            resumed = self._resumed(left, since, tokens[done - 1])
            sources = self._sources(context, Copy(resumed), self._writer.length + done)
            run, passage, offset = sources[0] if sources else (0, _NOWHERE, 0)

    def _resumed(self, left: Match, since: int, token: int) -> Match:
        _, passage, offset = left
        if self._resume and since <= _REACH and passage:
            near = passage[offset : offset + _REACH]
            if token in near:
                return 1, passage, offset + near.index(token) + 1
            if since == 1:
                return 0, passage, offset + 1
        return 0, _NOWHERE, 0

    def _sources(self, context: int, copy: Copy, length: int) -> list[Match]:
        run, passage, offset = copy.source
        found = self._memory.matches(context, self._shortest) if length >= self._shortest else []
        longest = min(self._longest, length)
        sources = [copy.source] if offset < len(passage) else []
        for matched, other, at in found:
            if at == offset and other is passage:
                sources[0] = max(run, min(matched, longest)), passage, offset
            else:
                sources.append((min(matched, longest), other, at))
        sources.sort(key=lambda source: -source[0])
        return sources

    def _vote(self, sources: list[Match], limit: int) -> Draft:
        limit = min(limit, 8 + 8 * sources[0][0])
        voters = []
        for length, passage, offset in sources:
            following = passage[offset : offset + limit]
            if len(following) < limit and passage is self._writer.tail:
                following = (following * (limit // len(following) + 1))[:limit]
            voters.append((min(length, 64), following))
        tokens: list[int] = []
        chances: list[float] = []
        while voters:
            length, leader = voters[0]
            at = len(tokens)
            agreed = min([agreement(leader, at, other, at) for _, other in voters])
            tokens += leader[at : at + agreed]
            chances += _CHANCES[length + at : length + at + agreed]
            at += agreed
            voters = [voter for voter in voters if len(voter[1]) > at]
            votes: dict[int, float] = {}
            for length, following in voters:
                weight = (min(length, self._longest) + 1) ** 4
                votes[following[at]] = votes.get(following[at], 0) + weight
            if len(votes) > 1:
                token = max(votes, key=votes.__getitem__)
                voters = [voter for voter in voters if voter[1][at] == token]
                tokens.append(token)
                chances.append(_CHANCES[voters[0][0] + at] * votes[token] / sum(votes.values()))
        return Draft(tokens, chances)
