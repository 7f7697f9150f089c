"""Turns what followed several earlier places into one draft, with a chance for each token."""

from functools import cache
from itertools import compress, count
from operator import ne

from stagemesh_suffix.memory import Passage

Source = tuple[float, int, Passage, int]
"""A place to copy from: its worth in matching tokens, how many do match, a passage, an offset."""

Voter = tuple[float, list[int]]
"""A source's worth, and what followed it."""

_LONG = 100  # A match any longer is no surer.
_HOPELESS = 0.1  # A draft ends once elections alone have made it this unlikely.


def vote(voters: list[Voter]) -> tuple[list[int], list[float]]:
    """`voters` come best first. Each drops out at the first token on which it is outvoted."""
    tokens: list[int] = []
    chances: list[float] = []
    shares = 1.0
    while True:
        worth, leader = voters[0]
        start, end = len(tokens), _agreement(voters) if len(voters) > 1 else len(leader)
        by_length = _chances(len(voters))
        tokens += leader[start:end]
        chances += by_length[int(worth) + start : int(worth) + end]
        chances += by_length[-1:] * (end - len(chances))
        voters = [voter for voter in voters if len(voter[1]) > end]
        if not voters or shares < _HOPELESS:
            return tokens, chances
        token, share = _elect(voters, end)
        voters = [voter for voter in voters if voter[1][end] == token]
        tokens.append(token)
        chances.append(share * by_length[min(int(voters[0][0]) + end, _LONG)])
        shares *= share


def _agreement(voters: list[Voter]) -> int:
    """How far all agree: as far as the first and the last in sorted order do."""
    texts = [text for _, text in voters]
    first, last = min(texts), max(texts)
    if first == last:
        return len(first)
    return next(compress(count(), map(ne, first, last)), len(first))


def _elect(voters: list[Voter], at: int) -> tuple[int, float]:
    """A match twice as long outvotes any crowd, but the crowd still lowers its share."""
    votes: dict[int, float] = {}
    for worth, text in voters:
        votes[text[at]] = votes.get(text[at], 0) + worth**4
    token = max(votes, key=votes.__getitem__)
    agreeing = everyone = 0.0
    for worth, text in voters:
        everyone += worth + at
        if text[at] == token:
            agreeing += worth + at
    return token, agreeing / everyone


@cache
def _chances(agreeing: int) -> list[float]:
    """By the length of the match. Fitted to a mix of edits, records and chat."""
    odds = ((length + 0.5) ** 1.4 * agreeing**0.5 / 3 for length in range(_LONG + 1))
    return [each / (1 + each) for each in odds]
