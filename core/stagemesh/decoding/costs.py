"""What a frame costs, by its width, as measured."""

import math
from bisect import bisect_left
from collections.abc import Mapping, Sequence

from stagemesh.decoding.frames import MAX_FRAMES, Visit

WIDTHS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 256, 512)
"""Where costs are kept. Kernels work in tiles, so the cost of a frame is not a straight line."""

_LEAST = 1e-6
_FAMILIAR = 6


class Curve:
    """Seconds by width.

    A surprise at a width that is well known is put down half to the machine, and half to that
    width. At a new one it is all put down to the width, and to the unknown ones around it: with
    experts, what a window costs depends on how many of them real text reaches.
    """

    def __init__(self, measured: Mapping[int, float]) -> None:
        widths = sorted(measured)
        seconds = [max(measured[width], _LEAST) for width in widths]
        self._shape = [_interpolate(widths, seconds, width) for width in WIDTHS]
        self._scale = 1.0
        self._seen = [_FAMILIAR * (width == 1) for width in WIDTHS]
        self._make_plausible(WIDTHS.index(4))

    def __call__(self, width: int) -> float:
        return self._scale * _interpolate(WIDTHS, self._shape, width)

    def observe(self, width: int, seconds: float) -> None:
        # Bounded, so that one stall teaches little.
        surprise = min(max(max(seconds, _LEAST) / self(width), 0.5), 1.5)
        nearest = min(bisect_left(WIDTHS, width * 0.85), len(WIDTHS) - 1)
        if self._seen[nearest] < _FAMILIAR:
            self._seen[nearest] += 1
            self._spread(nearest, surprise ** (1.5 / (1 + self._seen[nearest])))
        else:
            self._scale *= surprise**0.15
            self._shape[nearest] *= surprise**0.15
        self._make_plausible(nearest)

    def _spread(self, nearest: int, step: float) -> None:
        """Move a width, and less and less the narrower ones that have never been seen."""
        known = max(i for i in range(nearest) if self._seen[i])
        for i in range(known + 1, nearest + 1):
            self._shape[i] *= step ** ((i - known) / (nearest - known))
        for i in range(nearest + 1, len(WIDTHS)):
            if self._seen[i]:
                break
            self._shape[i] *= step ** (0.5 ** (i - nearest))

    def _make_plausible(self, trusted: int) -> None:
        """More tokens cost no less, and no more each. This also frees a width that was once
        measured so badly that it would never be tried again."""
        shape = self._shape
        for i in range(trusted + 1, len(shape)):
            if shape[i] < shape[i - 1]:
                shape[i] = shape[i - 1]
            elif shape[i] > (most := shape[i - 1] * WIDTHS[i] / WIDTHS[i - 1]):
                shape[i] = most
        for i in range(trusted - 1, -1, -1):
            if shape[i] > shape[i + 1]:
                shape[i] = shape[i + 1]


class Effort:
    """Seconds for a proposer's turn: so much for each pass over its weights, and for each token."""

    def __init__(self, step_seconds: float) -> None:
        self._pass, self._token = step_seconds * 11 / 12, step_seconds / 12
        self._seen = 0

    def __call__(self, passes: int, tokens: float) -> float:
        return passes * self._pass + tokens * self._token

    def observe(self, passes: int, tokens: int, seconds: float) -> None:
        expected = self(passes, tokens)
        share, self._seen = passes * self._pass / expected, min(self._seen + 1, 8)
        surprise = max(seconds, _LEAST) / expected
        # A stall teaches little, but a turn that was far quicker shows that one has been learnt.
        quick = self._seen == 1 or surprise < 0.5
        step = surprise if quick else min(surprise, 2.0) ** (1 / self._seen)
        self._pass = max(self._pass * step**share, _LEAST)
        self._token = max(self._token * step ** (1 - share), _LEAST)


class Costs:
    def __init__(self, stages: Sequence[Curve], links: Curve, widest: int = 1) -> None:
        """`widest` is the widest frame that the links have been timed with."""
        self.stages = stages
        self.links = links
        """All the time that a frame spends between stages."""
        self.few_widths = False
        """Whether drafts keep to `WIDTHS`: a GPU is slow at a width that it has not just had."""
        self._hops = len(stages) - 1
        rows = (widest - 1) * self._hops
        self._wire = max(links(widest) - links(1), 0) / rows if rows else 0.0
        """For how long a token's activations keep a link busy."""

    @classmethod
    def measured(cls, trips: Sequence[tuple[Sequence[Visit], float]]) -> "Costs":
        """From frames of different widths: the visits of each, and its seconds round the ring."""
        by_stage = zip(*(visits for visits, _ in trips), strict=True)
        return cls(
            [Curve({visit.tokens: visit.busy for visit in visits}) for visits in by_stage],
            Curve({visits[0].tokens: _between(visits, seconds) for visits, seconds in trips}),
            max(visits[0].tokens for visits, _ in trips),
        )

    def observe(self, visits: Sequence[Visit], seconds: float) -> None:
        for curve, visit in zip(self.stages, visits, strict=True):
            if visit.tokens:
                curve.observe(visit.tokens, visit.busy)
        if self._hops and (width := visits[0].tokens):
            between = _between(visits, seconds)
            self._wire = min(self._wire, max(between, 0) / width / self._hops)
            # Frames queue on a link that sets the pace. Taken for its delay, that would send more.
            if between < self.links(width) or self.on_wire(width) < self.pace(width):
                self.links.observe(width, between)

    def on_wire(self, width: int) -> float:
        """Seconds for which a frame keeps the next off a link."""
        return self._wire * width

    def trip(self, width: int) -> float:
        """Seconds round an empty ring."""
        return sum(stage(width) for stage in self.stages) + self.links(width)

    def pace(self, width: int) -> float:
        """Seconds between frames when the ring is full: the slowest stage's, or link's."""
        return max(self.on_wire(width), *(stage(width) for stage in self.stages))

    def depth(self, width: int) -> int:
        """How many such frames keep every stage busy. Any more would only queue."""
        in_transit = math.ceil(self.links(width) / self.pace(width))
        return min(len(self.stages) + in_transit, MAX_FRAMES)


def _between(visits: Sequence[Visit], seconds: float) -> float:
    return seconds - sum(visit.waited + visit.busy for visit in visits)


def _interpolate(xs: Sequence[int], ys: Sequence[float], x: int) -> float:
    i = bisect_left(xs, x)
    if i == len(xs):
        return ys[-1] * x / xs[-1]
    if i == 0 or xs[i] == x:
        return ys[i]
    return ys[i - 1] + (ys[i] - ys[i - 1]) * (x - xs[i - 1]) / (xs[i] - xs[i - 1])
