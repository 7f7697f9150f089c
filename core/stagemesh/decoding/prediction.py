"""Follows an answer through the text that its caller predicted, across the edits that it makes."""

from collections.abc import Sequence
from copy import copy

from stagemesh.proposer import Brief, Draft

SOLID = 3
"""So many tokens in a row show that the answer is copying from a place."""

REACH = 24
"""Tokens that an edit may skip, for one or two matching tokens to be a sign of where it ends."""

_RECENT = 8
_CHANCES = [1 - 0.7 / (run + 1) ** 1.2 for run in range(64)]


class _Cursor:
    """Text is a character for each token, so that searches run in C."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.at = 0
        self.run = 0
        """Tokens that have matched up to `at`."""
        self._left = 0
        """Where the last solid copy ended."""
        self._gap = 0
        """Tokens since then."""
        self.recent = ""

    def step(self, token: int) -> range:
        """Returns the tokens of the text that this one shows to have been copied."""
        self.recent = self.recent[1 - _RECENT :] + chr(token)
        self._gap += 1
        if self.text.startswith(self.recent[-1], self.at):
            self.at, self.run = self.at + 1, self.run + 1
        else:
            self.at, self.run = self._find()
        if self.run < min(SOLID, len(self.text) - self._left or SOLID):
            return range(0)
        copied = range(self.at - min(self.run, self._gap), self.at)
        self._left, self._gap = self.at, 0
        return copied

    def _find(self) -> tuple[int, int]:
        """The longest match since the break: the first after that place, else the last before."""
        text, left = self.text, self._left
        for length in (_RECENT, 4, 2, 1):
            tail = self.recent[-min(length, self._gap) :]
            if len(tail) > SOLID:
                found = text.find(tail, left)
                found = found if found >= 0 else text.rfind(tail, 0, left)
            else:
                found = text.find(tail, left, left + REACH + self._gap * (len(tail) - 1))
            if found >= 0:
                return found + len(tail), len(tail)
        return left + (self._gap if self._gap <= SOLID else 0), 0  # a replacement, or an insertion


class Prediction:
    """A drafter, which also counts how much of the prediction the answer has repeated."""

    def __init__(self, tokens: Sequence[int] = ()) -> None:
        self.begin(Brief(prediction=tokens))

    def begin(self, brief: Brief) -> None:
        self._tokens = brief.prediction
        self._prompt = brief.prompt_length
        self._cursor = _Cursor("".join(map(chr, self._tokens)))
        self._repeated: set[int] = set()

    @property
    def accepted(self) -> int:
        return len(self._repeated)

    @property
    def rejected(self) -> int:
        return len(self._tokens) - self.accepted

    def extend(self, tokens: Sequence[int]) -> None:
        answer, self._prompt = tokens[self._prompt :], max(self._prompt - len(tokens), 0)
        for token in answer if self._tokens else ():
            self._repeated.update(self._cursor.step(token))

    def propose(self, guessed: Sequence[int], limit: int) -> Draft:
        cursor = copy(self._cursor)
        for token in guessed:
            cursor.step(token)
        tokens = self._tokens[cursor.at : cursor.at + limit]
        # That the answer starts as predicted is as likely as that a short copy goes on.
        run = cursor.run if cursor.recent else SOLID
        chances = _CHANCES[run : run + len(tokens)]
        return Draft(tokens, chances + _CHANCES[-1:] * (len(tokens) - len(chances)))


class Predictions:
    """The proposer of requests that bring their own drafts."""

    def open(self, caller: str) -> Prediction:
        return Prediction()
