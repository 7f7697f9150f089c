"""A sequence's draft: the part that is in flight, the part on offer, and the odds of each token."""

import math
from collections.abc import Sequence

from stagemesh.decoding.acceptance import Odds


class DraftState:
    """In order, a sequence is its committed tokens, then `guessed`, then `offer`."""

    def __init__(self) -> None:
        self.guessed: list[int] = []
        """Drafted tokens in flight."""
        self.offer: Sequence[int] | None = None
        """What could be sent next. None until the proposer has been asked."""
        self.mtp: Sequence[int] = ()
        """The MTP head's draft, if it follows the committed tokens. The next offer starts so."""
        self.revision = 0
        """Raised whenever a draft that is being made would no longer fit."""
        self.since_accepted = 0
        """Tokens committed since a drafted one was."""
        self._odds: list[Odds] = []
        """For `guessed`, then for `_unsent`."""
        self._unsent: Sequence[int] = ()

    def chances(self) -> list[float]:
        """Of each token on offer."""
        return [odds.chance for odds in self._odds[len(self.guessed) :]]

    def chance_of_guesses(self) -> float:
        return math.prod(odds.chance for odds in self._odds[: len(self.guessed)])

    def set_offer(self, tokens: Sequence[int], odds: list[Odds]) -> None:
        self.offer, self._unsent = tokens, tokens
        self._odds[len(self.guessed) :] = odds

    def take(self, count: int) -> Sequence[int]:
        """The first tokens on offer, which are now in flight. The rest is withdrawn."""
        offer = self.offer or ()
        self.guessed += offer[:count]
        self._unsent, self.mtp = offer[count:], ()
        # Asking again with nothing new would only give the same empty answer.
        self.offer = None if offer else ()
        self.revision += 1
        return offer[:count]

    def verify(self, tokens: Sequence[int]) -> int:
        """How many of these newly committed tokens had been guessed. Those leave the draft."""
        accepted = min(self._learn(tokens), len(self.guessed))
        self.since_accepted = 0 if accepted else self.since_accepted + len(tokens)
        del self.guessed[:accepted], self._odds[:accepted]
        return accepted

    def reset(self, mtp: Sequence[int] = ()) -> None:
        self.guessed, self._odds, self.offer, self._unsent, self.mtp = [], [], None, (), mtp
        self.revision += 1

    def _learn(self, tokens: Sequence[int]) -> int:
        """Score the guesses, sent or not: a draft that was turned down still shows its worth."""
        forecast = zip((*self.guessed, *self._unsent), self._odds, tokens, strict=False)
        matched = 0
        for guess, odds, token in forecast:
            odds.observe(guess == token)
            if guess != token:
                break
            matched += 1
        return matched
