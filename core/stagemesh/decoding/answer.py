"""Turns committed tokens into an answer's deltas: whole characters, cut at the first stop."""

import codecs
from bisect import bisect_left
from collections.abc import Sequence
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from stagemesh.decoding.steps import Step
from stagemesh.requests import Delta, Logprob
from stagemesh.tokenizer import Prompt, Tokenizer


class _Piece(Struct):
    token: int
    text: str
    """The characters that this token completed."""
    drafted: bool
    logprob: Logprob | None


class Answer:
    """Tokens wait here for as long as their text could be the start of a stop string."""

    def __init__(self, tokenizer: Tokenizer, prompt: Prompt, stops: Sequence[str]) -> None:
        self._tokenizer = tokenizer
        self._prompt = prompt
        self._stops = sorted({*stops, *prompt.stops} - {""})
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held: list[_Piece] = []
        self._tail = ""
        """The end of the held text, from where a stop string may have begun."""
        self._called = False
        self.tokens = 0
        self.drafted = 0
        self.accepted = 0
        self.reason: Literal["stop", "length", "tool_calls"] | None = None
        """Set once the answer has ended."""
        self.stop: str | None = None

    def add(self, step: Step) -> Delta:
        """What this step adds to the answer, which may be nothing yet."""
        self.drafted += step.drafted
        for index, token in enumerate(step.tokens):
            drafted = index < step.accepted
            self.tokens += 1
            self.accepted += drafted
            text = self._decoder.decode(self._prompt.piece(token))
            scored = step.logprobs and token not in self._tokenizer.ends
            logprob = self._logprob(step.logprobs[index]) if scored else None
            self._held.append(_Piece(token, text, drafted, logprob))
            if self._stops and self._reaches_stop(text):
                break

        finish = "stop" if self.stop else step.finish
        delta = self._release(final=finish is not None)
        self._called = self._called or bool(delta.calls)
        self.reason = "tool_calls" if finish == "stop" and self._called else finish
        return delta

    def _reaches_stop(self, text: str) -> bool:
        tail = self._tail + text
        found = [(tail.index(stop), stop) for stop in self._stops if stop in tail]
        if found:
            start, self.stop = min(found)
            self._cut(len(tail) - start)
            return True
        while tail and not self._starts_a_stop(tail):
            tail = tail[1:]
        self._tail = tail
        return False

    def _starts_a_stop(self, text: str) -> bool:
        index = bisect_left(self._stops, text)
        return index < len(self._stops) and self._stops[index].startswith(text)

    def _cut(self, characters: int) -> None:
        while characters:
            last = self._held[-1]
            if len(last.text) > characters:
                last.text = last.text[:-characters]
                return
            characters -= len(self._held.pop().text)

    def _release(self, *, final: bool) -> Delta:
        count, doubtful = len(self._held), 0 if final else len(self._tail)
        while doubtful > 0:
            count -= 1
            doubtful -= len(self._held[count].text)
        pieces, self._held = self._held[:count], self._held[count:]

        delta = self._prompt.read([(p.token, p.text.encode()) for p in pieces], final=final)
        drafted = 0
        for piece in pieces:
            if not piece.drafted:
                break
            drafted += len(piece.text)
        logprobs = tuple(piece.logprob for piece in pieces if piece.logprob)
        if drafted or logprobs:
            return replace(delta, drafted=min(drafted, len(delta.text)), logprobs=logprobs)
        return delta

    def _logprob(self, scores: Sequence[tuple[int, float]]) -> Logprob:
        own, *top = (Logprob(token, self._tokenizer.piece(token), score) for token, score in scores)
        return replace(own, top=tuple(top))
