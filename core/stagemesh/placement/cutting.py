"""Where to cut a model along a given order of nodes, by dynamic programming."""

import math
from collections.abc import Iterable, Sequence
from itertools import combinations

import numpy as np
from numpy.typing import NDArray

from stagemesh.placement.costs import Candidate, Sizes, Spans
from stagemesh.placement.offload import Gpus
from stagemesh.placement.shares import Terms
from stagemesh.placement.teams import Team

Table = NDArray[np.float64]
"""A stage's cost, by the numbers of the bounds where it starts and ends. Infinite: impossible."""


class Cutter:
    def __init__(self, sizes: Sizes) -> None:
        self._sizes = sizes
        self._bounds = sizes.bounds
        self._tables: dict[Spans, Table] = {}
        self._backwards = np.where(np.tri(len(sizes.bounds)), math.inf, 0)
        self._memory = self._table(sizes.held) + self._backwards
        self._work = self._table(sizes.read)
        self._seconds: dict[str, Table] = {}
        self._costs: dict[tuple[Gpus, float, float], tuple[Table, Table]] = {}

    def fastest(
        self, route: Sequence[Candidate | Team], slowest: float = math.inf
    ) -> tuple[float, list[int]]:
        """The least compute time with no stage over `slowest`, and the stages' bounds."""
        if self._surplus(route) < 0:
            return math.inf, []
        tables = map(self._seconds_on, route)
        return self._cheapest(np.where(table <= slowest, table, math.inf) for table in tables)

    def balanced(self, route: Sequence[Candidate | Team], budget: float) -> tuple[float, list[int]]:
        """The least time of the slowest stage with all within `budget`, and the stages' bounds."""
        times = np.unique([self._seconds_on(node) for node in route])
        low, high = 0, len(times) - 1
        while low < high:
            middle = (low + high) // 2
            if self.fastest(route, times[middle])[0] <= budget:
                high = middle
            else:
                low = middle + 1
        return float(times[low]), self.fastest(route, times[low])[1]

    def shortfall(self, routes: Iterable[Sequence[Candidate]]) -> int:
        """The fewest bytes that any of these routes would need in addition."""
        least = math.inf
        for route in sorted(routes, key=self._surplus, reverse=True):
            if -self._surplus(route) >= least:
                break
            tables = (np.maximum(self._ram_and_seconds(node)[0] - node.ram, 0) for node in route)
            least = min(least, self._cheapest(tables)[0])
        return int(least)

    def _surplus(self, route: Sequence[Candidate | Team]) -> float:
        return sum(node.memory for node in route) - float(self._memory[0, -1])

    def _table(self, spans: Spans) -> Table:
        if spans not in self._tables:
            before = np.array(spans.before, float)[list(self._bounds)]
            table = self._tables[spans] = spans.always + before - before[:, None]
            for layers, amount in spans.several.items():
                passed = np.searchsorted(sorted(layers), self._bounds)
                table += amount * (passed > passed[:, None])
        return self._tables[spans]

    def _total(self, terms: Terms) -> Table:
        return sum((factor * self._table(spans) for factor, spans in terms), np.zeros(1))

    def _seconds_on(self, node: Candidate | Team) -> Table:
        if node.id in self._seconds:
            return self._seconds[node.id]
        if isinstance(node, Team):
            table = np.min([self._shared(node, weights) for weights in node.weightings], axis=0)
        else:
            ram, seconds = self._ram_and_seconds(node)
            table = np.where(ram <= node.ram, seconds, math.inf)
        return self._seconds.setdefault(node.id, table)

    def _shared(self, team: Team, weights: tuple[int, ...]) -> Table:
        """GPUs are taken to fill evenly, which is near enough to choose cuts by."""
        fits, on_gpus = self._backwards == 0, np.ones(1)
        for rank, node in enumerate(team.nodes):
            memory = self._total(team.divider.held(weights, rank))
            room = team.divider.gpu_room(node, weights[rank] / sum(weights))
            fits &= memory <= node.ram + (0 if node.gpus.shared else room)
            if node.vram:
                on_gpus = np.minimum(on_gpus, room / np.maximum(memory, 1))
        seconds = self._total(team.waiting(weights))
        for part, speeds in (
            (on_gpus, [node.speed for node in team.nodes]),
            (1 - on_gpus, [node.cpu_speed for node in team.nodes]),
        ):
            if part.any():
                seconds = seconds + part * self._total(team.divider.computing(weights, speeds))
        return np.where(fits, seconds, math.inf)

    def _ram_and_seconds(self, node: Candidate) -> tuple[Table, Table]:
        if not node.vram:
            return self._memory, self._work / node.cpu_speed
        if (kind := (node.gpus, node.speed, node.cpu_speed)) not in self._costs:
            ram, seconds = self._costs[kind] = self._memory.copy(), np.zeros_like(self._memory)
            for (i, start), (j, end) in combinations(enumerate(self._bounds), 2):
                cost = self._sizes.cost(node, start, end)
                ram[i, j], seconds[i, j] = cost.ram, cost.seconds
        return self._costs[kind]

    def _cheapest(self, tables: Iterable[Table]) -> tuple[float, list[int]]:
        reach = np.full(len(self._bounds), math.inf)
        reach[0] = 0
        starts = []
        for table in tables:
            costs = reach[:, None] + table
            starts.append(costs.argmin(axis=0))
            reach = costs.min(axis=0)
        path = [len(self._bounds) - 1]
        for start in reversed(starts):
            path.append(start[path[-1]])
        return float(reach[-1]), [self._bounds[i] for i in reversed(path)]
