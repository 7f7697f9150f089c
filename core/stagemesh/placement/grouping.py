"""The plans with shared stages that are worth costing: one team, or a ring of teams and nodes."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise, permutations

from stagemesh.placement.costs import ASSUMED_RATE, Candidate, Sizes, ring_seconds, rtt
from stagemesh.placement.cutting import Cutter
from stagemesh.placement.layers import SLACK, plain
from stagemesh.placement.plans import Layout, Plan
from stagemesh.placement.shares import Divider
from stagemesh.placement.teams import PEER_SECONDS, Team, obstacle, rate
from stagemesh.sharing import MAX_SHARES

POOL = 24
"""Unless every node is to be used, teams are made of so many of the most promising peers."""

ORDERED = 3
"""Every order of this many further stages is tried."""

FINALISTS = 3
"""So many rings are costed in full."""

Group = tuple[Candidate, ...]
_Ring = tuple[Candidate | Team, ...]


class Grouper:
    def __init__(
        self,
        sizes: Sizes,
        divider: Divider,
        head: Candidate,
        peers: Sequence[Candidate],
        *,
        forced: bool,
        max_rtt: float,
        previous: Layout,
    ) -> None:
        """If shares are `forced`, more nodes in them come before speed."""
        self._sizes, self._divider, self._head = sizes, divider, head
        self._forced, self._max_rtt = forced, max_rtt
        self._work = sizes.work(0, sizes.layers)
        self._waits, self._rows = (s.of(0, sizes.layers) for s in (divider.waits, divider.rows))
        # Survivors keep their order, and win ties.
        self._places = {seat.node: place for place, seat in enumerate(previous)} | {head.id: -1}
        promising = sorted(peers, key=lambda node: rtt(head, node) + self._work / node.speed)
        self._peers = sorted(promising if forced else promising[:POOL], key=self._place)
        self._links: dict[tuple[str, str], tuple[float, float] | None] = {}
        self._teams: dict[tuple[str, ...], Team] = {}
        self.missing = 0
        """The least memory that any plan which did not fit has lacked."""

    def plans(self, to_beat: float) -> list[Plan]:
        """Those that fit. Rings that cannot take under `to_beat` seconds a token are left out."""
        whole, layers = self._sizes.memory(0, self._sizes.layers), self._sizes.layers
        groups = [*self._grow(self._head, self._peers, self._rough)]
        groups += self._grow(self._head, self._peers, _smallness)
        teams = list(dict.fromkeys(self._team(group) for group in groups if group[1:]))
        for team in teams:
            self._lacks(whole - team.memory)
        found = [self._plan((team,), (0, layers)) for team in teams if team.memory >= whole]
        plans = [plan for plan in found if plan]
        if not self._forced:
            to_beat = min([to_beat, *(plan.seconds for plan in plans)]) * (1 - SLACK / 2)
        elif any(len(plan.members) > len(self._peers) for plan in plans):
            return plans
        return plans + self._mixtures(to_beat)

    def _mixtures(self, to_beat: float) -> list[Plan]:
        cutter, timed = Cutter(self._sizes), []
        whole = self._sizes.memory(0, self._sizes.layers)
        for groups, least in self._rings():
            links = ring_seconds([min(group, key=self._place) for group in groups], self._max_rtt)
            if least + links >= to_beat:
                continue
            ring = tuple(self._team(group) if group[1:] else group[0] for group in groups)
            if (seconds := cutter.fastest(ring)[0]) == math.inf:
                self._lacks(max(whole - sum(each.memory for each in ring), whole // 100, 1))
            elif seconds + links < to_beat:
                sharing = sum(len(group) for group in groups if group[1:])
                order = (-sharing, len(ring)) if self._forced else (0, 0)
                timed.append((order, seconds + links, seconds, ring))
        plans = []
        for *_, seconds, ring in sorted(timed, key=lambda entry: entry[:2])[:FINALISTS]:
            plans.append(self._plan(ring, cutter.balanced(ring, seconds * (1 + SLACK / 2))[1]))
        return [plan for plan in plans if plan]

    def _rings(self) -> Iterator[tuple[tuple[Group, ...], float]]:
        """Each with the least time that its stages could take, if memory were no object."""
        seen: set[tuple[frozenset[str], ...]] = set()
        for size in range(2, min(MAX_SHARES, 1 + len(self._peers)) + 1):
            for at_head in (size, 1):
                groups = self._partition(at_head, size)
                rough = [self._rough(group) for group in groups]
                ids = [frozenset(node.id for node in group) for group in groups]
                rest = sorted(range(1, len(groups)), key=rough.__getitem__)
                orders = [o for n in range(ORDERED) for o in permutations(rest[:ORDERED], n + 1)]
                orders += [tuple(rest[: n + 1]) for n in range(ORDERED, len(rest))]
                for order in ((0, *order) for order in orders):
                    key = tuple(ids[n] for n in order)
                    shares = any(len(each) > 1 for each in key)
                    if shares and key not in seen and len(key) < len(self._sizes.bounds):
                        seen.add(key)
                        yield tuple(groups[n] for n in order), min(rough[n] for n in order)

    def _partition(self, at_head: int, size: int) -> list[Group]:
        groups: list[Group] = []
        left, seed = self._peers, self._head
        while True:
            for group in self._grow(seed, left, self._rough):
                if len(group) == (size if groups else at_head):
                    break
            groups.append(group)
            taken = {node.id for node in group}
            if not (left := [node for node in left if node.id not in taken]):
                return groups
            seed = max(left, key=lambda node: node.speed)

    def _grow(
        self, seed: Candidate, pool: Sequence[Candidate], price: Callable[..., float]
    ) -> Iterator[Group]:
        """The seed, and then ever larger groups, each with the node that makes it cheapest."""
        group: Group = (seed,)
        # Each node that could still join, with the round trip and rate that the group would have.
        worst = [(node, 0.0, math.inf) for node in pool if node.id != seed.id]
        trip, slowest = 0.0, math.inf
        while True:
            yield group
            worst = [
                (node, max(trip, far, link[0]), min(slowest, slow, link[1]))
                for node, far, slow in worst
                if node is not group[-1] and (link := self._link(group[-1], node))
            ]
            if not worst or len(group) == MAX_SHARES:
                return
            node, trip, slowest = min(worst, key=lambda w: price((*group, w[0]), w[1:]))
            group += (node,)

    def _link(self, a: Candidate, b: Candidate) -> tuple[float, float] | None:
        """Its round trip and rate, if a stage may be shared across it."""
        if (key := (a.id, b.id)) not in self._links:
            usable = not obstacle(a, b, self._forced) and rtt(a, b) <= self._max_rtt
            self._links[key] = (rtt(a, b), rate(a, b) or ASSUMED_RATE) if usable else None
        return self._links[key]

    def _rough(self, group: Group, worst: tuple[float, float] | None = None) -> float:
        """A token's time in all the layers, if they divided perfectly and memory were no object."""
        seconds, peers = self._work / sum(node.speed for node in group), len(group) - 1
        if not peers:
            return seconds
        trip, slowest = worst or ((team := self._team(group)).rtt, team.rate)
        sending = self._rows * peers / len(group) / slowest
        return seconds + self._waits * (trip / 2 + PEER_SECONDS * peers) + sending

    def _team(self, group: Group) -> Team:
        nodes = sorted(group, key=self._place)
        if (key := tuple(node.id for node in nodes)) not in self._teams:
            self._teams[key] = Team(self._divider, nodes)
        return self._teams[key]

    def _plan(self, ring: _Ring, bounds: Sequence[int]) -> Plan | None:
        stages, missing = [], 0
        for each, (start, end) in zip(ring, pairwise(bounds), strict=True):
            if isinstance(each, Team):
                stages.append(each.best(start, end))
                missing += each.missing(stages[-1])
            else:
                stages.append(plain(self._sizes, each, start, end))
        self._lacks(missing)
        links = ring_seconds([each.nodes[0] if isinstance(each, Team) else each for each in ring])
        return None if missing else Plan(tuple(stages), sum(s.seconds for s in stages) + links, ())

    def _place(self, node: Candidate) -> tuple[float, str]:
        return self._places.get(node.id, math.inf), node.id

    def _lacks(self, missing: int) -> None:
        if missing > 0:
            self.missing = min(self.missing or missing, missing)


def _smallness(group: Group, _: object) -> float:
    return -group[-1].memory
