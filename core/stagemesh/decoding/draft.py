"""A sequence's draft: what each source expects, the likeliest path through that, and its score."""

import math
from collections.abc import Sequence

from stagemesh.decoding.acceptance import Source
from stagemesh.proposer import Draft


class Forecast:
    """One source's draft, after the guesses that it was given. It follows the committed tokens."""

    __slots__ = ("odds", "source", "start", "tokens")

    def __init__(self, source: Source, given: Sequence[int], draft: Draft) -> None:
        self.source = source
        self.tokens = [*given, *draft.tokens]
        self.start = len(given)
        self.odds = source.odds(draft, self.start)
        """For the tokens from `start` on, which are its own."""

    def meet(self, tokens: Sequence[int]) -> tuple[int, int]:
        """Move past newly committed tokens. Returns how many of its own were right, and wrong.

        It is scored whether or not it was sent, so a source that was turned down can earn its way
        back. One that was wrong is left empty.
        """
        matched, start = 0, self.start
        for guess, token in zip(self.tokens, tokens, strict=False):
            if matched >= start:
                self.odds[matched - start].observe(guess == token)
                self.source.overall.observe(guess == token)
            if guess != token:
                self.tokens, right = [], max(matched - start, 0)
                return right, len(self.odds) - right if matched >= start else 0
            matched += 1
        right, self.start = max(matched - start, 0), max(start - matched, 0)
        del self.tokens[:matched], self.odds[:right]
        return right, 0


class DraftState:
    """In order, a sequence is its committed tokens, then `guessed`, then `offer`."""

    def __init__(self) -> None:
        self.guessed: list[int] = []
        """Drafted tokens in flight."""
        self.offer: list[int] = []
        """What could be sent next: at each step, the token of whichever source is surest."""
        self.chances: list[float] = []
        """Of each token on offer."""
        self.covered: dict[Source, int] = {}
        """How far into the offer each source has had its say."""
        self.verdicts: dict[Source, tuple[int, int]] = {}
        """Tokens that proved right and wrong, until their source is told."""
        self.drought: int | None = None
        """How long it has gone without an accepted token. None until a source has been asked."""
        self.regret = 0.0
        """Seconds that the draft model would have saved, had it read the whole text."""
        self._asked: set[tuple[Source, int]] = set()
        """After how many uncommitted tokens each source has been asked. It would say the same."""
        self._guessed_chances: list[float] = []
        self._forecasts: list[Forecast] = []

    def chance_of_guesses(self) -> float:
        return math.prod(self._guessed_chances)

    def has_asked(self, source: Source, offered: int) -> bool:
        return (source, len(self.guessed) + offered) in self._asked

    def ask(self, source: Source, offered: int) -> list[int]:
        """The guesses to give a source that is to draft after so many tokens of the offer."""
        self._asked.add((source, len(self.guessed) + offered))
        self.drought = self.drought or 0
        return self.guessed + self.offer[:offered]

    def add(
        self, source: Source, given: Sequence[int], draft: Draft, since: Sequence[int] = ()
    ) -> None:
        """Take a source's draft. `since` has been committed while it was being made."""
        if not draft.tokens:
            return
        forecast = Forecast(source, given, draft)
        self._score([forecast], since)
        if not forecast.tokens:
            return
        start, path = forecast.start, forecast.tokens[: forecast.start]
        for older in self._forecasts:
            if older.source is source and older.tokens[:start] == path:  # or it is scored twice
                del older.tokens[start:], older.odds[max(start - older.start, 0) :]
        self._forecasts = [each for each in (*self._forecasts, forecast) if each.odds]
        self._choose()

    def take(self, count: int) -> Sequence[int]:
        """The first tokens on offer, which are now in flight."""
        taken = self.offer[:count]
        if taken:
            self.guessed += taken
            self._guessed_chances += self.chances[:count]
            self._choose()
        return taken

    def verify(self, tokens: Sequence[int]) -> int:
        """How many of these newly committed tokens had been guessed. A miss ends all guesses."""
        accepted = shared_length(tokens, self.guessed)
        if self.drought is not None:
            # Tokens for which no source had anything to say are the surer sign of a drought.
            dryness = len(tokens) * (1 if self._forecasts else 4)
            self.drought = 0 if accepted else self.drought + dryness
        count = len(tokens)
        foreseen = shared_length(tokens, self.guessed + self.offer) == count
        self._asked = {(s, at - count) for s, at in self._asked if foreseen and at > count}
        done = accepted if accepted == count else len(self.guessed)
        del self.guessed[:done], self._guessed_chances[:done]
        if self._forecasts:
            self._score(self._forecasts, tokens)
            self._forecasts = [forecast for forecast in self._forecasts if forecast.tokens]
            self._choose()
        return accepted

    def withdraw(self) -> None:
        """The guesses are no longer in flight, as their topology is gone."""
        self.guessed, self._guessed_chances = [], []
        self._asked.clear()
        self._choose()

    def _score(self, forecasts: Sequence[Forecast], tokens: Sequence[int]) -> None:
        for forecast in forecasts:
            right, wrong = forecast.meet(tokens)
            if right or wrong:
                before = self.verdicts.get(forecast.source, (0, 0))
                self.verdicts[forecast.source] = before[0] + right, before[1] + wrong

    def _choose(self) -> None:
        self.offer, self.chances, self.covered = [], [], {}
        at = len(self.guessed)
        live = [f for f in self._forecasts if len(f.tokens) > at and f.tokens[:at] == self.guessed]
        while claims := [f for f in live if f.start <= at]:
            best = max(claims, key=lambda f: f.odds[at - f.start].chance)
            end = len(best.tokens) if len(live) == 1 else at + 1
            self.offer += best.tokens[at:end]
            self.chances += [odds.chance for odds in best.odds[at - best.start : end - best.start]]
            self.covered |= {forecast.source: len(self.offer) for forecast in claims}
            live = [f for f in live if len(f.tokens) > end and f.tokens[at] == best.tokens[at]]
            at = end


def shared_length(one: Sequence[int], other: Sequence[int]) -> int:
    pairs = enumerate(zip(one, other, strict=False))
    return next((at for at, (a, b) in pairs if a != b), min(len(one), len(other)))
