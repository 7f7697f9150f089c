"""Which of a stage's layers go on which of a node's GPUs."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate, zip_longest

from msgspec import Struct
from msgspec.structs import replace

from stagemesh.backend import Manifest, Traits


def lendable(free: int, *, gpu: bool = False) -> int:
    """What a node lends of free memory. It leaves a tenth, but at most 1 GiB of a GPU's."""
    return free - min(free // 10, 1 << 30 if gpu else free)


class Gpus(Struct, frozen=True):
    """What a node lends of its GPUs."""

    free: tuple[int, ...] = ()
    """Bytes on each."""
    shared: bool = False
    """Their memory is part of the RAM, so what they hold is taken from that too."""
    most_layers: int | None = None
    cpu_moe: bool = False
    overhead: int = 0
    """What each process takes of a card that it uses, before any buffer."""

    def plus(self, memory: Sequence[int]) -> "Gpus":
        return replace(self, free=tuple(map(sum, zip_longest(self.free, memory, fillvalue=0))))


class Offload(Struct, frozen=True):
    """The first GPU holds a stage's last layers, the second those before them, and so on."""

    layers: tuple[int, ...] = ()
    memory: tuple[int, ...] = ()
    cpu_expert_layers: int = 0
    """How many of the layers on GPUs, from the first, keep their experts in RAM."""

    def whole(self, layers: int) -> bool:
        return sum(self.layers) == layers and not self.cpu_expert_layers


class _Sums:
    """Bytes over any range of layers, with those of experts kept apart."""

    def __init__(self, totals: Sequence[int], experts: Sequence[int]) -> None:
        self._totals, self._experts = [0, *accumulate(totals)], [0, *accumulate(experts)]

    def of(self, start: int, end: int, experts_from: int) -> int:
        left_out = self._experts[min(max(start, experts_from), end)] - self._experts[start]
        return self._totals[end] - self._totals[start] - left_out


class Offloader:
    """A token reads all of a layer's attention but few of its experts, so those leave first."""

    def __init__(self, manifest: Manifest, traits: Traits) -> None:
        dense, experts = [0] * manifest.layers, [0] * manifest.layers
        in_ram, sparse = set(traits.ram_blobs), set(traits.expert_blobs)
        for blob in manifest.blobs:
            if blob.layers and blob.name not in in_ram:
                (experts if blob.name in sparse else dense)[max(blob.layers)] += blob.size
        held = [sum(parts) for parts in zip(dense, experts, traits.cache_bytes, strict=True)]
        held = [size - kept for size, kept in zip_longest(held, traits.ram_bytes, fillvalue=0)]
        chosen = [
            max(0, work - own) if has else 0
            for work, own, has in zip(traits.work_bytes, dense, experts, strict=True)
        ]
        self._held, self._work = _Sums(held, experts), _Sums(traits.work_bytes, chosen)
        self._has_experts = any(experts)
        self._scratch, self._projects = traits.scratch_bytes, bool(manifest.projector)

    def fill(self, start: int, end: int, gpus: Gpus) -> tuple[Offload, int, int]:
        """Also gives the bytes that thereby leave RAM, and those that a token reads on GPUs."""
        if gpus.most_layers is not None:
            start = max(start, end - gpus.most_layers)
        experts_from = 0
        if self._has_experts:
            tried = range(end if gpus.cpu_moe else start, end)
            experts_from = tried.start + bisect_left(
                tried, True, key=lambda layer: self._pack(start, end, gpus, layer)[-1] == start
            )
        tops = self._pack(start, end, gpus, experts_from)
        if (first := tops[-1]) == end:
            return Offload(), 0, 0
        parts = list(zip(tops[1:], tops, strict=False))
        offload = Offload(
            tuple(top - low for low, top in parts),
            tuple(
                self._taken(low, top, experts_from, gpus) if top > low else 0 for low, top in parts
            ),
            max(0, experts_from - first),
        )
        held, work = (sums.of(first, end, experts_from) for sums in (self._held, self._work))
        return offload, held, work

    def read_on_gpus(self, offload: Offload, end: int, layers: range) -> int:
        """What a token reads there in some of the layers of a stage that ends at `end`."""
        first = end - sum(offload.layers)
        start = min(max(first, layers.start), layers.stop)
        return self._work.of(start, layers.stop, first + offload.cpu_expert_layers)

    def _taken(self, start: int, end: int, experts_from: int, gpus: Gpus) -> int:
        """Of one GPU. A projector goes with the first layer, in a process of its own."""
        processes = 1 + (self._projects and not start)
        return self._scratch + processes * gpus.overhead + self._held.of(start, end, experts_from)

    def _pack(self, start: int, end: int, gpus: Gpus, experts_from: int) -> list[int]:
        """`end`, and then the first layer on each GPU."""
        tops = [end]
        for free in gpus.free:
            too_many = bisect_left(
                range(start, tops[-1]),
                -free,
                key=lambda low: -self._taken(low, tops[-1], experts_from, gpus),
            )
            tops.append(start + too_many)
        return tops
