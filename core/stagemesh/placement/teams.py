"""Nodes that could compute one stage: what their links cost, and how large each one's share is."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import combinations, count

from stagemesh.placement.costs import ASSUMED_RATE, Candidate, rtt
from stagemesh.placement.plans import Placement
from stagemesh.placement.shares import Divider, Terms, Weights, total

PEER_SECONDS = 25e-6
"""What an exchange costs in system calls and ciphers, for each other node."""

PARTS = 64
"""Shares are no finer than one in so many."""

ROUNDING = 0.1
"""How far a share may be from its exact proportion, so that it is a ratio of small numbers."""

WORTH_ODD_SHARES = 0.95
"""A node fetches its weights again if its share changes, and round ones change least."""

REPAIRS = 6


def is_wirable(a: Candidate, b: Candidate) -> bool:
    return (b.id in a.wirables or a.id in b.wirables) and rtt(a, b) < math.inf


def rate(a: Candidate, b: Candidate) -> float | None:
    """Bytes a second in the slower direction, if either has been measured."""
    return min(filter(None, (a.rates.get(b.id), b.rates.get(a.id))), default=None)


def obstacle(a: Candidate, b: Candidate, forced: bool) -> str:
    """What keeps two nodes from sharing a stage. If that is `forced`, only what must."""
    if not is_wirable(a, b):
        return "is not a direct TCP link"
    if forced:
        return ""
    if b.id in a.wifis or a.id in b.wifis:
        return "is Wi-Fi"
    return "" if rate(a, b) else "is of unknown speed"


class Team:
    """The first node leads."""

    def __init__(self, divider: Divider, nodes: Sequence[Candidate]) -> None:
        self.divider, self.nodes = divider, tuple(nodes)
        self.id = " ".join(node.id for node in nodes)
        self.memory = sum(node.memory for node in nodes)
        pairs = list(combinations(nodes, 2))
        self.rtt = max(rtt(*pair) for pair in pairs)
        self.rate = min(rate(*pair) or ASSUMED_RATE for pair in pairs)

    @property
    def weightings(self) -> list[Weights]:
        """Shares that do not depend on the layers: by speed, by memory, and by that of GPUs."""
        measures = zip(*((n.speed, n.memory, n.vram) for n in self.nodes), strict=True)
        return list(dict.fromkeys(_rounded(each) for each in measures if all(each)))

    def waiting(self, weights: Weights) -> Terms:
        """In seconds, for one token."""
        latency = self.rtt / 2 + PEER_SECONDS * (len(weights) - 1)
        logits = (1 - weights[0] / sum(weights)) / self.rate
        return [(latency, self.divider.waits), (logits, self.divider.logits), *self._rows(weights)]

    def _rows(self, weights: Weights) -> Terms:
        """The node with the largest share sends it to each of the others."""
        rows = self.divider.rows if self.alike else self.divider.unlike_rows
        return [(max(weights) / sum(weights) * (len(weights) - 1) / self.rate, rows)]

    @cached_property
    def alike(self) -> bool:
        return all(n.arithmetic and n.arithmetic == self.nodes[0].arithmetic for n in self.nodes)

    def stage(self, weights: Weights, start: int, end: int) -> Placement:
        members = self.divider.members(self.nodes, weights, start, end)
        waiting = total(self.waiting(weights), start, end)
        seconds = self.divider.seconds(self.nodes, members, start, end) + waiting
        sending = total(self._rows(weights), start, end)
        return Placement(members, start, end, seconds, self.alike, waiting, sending)

    def missing(self, stage: Placement) -> int:
        """The bytes of memory that its nodes lack for it."""
        return sum(max(0, m.ram - n.ram) for m, n in zip(stage.members, self.nodes, strict=True))

    def best(self, start: int, end: int) -> Placement:
        """With the quickest shares that fit or, if none does, those that come nearest."""
        by_speed, *others = self.weightings
        first = self.stage(by_speed, start, end)
        if not self.missing(first) and set(by_speed) == {1} and not self._spilled(first):
            return first
        stages = [self.stage(weights, start, end) for weights in others]
        # Shares in the coarsest units, such as heads, lose nothing to rounding.
        for parts in {min([PARTS, *self.divider.units]), PARTS}:
            stages += self._dealt(parts, start, end) if parts >= len(self.nodes) else ()
        return min(
            [first, *stages],
            key=lambda s: (self.missing(s), s.seconds * (WORTH_ODD_SHARES if s is first else 1)),
        )

    def _spilled(self, stage: Placement) -> list[int]:
        """The ranks whose GPUs do not hold all their layers."""
        return [
            rank
            for rank, member in enumerate(stage.members)
            if self.nodes[rank].vram and not member.offload.whole(stage.end - stage.start)
        ]

    def _dealt(self, parts: int, start: int, end: int) -> Iterator[Placement]:
        """Each part goes to the node that would then finish first. Units are rounded, so a node may
        turn out to have too much, and the deal is repeated with less for it."""
        nodes, divider = self.nodes, self.divider
        size, ranks = max(1, divider.divisible(start, end)) / parts, range(len(nodes))
        most, on_gpus = [], []
        for rank, node in enumerate(nodes):
            nothing = tuple(int(other != rank) for other in ranks)
            least = total(divider.held(nothing, rank), start, end)
            most.append((node.memory - least) // size)
            on_gpus.append(max(0, divider.gpu_room(node, 1 / len(nodes)) // size))

        def after_one_more(rank: int) -> tuple[float, float]:
            own = dealt[rank] + 1
            return max(0, own - most[rank]), nodes[rank].seconds(own, min(own, on_gpus[rank]))

        for _ in range(REPAIRS):
            dealt = [1] * len(nodes)
            queue = [after_one_more(rank) for rank in ranks]
            for _ in range(parts - len(nodes)):
                dealt[rank := queue.index(min(queue))] += 1
                queue[rank] = after_one_more(rank)
            yield (stage := self.stage(_reduced(dealt), start, end))
            over = [rank for rank in ranks if stage.members[rank].ram > nodes[rank].ram]
            spilled = [rank for rank in self._spilled(stage) if dealt[rank] <= on_gpus[rank]]
            if sum(most) < parts or not (over or spilled):
                return
            for limits, reduced in ((most, over), (on_gpus, spilled)):
                for rank in reduced:
                    limits[rank] = dealt[rank] - 1


def _rounded(amounts: Sequence[float]) -> Weights:
    least = max(min(amounts), max(amounts) / PARTS)
    exact = ([scale * max(1, amount / least) for amount in amounts] for scale in count(1))
    near = next(each for each in exact if all(abs(round(n) - n) <= ROUNDING * n for n in each))
    return tuple(map(round, near))


def _reduced(weights: Sequence[int]) -> Weights:
    common = math.gcd(*weights)
    return tuple(weight // common for weight in weights)
