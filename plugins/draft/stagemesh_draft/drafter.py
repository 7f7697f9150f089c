"""One sequence's text as the draft model sees it, and the window that drafts after it."""

from collections.abc import Sequence
from itertools import takewhile

from msgspec.structs import replace

from stagemesh import Ahead, Ask, Brief, Draft, Opening, Outcome, Window
from stagemesh_draft.slots import Slot

_OPENING_SHARE = 8  # Of the context, what a text that has outgrown it keeps of its start.


class ModelDrafter:
    def __init__(self, vocabulary: int, caller: str) -> None:
        self.caller = caller
        self.text: list[int] = []
        self.slot: Slot | None = None
        self._vocabulary = vocabulary
        self._brief = Brief()
        self._answer: list[int] = []
        self._told = 0
        self._skipped = 0

    def begin(self, brief: Brief) -> None:
        bias = tuple(pair for pair in brief.sampling.logit_bias if pair[0] < self._vocabulary)
        sampling = replace(brief.sampling, logit_bias=bias, logprobs=None)
        sampling = replace(sampling, grammar="", json_schema="")  # each window would repeat them
        if sampling.seed is None:  # the model's draws are not known, so the likeliest is best
            sampling = replace(sampling, temperature=0, dynatemp_range=0, xtc_probability=0, seed=0)
        self._brief = replace(brief, sampling=sampling)

    def extend(self, tokens: Sequence[int]) -> None:
        tokens = self.known(tokens)
        self.text += tokens
        self._answer += tokens[max(self._brief.prompt_length - self._told, 0) :]
        self._told += len(tokens)

    def end(self) -> None:
        if self.slot and self.slot.owner is self:
            self.slot.owner = None

    def known(self, tokens: Sequence[int]) -> list[int]:
        """With a stand-in for each token that the draft model lacks."""
        return [token if 0 <= token < self._vocabulary else 0 for token in tokens]

    def fit(self, context: int, guessed: int) -> bool:
        """Leave out the middle of a text that has outgrown the draft model. True if it did."""
        if len(self.text) + guessed < context or len(self.text) <= context // 2:
            return False
        opening, excess = context // _OPENING_SHARE, len(self.text) - context // 2
        del self.text[opening : opening + excess]
        self._skipped += excess
        return True

    def window(self, ask: Ask, context: int) -> Window | None:
        """It draws as the served model will, and runs ahead for as long as it is sure enough."""
        assert self.slot
        slot, text, guessed = self.slot, self.text, self.known(ask.guessed)
        limit = min(ask.limit, slot.room(len(guessed)), context - len(text) - len(guessed))
        if limit < 1:
            return None
        start = slot.start(text, guessed)
        hint = self.known(ask.hint[: limit - 1]) if slot.rewinds_freely else []
        tokens = [*text[start:], *guessed[max(start - len(text), 0) :], *hint]
        sampling = self._brief.sampling
        counted = sampling.frequency_penalty or sampling.presence_penalty
        penalties = counted or sampling.repeat_penalty != 1 or sampling.dry_multiplier
        answer = [*self._answer, *guessed][-context:] if penalties else []
        prompt = text[: max(len(text) - len(self._answer), 0)] if penalties else []
        before = sampling.looked_at(prompt)
        opening = Opening(sampling, b"", answer, before, skipped=self._skipped)
        ahead = Ahead(limit, ask.floor)
        return Window(slot.number, 0, start, tokens, 1 + len(hint), opening, ahead=ahead)

    def draft_of(self, outcome: Outcome) -> Draft:
        tokens = list(takewhile(lambda token: token < self._vocabulary, outcome.tokens))
        return Draft(tokens, outcome.chances[: len(tokens)] or None)
