"""What a share of a stage holds and computes."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import pairwise

from msgspec.structs import replace

from stagemesh.backend import Manifest, Traits
from stagemesh.placement.costs import Candidate, Sizes, Spans
from stagemesh.placement.offload import Offload
from stagemesh.placement.plans import Member
from stagemesh.sharing import Division, Share

Weights = tuple[int, ...]
Terms = list[tuple[float, Spans]]
"""A sum of multiples, which can be taken over one range of layers or over all at once."""

_WHOLE = 0
"""In place of a number of units, for what is not divided."""


def total(terms: Terms, start: int, end: int) -> float:
    return sum(factor * spans.of(start, end) for factor, spans in terms)


class Divider:
    def __init__(self, manifest: Manifest, traits: Traits, division: Division) -> None:
        self._manifest, self._traits, self._division = manifest, traits, division
        self.layers = count = manifest.layers
        held = defaultdict[tuple[int, bool], Counter[tuple[int, ...]]](Counter)
        read = defaultdict[int, Counter[tuple[int, ...]]](Counter)
        held[_WHOLE, False][()] = traits.scratch_bytes
        for blob in manifest.blobs:
            units = slicing.units if (slicing := division.sliced.get(blob.name)) else _WHOLE
            held[units, blob.name in division.led][blob.layers] += blob.size
        for n, layer in enumerate(division.layers):
            cache = traits.cache_bytes[n] - sum(layer.cache_bytes.values())
            for units, size in {_WHOLE: cache, **layer.cache_bytes}.items():
                held[units, False][n,] += size
            work = traits.work_bytes[n] - sum(layer.work_bytes.values())
            for units, size in {_WHOLE: work, **layer.work_bytes}.items():
                read[units][n,] += size
        self._held = {key: Spans(count, sizes) for key, sizes in held.items()}
        self._read = {units: Spans(count, sizes) for units, sizes in read.items()}
        self.units = sorted({*read, *(units for units, _ in held)} - {_WHOLE})
        """Each number of units in which something divides."""
        last = (count - 1,)
        waits = Counter[tuple[int, ...]]({(): 1, last: 1})  # for the order, and for the logits
        waits.update({(n,): layer.exchanges for n, layer in enumerate(division.layers)})
        self.waits = Spans(count, waits)
        self.rows = Spans.by_layer([layer.row_bytes for layer in division.layers])
        self.unlike_rows = Spans.by_layer(
            [max(layer.row_bytes, layer.unlike_row_bytes) for layer in division.layers]
        )
        self.logits = Spans(count, {last: division.output_bytes})
        self._layer = sum(spans.before[-1] for spans in self._held.values()) / count
        self._sizes: dict[tuple[bool, tuple[float, ...]], Sizes] = {}
        self._parts: dict[Weights, list[dict[int, float]]] = {}

    def held(self, weights: Weights, rank: int) -> Terms:
        """In bytes."""
        parts = self._parts_of(weights)[rank]
        return [
            (1 if led and not rank else parts[units], spans)
            for (units, led), spans in self._held.items()
            if units or not (led and rank)
        ]

    def divisible(self, start: int, end: int) -> int:
        """The bytes that shares are taken of."""
        return sum(spans.of(start, end) for (units, _), spans in self._held.items() if units)

    def gpu_room(self, node: Candidate, part: float) -> float:
        """What its GPUs are sure to take of so large a share, given that each has whole layers."""
        lost = self._traits.scratch_bytes + node.gpus.overhead + part * self._layer
        return sum(max(0, free - lost) for free in node.gpus.free)

    def computing(self, weights: Weights, speeds: Sequence[float]) -> Terms:
        """In seconds. Each kind of work takes as long as the slowest node does over its units."""
        nodes = list(zip(self._parts_of(weights), speeds, strict=True))
        return [
            (max(parts[units] / speed for parts, speed in nodes), spans)
            for units, spans in self._read.items()
        ]

    def members(
        self, nodes: Sequence[Candidate], weights: Weights, start: int, end: int
    ) -> tuple[Member, ...]:
        members = []
        for rank, node in enumerate(nodes):
            ram = memory = math.ceil(total(self.held(weights, rank), start, end))
            offload = Offload()
            if node.vram:
                cost = self._share(weights, rank).cost(node, start, end)
                ram, offload = cost.ram, cost.offload
            members.append(Member(node.id, node.name, weights[rank], memory, ram, offload))
        return tuple(members)

    def seconds(
        self, nodes: Sequence[Candidate], members: Sequence[Member], start: int, end: int
    ) -> float:
        """Of computing one token. A GPU is of no help in a layer that another node has in RAM."""
        weights, edges = tuple(member.weight for member in members), {start, end}
        for member in members:
            first = end - sum(member.offload.layers)
            edges |= {first, first + member.offload.cpu_expert_layers}

        def speed(rank: int, layers: range) -> float:
            node, offload = nodes[rank], members[rank].offload
            if not offload.layers:
                return node.cpu_speed
            sizes = self._share(weights, rank)
            work = sizes.work(layers.start, layers.stop) or 1
            return work / node.seconds(work, sizes.offloader.read_on_gpus(offload, end, layers))

        seconds = 0.0
        for low, high in pairwise(sorted(edges)):
            speeds = [speed(rank, range(low, high)) for rank in range(len(nodes))]
            seconds += total(self.computing(weights, speeds), low, high)
        return seconds

    def _parts_of(self, weights: Weights) -> list[dict[int, float]]:
        """By rank, and then by a number of units, the fraction of them that it has."""
        if weights not in self._parts:
            edges = {units: Share(weights).edges(units) for units in self.units}
            self._parts[weights] = [
                {_WHOLE: 1.0} | {n: (at[rank + 1] - at[rank]) / n for n, at in edges.items()}
                for rank in range(len(weights))
            ]
        return self._parts[weights]

    def _share(self, weights: Weights, rank: int) -> Sizes:
        """As if it were a whole, smaller model."""
        parts, division = self._parts_of(weights)[rank], self._division
        if (key := (not rank, tuple(parts.values()))) not in self._sizes:
            share, blobs = Share(weights, rank), []
            for blob in self._manifest.blobs:
                if division.needs_whole(blob.name, share):
                    blobs.append(blob)
                elif slicing := division.sliced.get(blob.name):
                    blobs.append(replace(blob, size=math.ceil(blob.size * parts[slicing.units])))
            cache, work = list(self._traits.cache_bytes), list(self._traits.work_bytes)
            for n, layer in enumerate(division.layers):
                for own, sizes in ((cache, layer.cache_bytes), (work, layer.work_bytes)):
                    own[n] -= int(sum(size * (1 - parts[units]) for units, size in sizes.items()))
            kept = zip(self._traits.ram_bytes, cache, self._traits.cache_bytes, strict=False)
            traits = replace(
                self._traits,
                cache_bytes=tuple(cache),
                ram_bytes=tuple(size * own // (whole or 1) for size, own, whole in kept),
                work_bytes=tuple(work),
            )
            projector = None if rank else self._manifest.projector
            manifest = replace(self._manifest, blobs=tuple(blobs), projector=projector)
            self._sizes[key] = Sizes(manifest, traits)
        return self._sizes[key]
