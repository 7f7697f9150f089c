"""An encoder's inputs are packed into windows, and those into frames, as they come."""

from collections import abc
from itertools import accumulate

from stagemesh.decoding.sequence import Sequence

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


def frame(waiting: list[Sequence], width: int) -> list[Sequence]:
    """The first, and as many of the next as there is room for."""
    ends = accumulate(sequence.behind for sequence in waiting)
    return waiting[: max(1, sum(end <= min(TOKENS, width) for end in ends))]
