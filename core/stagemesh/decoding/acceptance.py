"""Learns how often drafted tokens are right, for each source and each chance that it claims."""

from bisect import bisect_left
from itertools import pairwise

from stagemesh.proposer import Draft

_CLAIMS = (0.05, 0.15, 0.25, 0.35, 0.45, 0.55, 0.65, 0.75, 0.85, 0.91, 0.95, 0.975, 0.99)
_EDGES = tuple((low + high) / 2 for low, high in pairwise(_CLAIMS))
_DEPTHS = (0, 1, 2, 4, 8, 16)
_DEPTH_PRIORS = (0.5, 0.6, 0.7, 0.8, 0.85, 0.9, 0.95)

LEARNED = 0.7
"""How often a trained drafter is taken to be right, until that has been measured."""

FORCED = 0.95
"""The same for text that a grammar forces, which the model may yet cut into other tokens."""


class Odds:
    """The chance that a token of one kind is right, if all before it are."""

    __slots__ = ("_weight", "chance")

    def __init__(self, prior: float) -> None:
        self.chance = prior
        self._weight = 4 / (1 - prior)  # it takes many hits to tell 0.95 from 0.99

    def observe(self, right: bool) -> None:
        self._weight = min(self._weight + 1, 20 / (1 - min(self.chance, 0.99)))
        self.chance += (right - self.chance) / self._weight


class Source:
    """Where drafts come from: a proposer, the last stage, a grammar or a request's prediction."""

    def __init__(self, prior: float | None = None) -> None:
        """`prior` is for tokens that come with no chance. By default it grows along a draft."""
        self.overall = Odds(prior or LEARNED)
        self._claimed = [Odds(claim) for claim in _CLAIMS]
        self._unclaimed = [Odds(prior or usual) for usual in _DEPTH_PRIORS]

    def odds(self, draft: Draft, depth: int) -> list[Odds]:
        """Tokens without a claim are told apart by how many guesses lie before them."""
        if draft.chances is not None:
            return [self._claimed[bisect_left(_EDGES, chance)] for chance in draft.chances]
        return [self._unclaimed[bisect_left(_DEPTHS, depth + i)] for i in range(len(draft.tokens))]
