"""What the planner decides."""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct

from stagemesh.errors import MeshError
from stagemesh.placement.offload import Offload
from stagemesh.sharing import Share

CPU_GAIN, GPU_GAIN = 8, 32
"""About how many tokens of a prompt are computed in the time that one takes by itself."""


class Seat(NamedTuple):
    """A node's place in a plan. Nodes with the same first layer share a stage."""

    node: str
    start: int
    weight: int = 1


Layout = Sequence[Seat]


class Member(Struct, frozen=True):
    """One node of a stage."""

    node: str
    """The node's id."""
    name: str
    weight: int
    """Its share of the stage, in proportion to the others'."""
    memory: int
    ram: int = 0
    offload: Offload = Offload()
    on_disk: int = 0
    """The bytes of its experts that have no memory."""


class Placement(Struct, frozen=True):
    """A stage. Its `node`, `name`, `memory`, `ram` and `offload` are those of its leader."""

    members: tuple[Member, ...]
    """The leader first. A plain stage has no other."""
    start: int
    end: int
    seconds: float
    alike: bool = True
    """Whether all compute on CPUs with equal arithmetic."""
    exchanging: float = 0.0
    """The part of `seconds` in which its nodes wait for their links."""
    sending: float = 0.0
    """The part of that which each further token of a frame adds."""
    reading: float = 0.0
    """The part of `seconds` in which its nodes wait for their disks."""

    def share(self, rank: int) -> Share:
        return Share(tuple(member.weight for member in self.members), rank, self.alike)

    @property
    def prompting(self) -> float:
        """Roughly the seconds of compute for each token of a prompt."""
        on_gpus = all(member.offload.layers for member in self.members)
        return (self.seconds - self.exchanging) / (GPU_GAIN if on_gpus else CPU_GAIN)

    @property
    def node(self) -> str:
        return self.members[0].node

    @property
    def name(self) -> str:
        return self.members[0].name

    @property
    def memory(self) -> int:
        return self.members[0].memory

    @property
    def ram(self) -> int:
        return self.members[0].ram

    @property
    def offload(self) -> Offload:
        return self.members[0].offload


class Plan(Struct, frozen=True):
    stages: tuple[Placement, ...]
    seconds: float
    """For one token: every stage, and one trip around the ring."""
    reasons: tuple[str, ...]

    @property
    def members(self) -> tuple[Member, ...]:
        """Every node of every stage, the head first."""
        return tuple(member for stage in self.stages for member in stage.members)

    @property
    def nodes(self) -> frozenset[str]:
        return frozenset(member.node for member in self.members)

    @property
    def sharers(self) -> int:
        """How many of its nodes compute a stage together with others."""
        return sum(len(stage.members) for stage in self.stages if stage.members[1:])

    @property
    def shares(self) -> bool:
        return self.sharers > 0

    @property
    def layout(self) -> tuple[Seat, ...]:
        return tuple(Seat(m.node, s.start, m.weight) for s in self.stages for m in s.members)

    @property
    def on_disk(self) -> int:
        return sum(member.on_disk for member in self.members)

    @property
    def on_gpus(self) -> bool:
        """Whether no layer and no expert is computed from RAM."""
        return all(m.offload.whole(s.end - s.start) for s in self.stages for m in s.members)


class NoPlanError(MeshError):
    """The nodes that are here now cannot run the model."""

    def __init__(self, message: str, missing: int = 0) -> None:
        super().__init__(message)
        self.missing = missing
        """Bytes of memory. 0 when memory is not the cause."""
