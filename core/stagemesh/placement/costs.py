"""What a stage costs on a node, in memory and in time, and what a link adds."""

import math
import statistics
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise

from msgspec import Struct, structs

from stagemesh.backend import Manifest, Traits

HOP_SECONDS = 0.0005
"""What handing a frame to the next stage costs, beside the link's delay."""

SPEED_NOISE = 0.25
"""Measured speeds that are this close are taken to be equal."""


class Candidate(Struct, frozen=True, kw_only=True):
    """A node that could hold a stage."""

    id: str
    name: str
    ram: int
    vram: int = 0
    """With `ram`, the free bytes that it lends. Layers fill this first."""
    speed: float
    """Bytes of weights a second, on its best device."""
    cpu_speed: float
    """The same, for the layers that are in RAM."""
    rtts: Mapping[str, float]
    """Seconds, by node id. A pair with no entry either way has no link."""

    @property
    def memory(self) -> int:
        return self.ram + self.vram

    def seconds(self, work: float, memory: float) -> float:
        """One token's time in a stage that takes `memory` bytes and reads `work` of them."""
        on_gpu = min(1.0, self.vram / memory)
        return work * (on_gpu / self.speed + (1 - on_gpu) / self.cpu_speed)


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

    def memory(self, start: int, end: int) -> int:
        shared = sum(
            size for layers, size in self._shared.items() if any(start <= n < end for n in layers)
        )
        return self._always + shared + self._own[end] - self._own[start]

    def work(self, start: int, end: int) -> int:
        return self._work[end] - self._work[start]


def rtt(a: Candidate, b: Candidate) -> float:
    """Infinite if there is no link."""
    there = a.rtts.get(b.id)
    return b.rtts.get(a.id, math.inf) if there is None else there


def hop_seconds(a: Candidate, b: Candidate, max_rtt: float = math.inf) -> float:
    """Infinite if there is no link within the ceiling."""
    if a.id == b.id:
        return 0.0
    seconds = rtt(a, b)
    return seconds / 2 + HOP_SECONDS if seconds <= max_rtt else math.inf


def ring_seconds(route: Sequence[Candidate], max_rtt: float = math.inf) -> float:
    return sum(hop_seconds(a, b, max_rtt) for a, b in pairwise((*route, route[0])))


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
