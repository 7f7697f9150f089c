"""The orders of nodes that are worth costing: every one in a small mesh, good ones in a large."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import permutations

from stagemesh.placement.costs import Candidate, Sizes, hop_seconds, ring_seconds

EXHAUSTIVE = 5
"""Every order of this many peers is tried."""

Route = tuple[Candidate, ...]
_Price = Callable[[Route, Candidate], float]


def routes(
    sizes: Sizes, head: Candidate, peers: Sequence[Candidate], max_rtt: float
) -> list[Route]:
    """Rings of two or more nodes that start at the head, with every link within the ceiling."""
    longest = len(sizes.bounds) - 1
    whole, work = sizes.memory(0, sizes.layers), sizes.work(0, sizes.layers)

    def seconds_a_byte(route: Route, node: Candidate) -> float:
        left = whole - sum(held.memory for held in route[1:]) if len(route) < 3 else whole
        share = min(node.memory, max(left, whole // longest))
        detour = hop_seconds(route[-1], node, max_rtt) + hop_seconds(node, head, max_rtt)
        read = work * share / whole
        return (detour + node.seconds(read, read * min(1, node.vram / share))) / share

    def smallness(route: Route, node: Candidate) -> float:
        return hop_seconds(route[-1], node, max_rtt) - node.memory

    def grow(price: _Price) -> Iterator[Route]:
        route: Route = (head,)
        left = {node.id: node for node in peers}
        spare = EXHAUSTIVE
        while left and spare and len(route) < longest:
            cost, best = min((price(route, node), node.id) for node in left.values())
            if cost == math.inf:
                return
            route += (left.pop(best),)
            yield route
            spare -= _could_hold(sizes, route)

    shortlist = sorted(peers, key=lambda node: (seconds_a_byte((head,), node), node.id))
    found = [
        (head, *order)
        for count in range(1, min(EXHAUSTIVE + 1, longest))
        for order in permutations(shortlist[:EXHAUSTIVE], count)
    ]
    if len(peers) > EXHAUSTIVE:
        found += [*grow(seconds_a_byte), *grow(smallness)]
    return [route for route in found if ring_seconds(route, max_rtt) < math.inf]


def _could_hold(sizes: Sizes, route: Route) -> bool:
    """Whether the layers fit when each node in turn takes all that it can."""
    start = 0
    for node in route:
        first = start
        for end in sizes.bounds:
            if end > first:
                if sizes.cost(node, first, end).ram > node.ram:
                    break
                start = end
    return start == sizes.layers
