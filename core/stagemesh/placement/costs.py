"""What a stage costs on a node, in memory and in time, and what a link adds."""

import math
import statistics
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise

from msgspec import Struct, structs

from stagemesh.backend import Manifest, Traits
from stagemesh.placement.offload import Gpus, Offload, Offloader

HOP_SECONDS = 0.001
"""What handing a frame to the next stage costs, beside the link's delay."""

SPEED_NOISE = 0.25
"""Measured speeds that are this close are taken to be equal."""

ASSUMED_RATE = 1e9 / 8
"""Bytes a second, for a link that has not been measured."""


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
    lean_speed: float = 0.0
    """As in `Machine`. 0 if it is not known."""
    disk_speed: float = 0.0
    """Bytes of experts a second from its disk. 0 if it is not known."""
    rtts: Mapping[str, float]
    """Seconds, by node id. A pair with no entry either way has no link."""
    rates: Mapping[str, float] = {}
    """Bytes a second that it sends, by node id, where that has been measured."""
    wirables: frozenset[str] = frozenset()
    """The nodes to which its link can carry a shared stage's exchanges."""
    wifis: frozenset[str] = frozenset()
    """Those to which it goes over Wi-Fi."""
    arithmetic: str = ""
    row_bytes: int = 0

    @property
    def vram(self) -> int:
        return sum(self.gpus.free)

    @property
    def memory(self) -> int:
        return self.ram + (0 if self.gpus.shared else self.vram)

    def running(self, traits: Traits) -> "Candidate":
        """As it is for this model. Weights wait for memory or for their unpacking, the slower."""
        ahead = self.cpu_speed / self.lean_speed if self.lean_speed > 0 else 0
        delay = sum(part * max(0, effort * ahead - 1) for part, effort in traits.lean_parts)
        cpu_speed = self.cpu_speed / (1 + delay)
        speed = self.speed if self.gpus.free else self.speed / (1 + delay)
        return structs.replace(self, speed=speed, cpu_speed=cpu_speed, row_bytes=traits.row_bytes)

    def seconds(self, work: float, on_gpus: float) -> float:
        """One token's time, if it reads `work` bytes, and `on_gpus` of them are there."""
        return on_gpus / self.speed + (work - on_gpus) / self.cpu_speed


class Cost(Struct, frozen=True):
    """Of one stage on one node."""

    ram: int
    offload: Offload
    seconds: float


class Spans:
    """Amounts that each count once in a range that has any of their layers. With none, in all."""

    def __init__(self, layers: int, amounts: Mapping[tuple[int, ...], int]) -> None:
        self.always = amounts.get((), 0)
        self.before = [0, *accumulate(amounts.get((n,), 0) for n in range(layers))]
        self.several = {key: amount for key, amount in amounts.items() if len(key) > 1}

    @classmethod
    def by_layer(cls, amounts: Sequence[int]) -> "Spans":
        return cls(len(amounts), {(n,): amount for n, amount in enumerate(amounts)})

    def of(self, start: int, end: int) -> int:
        total = self.always + self.before[end] - self.before[start]
        for layers, amount in self.several.items():
            total += amount * any(start <= n < end for n in layers)
        return total


class Sizes:
    """The bytes that any range of a model's layers takes, and those that a token reads there."""

    def __init__(self, manifest: Manifest, traits: Traits) -> None:
        self.layers = manifest.layers
        self.bounds = (0, *sorted(manifest.cuts), manifest.layers)
        held = Counter[tuple[int, ...]]({(n,): size for n, size in enumerate(traits.cache_bytes)})
        held[()] = traits.scratch_bytes
        for blob in manifest.blobs:
            held[blob.layers] += blob.size
        self.held, self.read = Spans(self.layers, held), Spans.by_layer(traits.work_bytes)
        self.offloader = Offloader(manifest, traits)

    def memory(self, start: int, end: int) -> int:
        return self.held.of(start, end)

    def work(self, start: int, end: int) -> int:
        return self.read.of(start, end)

    def cost(self, node: Candidate, start: int, end: int) -> Cost:
        offload, moved, on_gpus = self.offloader.fill(start, end, node.gpus)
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
    return seconds / 2 + HOP_SECONDS + rows * a.row_bytes / a.rates.get(b.id, ASSUMED_RATE)


def ring_seconds(route: Sequence[Candidate], max_rtt: float = math.inf) -> float:
    onward = sum(hop_seconds(a, b, max_rtt) for a, b in pairwise(route))
    return onward + hop_seconds(route[-1], route[0], max_rtt, rows=False)


def level_speeds(nodes: Sequence[Candidate], noise: float = SPEED_NOISE) -> list[Candidate]:
    """Give nodes of nearly equal speed the same one, so that noise makes no lopsided split."""
    groups: list[list[float]] = []
    for speed in sorted({s for node in nodes for s in (node.speed, node.cpu_speed)}, reverse=True):
        if not groups or speed < groups[-1][0] * (1 - noise):
            groups.append([])
        groups[-1].append(speed)
    level: dict[float, float] = {}
    for group in groups:
        level |= dict.fromkeys(group, statistics.median(group))
    return [structs.replace(n, speed=level[n.speed], cpu_speed=level[n.cpu_speed]) for n in nodes]
