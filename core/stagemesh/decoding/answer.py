"""Turns committed tokens into an answer's deltas: whole characters, cut at the first stop."""

import codecs
from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate, takewhile
from typing import Literal

from msgspec.structs import replace

from stagemesh.decoding.steps import Step
from stagemesh.decoding.stops import Piece, Stops
from stagemesh.requests import CallDelta, Delta, Logprob
from stagemesh.tokenizer import Prompt, Tokenizer


class Answer:
    """The template's stop strings end all that the model writes, and the caller's only its text.

    So tokens pass the first, then the prompt's reader, and then the second.
    """

    def __init__(self, tokenizer: Tokenizer, prompt: Prompt, stops: Sequence[str]) -> None:
        self._tokenizer = tokenizer
        self._prompt = prompt
        self._written = Stops(prompt.stops)
        self._text = Stops(stops)
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._called = False
        self._spelt: list[str] = []
        self._reasoning: list[str] = []
        self.tokens = 0
        self.drafted = 0
        self.accepted = 0
        self.reason: Literal["stop", "length", "tool_calls"] | None = None
        """Set once the answer has ended."""

    @property
    def stop(self) -> str | None:
        return self._text.met or self._written.met

    def reasoning_tokens(self) -> int:
        """Reasoning in several blocks is counted as if they were one."""
        if not (reasoning := "".join(self._reasoning)):
            return 0
        written, ends = "".join(self._spelt), list(accumulate(map(len, self._spelt)))
        start = max(written.find(reasoning), 0)
        last = min(bisect_left(ends, start + len(reasoning)), len(ends) - 1)
        return max(last + 1 - bisect_left([0, *ends], start), 1)

    async def add(self, step: Step) -> Delta:
        """What this step adds to the answer, which may be nothing yet."""
        self.drafted += step.drafted
        deltas = []
        for index, token in enumerate(step.tokens):
            drafted = index < step.accepted
            self.tokens += 1
            self.accepted += drafted
            text = self._decoder.decode(self._prompt.piece(token))
            self._spelt.append(text)
            scored = step.logprobs and token not in self._tokenizer.ends
            logprob = self._logprob(step.logprobs[index]) if scored else None
            self._written.add(Piece(token, text, drafted, logprob))
            if self._text.strings and not self.stop:
                # One at a time, so that the answer ends at the same token whatever the drafts.
                for piece in self._written.release(final=False):
                    deltas.append(await self._read([piece], final=False))
            if self.stop:
                break

        final = bool(self.stop or step.finish)
        if final or not self._text.strings:
            deltas.append(await self._read(self._written.release(final=final), final=final))
        delta = _joined(deltas)
        self._reasoning.append(delta.reasoning)
        self._called = self._called or bool(delta.calls)
        finish = "stop" if self.stop else step.finish
        self.reason = "tool_calls" if finish == "stop" and self._called else finish
        return delta

    async def _read(self, pieces: Sequence[Piece], *, final: bool) -> Delta:
        if self._text.met:
            return Delta()
        given = [(piece.token, piece.text.encode()) for piece in pieces]
        delta = await self._prompt.read(given, final=final)
        if self._text.strings:
            *earlier, last = pieces or [Piece(-1, "", False, None)]
            for piece in earlier:
                self._text.add(replace(piece, text=""))
            self._text.add(replace(last, text=delta.text))
            pieces = self._text.release(final=final or bool(delta.calls or delta.reasoning))
            delta = replace(delta, text="".join(piece.text for piece in pieces))
            if self._text.met:  # calls come after the text
                delta = replace(delta, calls=())
        drafted = sum(len(piece.text) for piece in takewhile(lambda each: each.drafted, pieces))
        logprobs = tuple(piece.logprob for piece in pieces if piece.logprob)
        if drafted or logprobs:
            return replace(delta, drafted=min(drafted, len(delta.text)), logprobs=logprobs)
        return delta

    def _logprob(self, scores: Sequence[tuple[int, float]]) -> Logprob:
        own, *top = (Logprob(token, self._tokenizer.piece(token), score) for token, score in scores)
        return replace(own, top=tuple(top))


def _joined(deltas: Sequence[Delta]) -> Delta:
    if len(deltas) == 1:
        return deltas[0]
    calls: dict[int, CallDelta] = {}
    for call in (call for delta in deltas for call in delta.calls):
        first = calls.get(call.index)
        calls[call.index] = (
            replace(first, arguments=first.arguments + call.arguments) if first else call
        )
    drafted = 0
    for delta in deltas:
        drafted += delta.drafted
        if delta.drafted < len(delta.text):
            break
    return Delta(
        text="".join(delta.text for delta in deltas),
        reasoning="".join(delta.reasoning for delta in deltas),
        calls=tuple(calls.values()),
        logprobs=tuple(each for delta in deltas for each in delta.logprobs),
        drafted=drafted,
    )
