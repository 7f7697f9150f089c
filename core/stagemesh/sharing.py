"""Several nodes can compute one stage. Each holds a share of its matrices and of their caches.

What is divided comes in equal *units*, such as attention's heads, and a share is a run of them.
"""

import socket
from collections.abc import Iterator, Mapping
from itertools import accumulate

from msgspec import Struct

from stagemesh.errors import LinkError

MAX_SHARES = 8

SILENT_SECONDS = 15.0
"""How long a node waits for another in the middle of a frame."""


class SilenceError(LinkError):
    """Another node of the stage is there, but sends nothing. The next plan passes it over."""

    def __init__(self, rank: int) -> None:
        super().__init__(f"it sent nothing for {SILENT_SECONDS:.0f} s in the middle of a frame")
        self.rank = rank


class Share(Struct, frozen=True):
    """One node's part of a stage."""

    weights: tuple[int, ...] = (1,)
    """The proportions of all its nodes. The first *leads*: it alone is given frames."""
    rank: int = 0
    """This node's place among them."""
    alike: bool = True
    """Whether all compute on CPUs with equal arithmetic, and so get the same bits from one op."""

    def edges(self, units: int) -> tuple[int, ...]:
        """Where each node's run of the units starts, and where the last ends. Some may be empty."""
        total = sum(self.weights)
        sums = accumulate(self.weights, initial=0)
        return tuple((2 * units * before + total) // (2 * total) for before in sums)

    def of(self, units: int) -> range:
        return range(*self.edges(units)[self.rank : self.rank + 2])


class Slicing(Struct, frozen=True, array_like=True):
    """How a blob divides. A node's *slice* is its `ranges`, joined."""

    units: int
    parts: tuple[int, ...]
    """The bytes of each. Every part has all the units, as queries, keys and values have heads."""
    matrices: int = 1
    """The blob has the parts this many times, as for each of its experts."""

    def size(self, share: Share) -> int:
        return self.matrices * sum(self.parts) // self.units * len(share.of(self.units))

    def ranges(self, share: Share) -> Iterator[range]:
        own, start = share.of(self.units), 0
        for part in self.parts * self.matrices if own else ():
            unit = part // self.units
            yield range(start + unit * own.start, start + unit * own.stop)
            start += part


class DividedLayer(Struct, frozen=True):
    """Every node has all that a layer's `Traits` count beyond this."""

    work_bytes: Mapping[int, int]
    """By the number of units in which they divide, as in the next."""
    cache_bytes: Mapping[int, int]
    exchanges: int
    """How often a frame waits for the other nodes."""
    row_bytes: int
    """What all the shares of those exchanges come to, for one token. Each goes to every node."""
    unlike_row_bytes: int = 0
    """The same among nodes that are not `alike`, if it is more."""


class Division(Struct, frozen=True, kw_only=True):
    """How a model divides among the nodes of a stage."""

    layers: tuple[DividedLayer, ...]
    sliced: Mapping[str, Slicing]
    """By the blob's name."""
    led: frozenset[str] = frozenset()
    """Blobs that only the leader needs whole. The others need their slices of these, if any."""
    output_bytes: int = 0
    """What all the shares of one token's logits come to. They go to the leader alone."""
    undivided: tuple[str, ...] = ()
    """For people: the large things that every node computes, such as "attention"."""

    def needs_whole(self, name: str, share: Share) -> bool:
        return share.rank == 0 if name in self.led else name not in self.sliced


class Wire(Struct, frozen=True):
    """A connection to another node that no Python reads, and fresh keys of 32 bytes for it."""

    socket: socket.socket
    sending_key: bytes
    receiving_key: bytes


class Crew(Struct, frozen=True):
    """The nodes of a stage, as one of them sees them."""

    share: Share
    wires: Mapping[int, Wire]
    """To each of the others, by rank. Nothing may be sent on one before the first frame."""
