"""The best plan in which each stage has one node."""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise

from stagemesh.config.values import format_size
from stagemesh.placement.costs import Candidate, Sizes, level_speeds, ring_seconds, rtt
from stagemesh.placement.plans import Layout, Member, NoPlanError, Placement, Plan
from stagemesh.placement.reasons import MORE_MEMORY
from stagemesh.placement.routes import routes

SLACK = 0.10
"""How much of a token's time may be given up for a faster slowest stage."""

LOYALTY = 1.5
"""Speeds that are measured on a busy machine differ by this much from one start to the next."""


def by_layers(
    sizes: Sizes,
    head: Candidate,
    others: Sequence[Candidate],
    *,
    split: bool,
    max_rtt: float,
    previous: Layout,
) -> Plan:
    """Of the plans within `SLACK` of the least time a token, that with the fastest slowest stage.

    The head holds the first stage. Unless `split` is set, it keeps a model that it can hold,
    except where a peer's GPU would be quicker than the head's RAM. Ties keep nodes in their places
    in `previous`, the last topology, where they have the weights. Its cuts stay too
    unless they are clearly worse, since saved prefixes fit no others.
    """
    whole = sizes.memory(0, sizes.layers)
    alone = (
        f"The model needs {format_size(whole)}, and {head.name} lends {format_size(head.memory)}"
    )
    single = _lay_out(sizes, [head], [0, sizes.layers], [f"{alone}, so it stays on one node."])
    fits = single.stages[0].ram <= head.ram
    if fits and not split and (single.on_gpus or not any(node.vram for node in others)):
        return single

    # numpy takes a tenth of a second to import, which a node's start does not wait for.
    from stagemesh.placement.cutting import Cutter

    objections = {node.id: objection(head, node, max_rtt) for node in others}
    left_out = at_most(3, [text for text in objections.values() if text])
    head, *peers = level_speeds([head, *(node for node in others if not objections[node.id])])
    rings = routes(sizes, head, peers, max_rtt)
    if split and not rings:
        cuts = sizes.bounds[1:-1]
        cause = "needs a peer: join one with `mesh invite`" if cuts else "is impossible"
        detail = left_out if cuts else ["This model has no layer at which it can be cut."]
        raise NoPlanError(" ".join([f"A split {cause}.", *detail]))

    cutter = Cutter(sizes)
    timed = [(cutter.fastest(ring)[0] + ring_seconds(ring), ring) for ring in rings]
    least = min((seconds for seconds, _ in timed), default=math.inf)
    if fits and not split and single.seconds <= least * (1 + SLACK):
        return single
    if least == math.inf:
        missing = cutter.shortfall(rings if split else [(head,), *rings])
        lent = format_size(sum(node.memory for node in (head, *peers)))
        problem = (
            f"The model needs {format_size(missing)} more memory: it takes {format_size(whole)} in"
            f" one piece, and {'the nodes lend' if peers else f'{head.name} lends'} {lent}."
        )
        raise NoPlanError(" ".join([problem, MORE_MEMORY, *left_out]), missing)

    def moved(ring: Sequence[Candidate]) -> int:
        return len(
            {*enumerate(seat.node for seat in previous)} - {*enumerate(node.id for node in ring)}
        )

    slowest, limit = math.inf, least * (1 + SLACK)
    near = [(moved(ring), seconds, ring) for seconds, ring in timed if seconds <= limit]
    for *_, ring in sorted(near, key=lambda entry: entry[:2]):
        budget = limit - ring_seconds(ring)
        # A later ring has to be clearly better balanced.
        if cutter.fastest(ring, slowest * 0.99)[0] <= budget:
            route = ring
            slowest, bounds = cutter.balanced(ring, budget)
    why = f"{alone}, so it is split."
    if fits:
        why = "A split was asked for." if split else f"GPUs are quicker than {head.name}'s RAM."
    reasons = [
        why,
        f"The quickest plan takes {least * 1000:.1f} ms a token. Of those within {SLACK:.0%} of"
        f" that, this one has the fastest slowest stage ({slowest * 1000:.1f} ms), which sets the"
        " pace when windows are pipelined.",
        f"Links take {ring_seconds(route) * 1000:.1f} ms of each token.",
    ]
    known = {node.id: node for node in (head, *peers)}
    before = {seat.node: seat.start for seat in previous}
    new_gpu = any(node.vram and node.id not in before for node in route)
    if (
        before.get(head.id) == 0
        and not new_gpu
        and (kept := _again(sizes, previous, known, max_rtt))
    ):
        paces = kept.seconds / least, max(stage.seconds for stage in kept.stages) / slowest
        if max(paces) <= LOYALTY and list(before.values()) != bounds[:-1]:
            route, bounds = tuple(map(known.__getitem__, before)), [*before.values(), sizes.layers]
            reasons[1:] = ["It keeps its last cuts, since no others are clearly better."]
    used = {node.id for node in route}
    spares = [f"{node.name} is a spare." for node in peers if node.id not in used]
    return _lay_out(sizes, route, bounds, [*reasons, *at_most(3, spares), *left_out])


def _again(
    sizes: Sizes, layout: Layout, nodes: Mapping[str, Candidate], max_rtt: float
) -> Plan | None:
    """That layout's plan, if it is a split that can still be had."""
    starts = [seat.start for seat in layout]
    legal = all(seat.node in nodes and seat.start in sizes.bounds[:-1] for seat in layout)
    if not (legal and 1 < len(layout) == len(set(starts))):
        return None
    route, bounds = [nodes[seat.node] for seat in layout], [*starts, sizes.layers]
    again = _lay_out(sizes, route, bounds, ())
    fits = all(stage.ram <= node.ram for stage, node in zip(again.stages, route, strict=True))
    return again if fits and ring_seconds(route, max_rtt) < math.inf else None


def _lay_out(
    sizes: Sizes, route: Sequence[Candidate], bounds: Sequence[int], reasons: Sequence[str]
) -> Plan:
    """The plan in which these nodes hold the layers between these bounds."""
    stages = [plain(sizes, node, *ends) for node, ends in zip(route, pairwise(bounds), strict=True)]
    seconds = sum(stage.seconds for stage in stages) + ring_seconds(route)
    return Plan(tuple(stages), seconds, tuple(reasons))


def plain(sizes: Sizes, node: Candidate, start: int, end: int) -> Placement:
    cost = sizes.cost(node, start, end)
    member = Member(node.id, node.name, 1, sizes.memory(start, end), cost.ram, cost.offload)
    return Placement((member,), start, end, cost.seconds)


def objection(head: Candidate, node: Candidate, max_rtt: float) -> str:
    seconds = rtt(head, node)
    if seconds == math.inf:
        return f"{node.name} has no link to {head.name}."
    if seconds > max_rtt:
        return f"{node.name} is {seconds * 1000:.0f} ms away; --max-rtt-ms is {max_rtt * 1000:.0f}."
    return "" if node.memory > 0 else f"{node.name} has no memory left to lend."


def at_most(count: int, sentences: list[str]) -> list[str]:
    more = len(sentences) - count
    return [*sentences[:count], f"So it is with {more} more."] if more > 1 else sentences
