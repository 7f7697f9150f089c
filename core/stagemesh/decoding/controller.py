"""Chooses how wide each window is, and whether to send it: for the most tokens a second."""

import math
from collections.abc import Sequence
from itertools import accumulate
from operator import mul

from msgspec import Struct

from stagemesh.decoding.costs import WIDTHS, Costs
from stagemesh.decoding.frames import MAX_FRAMES

LONG_SHOT = 0.05
"""A window that is less likely than this to count is not sent, even to an idle ring."""

HOPELESS = 0.15
"""An attached drafter that is right less often than this is not worth its own time."""

CHUNK_SECONDS = 0.25
"""About how long a piece of a prompt may hold up a stage, and so other streams or a hang-up."""
ALL_EXPERTS = 64
"""A frame this wide reads nearly all of a mixture's weights, as one token does a dense model's."""


class Bounds(Struct, frozen=True, kw_only=True):
    """What the config and the model allow. The controller chooses within it."""

    least: int = 1
    """Drafted tokens in a window that has any."""
    most: int = 64
    depth: int = MAX_FRAMES
    """Windows of one sequence in flight."""
    proposal: int = 64
    """Tokens from one lookup."""
    extension: int = 64
    """Tokens added to an attached drafter's draft."""


def draft_length(
    costs: Costs, bounds: Bounds, chances: Sequence[float], *, committed: int = 1, sharing: int = 0
) -> int:
    """How much of a draft to send now.

    The window starts with `committed` tokens: one, or none if it follows others in flight.
    It shares its frame with `sharing` tokens of other sequences.
    """
    longest = min(len(chances), bounds.most)
    if longest < bounds.least:
        return 0
    # reached[i]: the chance that the output of the window's token i is used.
    reached = [1.0, *accumulate(chances[1 - committed :], mul)]
    expected = [0.0, *accumulate(reached)]
    narrowest, widest = bounds.least + committed, longest + committed
    widths = {width for width in WIDTHS if narrowest <= width <= widest}
    if not (widths and costs.few_widths):
        widths |= {narrowest, widest}
    depth = bounds.depth if len(costs.stages) > 1 and not sharing else 1

    best, best_rate = 0, committed * (1 + sharing) / costs.trip(1 + sharing)
    for width in sorted(widths):
        seconds = costs.trip(width + sharing)
        rate = (expected[width] + sharing) / seconds
        if depth > 1 and width < len(reached):
            # The rest of the draft could follow in windows as wide. Each adds the slowest stage's
            # time if it counts, and a miss finds the first stage half way through a stale one.
            pace = max(costs.pace(width), seconds / depth)
            seconds += max(costs.stages[0](width), costs.on_wire(width)) / 2 * (1 - reached[-1])
            for start in range(width, len(reached), width):
                if reached[start] < LONG_SHOT:
                    break
                end = min(start + width, len(reached))
                seconds += reached[start] * pace * (end - start) / width
                rate = max(rate, expected[end] / seconds)
        if rate > best_rate:
            best, best_rate = width - committed, rate
    return best


def refill_pays(
    costs: Costs, width: int, chance: float, returns: Sequence[float], alone: bool
) -> bool:
    """Whether to send a window behind others, which return in so many seconds from now.

    If it counts, it has a head start. If not, it may be in the way of the window that corrects it,
    or of other sequences.
    """
    cost = max(costs.stages[0](width), costs.on_wire(width))
    in_the_way = cost - min(max(returns[0], 0), cost) if alone else cost
    return chance >= LONG_SHOT and chance * max(returns[-1], 0) >= (1 - chance) * in_the_way


def attached_pays(chance: float, frame: int) -> bool:
    """Whether the last stage should draft in this frame. Now and then it does anyway, as a test."""
    return chance >= HOPELESS or frame % 31 == 0


def chunk_length(costs: Costs, prompt: int, widest: int, experts: bool = False) -> int:
    """How to cut a prompt. Narrow pieces fill a pipeline sooner, but each reads all the weights."""
    per_token = costs.pace(widest) / widest
    fixed = costs.pace(min(ALL_EXPERTS, widest) if experts else 1)
    length = max(CHUNK_SECONDS, 4 * fixed) / per_token
    if (later := len(costs.stages) - 1) > 0:
        length = min(length, math.sqrt(prompt * fixed / (later * per_token)))
    return min(widest, 8 * math.ceil(length / 8))
