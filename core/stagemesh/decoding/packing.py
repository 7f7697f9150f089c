"""Inputs to embed are packed into windows, and those into frames, as they come."""

from collections import abc
from itertools import accumulate, pairwise

from stagemesh.decoding.sequence import Sequence
from stagemesh.decoding.steps import Job, Step
from stagemesh.windows import AnyWindow, Outcome, Pack, Pool

TOKENS = 512
"""Packing stops here. More would be no quicker, and would only hold up other requests."""

Input = abc.Sequence[int]


def windows(inputs: abc.Iterable[Input], most: int, context: int) -> list[list[Input]]:
    """The inputs of each window, of which there are up to `most`. A long one is alone."""
    packs: list[list[Input]] = []
    room = 0
    for tokens in inputs:
        if len(tokens) > room or not packs or len(packs[-1]) >= most:
            packs.append([])
            room = min(TOKENS, context)
        packs[-1].append(tokens)
        room -= len(tokens)
    return packs


class Pooling(Sequence):
    """An input to embed, in chunks as a prompt is."""

    @property
    def room(self) -> int:
        return 0

    def fits(self, window: AnyWindow, outcome: Outcome) -> bool:
        return not outcome.tokens

    def _window(
        self, committed: int, drafted: int, checkpoint: int | None, ahead: int
    ) -> AnyWindow:
        tokens, last = self.tokens[self.sent : self.sent + committed], committed == self.behind
        return Pool(self.slot.number, self.slot.epoch, self.sent, tokens, 1 if last else 0)

    def _step(self, window: AnyWindow, outcome: Outcome) -> Step:
        return Step(tokens=(), embedding=outcome.embedding, finish="stop")


class Packed(Pooling):
    """Whole inputs, in one window."""

    def group(self, waiting: list[Sequence], width: int, share: int) -> list[Sequence]:
        """Itself, and as many of the next as there is room for."""
        alike = [other for other in waiting if self.goes_with(other)]
        ends = accumulate(other.behind for other in alike)
        return alike[: max(1, sum(end <= min(TOKENS, width) for end in ends))]

    def cut(self, room: int) -> tuple[int, int | None]:
        return self.behind, None

    def _window(
        self, committed: int, drafted: int, checkpoint: int | None, ahead: int
    ) -> AnyWindow:
        ends = pairwise([0, *accumulate(self.job.lengths)])
        return Pack(self.slot.number, self.slot.epoch, [self.tokens[a:b] for a, b in ends])


def sequence_of(job: Job) -> Sequence:
    return (Packed if job.lengths else Pooling if job.embed else Sequence)(job)
