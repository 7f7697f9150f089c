"""Proves that a new topology computes, and takes the first measure of its costs."""

from itertools import accumulate

import anyio

from stagemesh.backend import StageOptions
from stagemesh.decoding.costs import WIDTHS, Costs
from stagemesh.decoding.frames import Frame, Inputs, Text, Visit
from stagemesh.errors import LinkError, StageError
from stagemesh.requests import Sampling
from stagemesh.runtime.serving.messages import NotFiniteError
from stagemesh.runtime.serving.ring import LINK_PATIENCE, Ring
from stagemesh.windows import Opening, Pool, Window

WIDE, QUICK_SECONDS = 128, 1.0
"""A frame any wider is tried only if one this wide was quick."""


async def warm_up(ring: Ring, options: StageOptions, embed: bool = False) -> Costs:
    """Send a wide frame through every stage, and time it and some narrower ones."""
    widest = min(options.width, options.context, WIDTHS[-1])
    trips: dict[int, tuple[list[Visit], float]] = {}
    # The first brings the weights into memory. Of equal widths, the quickest counts.
    widths = 1, min(widest, WIDE), *[widest] * (widest > WIDE), 16, 4, 1, 4, 1
    for width, first in zip(widths, accumulate(widths, initial=0), strict=False):
        if width > WIDE and trips[WIDE][1] > QUICK_SECONDS:
            continue
        start = anyio.current_time()
        visits = await _trip(ring, min(width, widest), first, embed)
        seconds = anyio.current_time() - start
        if width not in trips or seconds < trips[width][1]:
            trips[width] = visits, seconds
    return Costs.measured(list(trips.values()))


async def _trip(ring: Ring, width: int, first: int, embed: bool) -> list[Visit]:
    patience = max(60, 10 * width * ring.token_seconds)
    opening = Opening(Sampling(temperature=0, seed=0), b"", ())
    # Equal tokens would reach the same few experts, and make a wide window or a disk seem cheap.
    half = ring.first.vocabulary // 2
    tokens = [half + n * 7919 % max(half * 3 // 4, 1) for n in range(first, first + width)]
    work = (
        Inputs([Pool(0, 0, 0, tokens, 1)])
        if embed
        else Text([Window(0, 0, 0, tokens, width, opening)])
    )
    ring.first.put(Frame(-1, work, patience))
    frame = await ring.first.compute()
    if ring.send:
        await ring.send(frame)
        frame = await _returned(ring, patience * len(ring.names) + LINK_PATIENCE)
    if len(frame.outcomes) != 1 or len(frame.visits) != len(ring.names):
        raise LinkError("the first frame did not come back whole")
    if error := frame.outcomes[0].error:
        raise (NotFiniteError if frame.outcomes[0].not_finite else StageError)(error)
    return frame.visits


async def _returned(ring: Ring, patience: float) -> Frame:
    """It waits again for as long as a disk has delivered meanwhile."""
    beats = None
    while beats != (beats := ring.pulse()):
        with anyio.move_on_after(patience):
            return await ring.receive()
    raise LinkError("the first frame did not come back")
