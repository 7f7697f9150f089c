"""One request's tokens: those committed, those guessed, and how far they have been sent."""

import math
from collections import deque
from collections.abc import Sequence as Tokens

from stagemesh.decoding.acceptance import Odds
from stagemesh.decoding.slots import Slot
from stagemesh.decoding.steps import Job, Step
from stagemesh.windows import Opening, Outcome, Window


class Sequence:
    """A window closes the gap between `sent` and the end of `tokens + guessed`.

    That one rule is a prompt's chunks, a plain token, a draft, and the replay after a failover.
    """

    slot: Slot

    def __init__(self, job: Job) -> None:
        self.job = job
        self.tokens = list(job.prompt)
        self.guessed: list[int] = []
        """Drafted tokens in flight, which follow `tokens`."""
        self.sent = 0
        self.returns: deque[float] = deque()
        """When each of its windows in flight should be back."""
        self.cached: int | None = None
        self.chunk = 0
        self.strikes = 0
        """Stages that have crashed under it since it last made progress."""
        self.plain = 0
        """Tokens since a drafted one was accepted."""
        self.native: Tokens[int] = ()
        """The MTP head's draft, if it follows `tokens`."""
        self.offer: Tokens[int] | None = None
        """The draft that follows `guessed`. None until the proposer has been asked."""
        self.odds: list[Odds] = []
        """For `guessed`, then for `offer`."""
        self.revision = 0
        """Raised whenever a draft that is being made would no longer fit."""
        self._unsent: Tokens[int] = ()
        self._opened = False

    def start(self, slot: Slot, position: int) -> None:
        self.slot, self.sent, self._opened = slot, position, False
        if self.cached is None:
            self.cached = position
        self.returns.clear()
        self._forget_guesses()

    @property
    def behind(self) -> int:
        """Committed tokens that have not been sent."""
        return max(len(self.tokens) - self.sent, 0)

    @property
    def room(self) -> int:
        """How many more guesses could still be part of the answer."""
        end = len(self.job.prompt) + self.job.max_tokens
        return end - 1 - len(self.tokens) - len(self.guessed)

    def chances(self) -> list[float]:
        return [odds.chance for odds in self.odds[len(self.guessed) :]]

    def chance_of_guesses(self) -> float:
        return math.prod(odds.chance for odds in self.odds[: len(self.guessed)])

    def set_offer(self, tokens: Tokens[int], odds: list[Odds]) -> None:
        self.offer, self._unsent = tokens, tokens
        self.odds[len(self.guessed) :] = odds

    def window(
        self, sure: int, drafted: int = 0, checkpoint: int | None = None, onward: int = 0
    ) -> Window:
        """The next `sure` committed tokens, then `drafted` of the offer."""
        tokens = self.tokens[self.sent : self.sent + sure]
        outputs, opening = 0, None
        if sure == self.behind:
            offer = self.offer or ()
            tokens += offer[:drafted]
            self.guessed += offer[:drafted]
            outputs = drafted + min(sure, 1)
            self._unsent, self.native = offer[drafted:], ()
            # Asking again with nothing new would only give the same empty answer.
            self.offer = None if offer else ()
            self.revision += 1
            if not self._opened and not self.job.embed:
                answer = self.tokens[len(self.job.prompt) :]
                opening, self._opened = (
                    Opening(self.job.sampling, self.job.constraint, answer),
                    True,
                )
        slot, embed = self.slot, self.job.embed
        window = Window(
            slot.number, slot.epoch, self.sent, tokens, outputs, opening, checkpoint, embed, onward
        )
        self.sent += len(tokens)
        slot.sent(window)
        return window

    def commit(self, window: Window, outcome: Outcome) -> Step | None:
        """Take the outcome of its oldest window in flight."""
        self.returns.popleft()
        if not window.outputs:
            self.slot.confirm(window, window.position + len(window.tokens))
            return None
        self.strikes = 0
        if self.job.embed:
            return Step(tokens=(), embedding=outcome.embedding, finish="stop")

        tokens = outcome.tokens
        matched = self._learn(tokens)
        accepted, drafted = min(matched, len(self.guessed)), min(len(self.guessed), window.outputs)
        self.tokens += tokens
        self.plain = 0 if accepted else self.plain + len(tokens)
        self.slot.confirm(window, len(self.tokens) - 1)
        if accepted == len(tokens):
            del self.guessed[:accepted], self.odds[:accepted]
        else:
            if self.returns:
                self.slot.epoch += 1
                self.returns.clear()
            self.sent = len(self.tokens) - 1
            self._forget_guesses()
            self.native = outcome.draft

        ended = tokens[-1] in self.job.ends and not self.job.sampling.ignore_eos
        full = len(self.tokens) >= len(self.job.prompt) + self.job.max_tokens
        return Step(
            tokens=tokens,
            accepted=accepted,
            drafted=drafted,
            cached=self.cached or 0,
            logprobs=outcome.logprobs,
            finish="stop" if ended else "length" if full else None,
        )

    def _learn(self, tokens: Tokens[int]) -> int:
        """Score the guesses, sent or not: a draft that was turned down still shows its worth."""
        forecast = zip((*self.guessed, *self._unsent), self.odds, tokens, strict=False)
        matched = 0
        for guess, odds, token in forecast:
            odds.observe(guess == token)
            if guess != token:
                break
            matched += 1
        return matched

    def _forget_guesses(self) -> None:
        self.guessed, self.odds, self.offer, self._unsent, self.native = [], [], None, (), ()
        self.revision += 1
