"""What a stage costs on a node, in memory and in time, and what a link adds."""

import math
import statistics
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise

from msgspec import Struct, structs

from stagemesh.backend import Manifest, Traits
from stagemesh.placement.offload import Gpus, Offload, Offloader

HOP_SECONDS = 0.0005
"""What handing a frame to the next stage costs, beside the link's delay."""

SPEED_NOISE = 0.25
"""Measured speeds that are this close are taken to be equal."""


class Candidate(Struct, frozen=True, kw_only=True):
    """A node that could hold a stage."""

    id: str
    name: str
    ram: int
    """The free bytes that it lends."""
    gpus: Gpus = Gpus()
    speed: float
    """Bytes of weights a second, on its best device."""
    cpu_speed: float
    """The same, for the layers that are in RAM."""
    rtts: Mapping[str, float]
    """Seconds, by node id. A pair with no entry either way has no link."""
    row_seconds: float = 0.0
    """How long its link takes to carry one token's activations."""
    rates: Mapping[str, float] = {}
    """Bytes a second that it sends, by node id, where that has been measured."""
    row_bytes: int = 0

    @property
    def vram(self) -> int:
        return sum(self.gpus.free)

    @property
    def memory(self) -> int:
        return self.ram + (0 if self.gpus.shared else self.vram)

    def seconds(self, work: float, on_gpus: float) -> float:
        """One token's time, if it reads `work` bytes, and `on_gpus` of them are there."""
        return on_gpus / self.speed + (work - on_gpus) / self.cpu_speed


class Cost(Struct, frozen=True):
    """Of one stage on one node."""

    ram: int
    offload: Offload
    seconds: float


class Sizes:
    """The bytes that any range of a model's layers takes, and those that a token reads there."""

    def __init__(self, manifest: Manifest, traits: Traits) -> None:
        self.layers = manifest.layers
        self.bounds = (0, *sorted(manifest.cuts), manifest.layers)
        weights: Counter[tuple[int, ...]] = Counter()
        for blob in manifest.blobs:
            weights[blob.layers] += blob.size
        own = (weights.pop((n,), 0) + cache for n, cache in enumerate(traits.cache_bytes))
        self._own = [0, *accumulate(own)]
        self._always = weights.pop((), 0) + traits.scratch_bytes
        self._shared = weights
        self._work = [0, *accumulate(traits.work_bytes)]
        self._offloader = Offloader(manifest, traits)

    def memory(self, start: int, end: int) -> int:
        shared = sum(
            size for layers, size in self._shared.items() if any(start <= n < end for n in layers)
        )
        return self._always + shared + self._own[end] - self._own[start]

    def work(self, start: int, end: int) -> int:
        return self._work[end] - self._work[start]

    def cost(self, node: Candidate, start: int, end: int) -> Cost:
        offload, moved, on_gpus = self._offloader.fill(start, end, node.gpus)
        ram = self.memory(start, end) - moved + node.gpus.shared * sum(offload.memory)
        return Cost(max(0, ram), offload, node.seconds(self.work(start, end), on_gpus))


def rtt(a: Candidate, b: Candidate) -> float:
    """Infinite if there is no link."""
    there = a.rtts.get(b.id)
    return b.rtts.get(a.id, math.inf) if there is None else there


def hop_seconds(a: Candidate, b: Candidate, max_rtt: float = math.inf, rows: bool = True) -> float:
    """Infinite if there is no link within the ceiling. Without `rows`, only tokens cross it."""
    if a.id == b.id:
        return 0.0
    seconds = rtt(a, b)
    if seconds > max_rtt:
        return math.inf
    measured = rows * a.row_bytes / a.rates.get(b.id, math.inf)
    return seconds / 2 + HOP_SECONDS + max(a.row_seconds, b.row_seconds, measured)


def ring_seconds(route: Sequence[Candidate], max_rtt: float = math.inf) -> float:
    onward = sum(hop_seconds(a, b, max_rtt) for a, b in pairwise(route))
    return onward + hop_seconds(route[-1], route[0], max_rtt, rows=False)


def level_speeds(nodes: Sequence[Candidate]) -> list[Candidate]:
    """Give nodes of nearly equal speed the same one, so that noise makes no lopsided split."""
    groups: list[list[float]] = []
    for speed in sorted({s for node in nodes for s in (node.speed, node.cpu_speed)}, reverse=True):
        if not groups or speed < groups[-1][0] * (1 - SPEED_NOISE):
            groups.append([])
        groups[-1].append(speed)
    level: dict[float, float] = {}
    for group in groups:
        level |= dict.fromkeys(group, statistics.median(group))
    return [structs.replace(n, speed=level[n.speed], cpu_speed=level[n.cpu_speed]) for n in nodes]
