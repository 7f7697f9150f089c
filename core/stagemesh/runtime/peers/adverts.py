"""What each node tells all the others, with every heartbeat."""

from msgspec import Struct

from stagemesh.placement.offload import Gpus
from stagemesh.status import ModelStatus, StoredStatus


class Guest(Struct, frozen=True, array_like=True):
    """A model that was loaded on request."""

    model: str
    idle: float
    leaving: bool


class Listing(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The models that a request may name, as far as one node goes."""

    named: tuple[str, ...] = ()
    """Those that its operator has asked for, the configured ones first."""
    guests: tuple[Guest, ...] = ()
    aliases: dict[str, str] = {}
    stored: tuple[str, ...] = ()
    details: dict[str, StoredStatus] = {}
    """Of each of `stored`, as it would load it."""
    unloaded: tuple[str, ...] = ()
    """Those that its operator has just unloaded. Their own answers do not bring them back."""
    capacity: int = 0
    """The memory that it lends in all. Of the nodes that store a model, the largest heads it."""


class Lease(Struct, frozen=True, array_like=True):
    generation: str
    model: str
    first: bool
    """It is the first stage, so its lender is the topology's head."""
    ram: int
    vram: tuple[int, ...]


class Claim(Struct, frozen=True, array_like=True):
    """A model's place in the queue for memory."""

    model: str
    ticket: int
    guests: tuple[tuple[str, str], ...] = ()
    """Those that it waits to see leave, each as its head and its id."""
    generation: str = ""
    nodes: tuple[str, ...] = ()
    """With `generation`, the topology that it is forming, once it has a plan."""


class Advert(Struct, frozen=True, kw_only=True):
    computes: bool = False
    draining: bool = False
    ram: int = 0
    gpus: Gpus = Gpus()
    speed: float = 0.0
    cpu_speed: float = 0.0
    arithmetic: str = ""
    wants: tuple[str, ...] = ()
    """The ids of the models that it was asked to serve, as their head or standing by."""
    resting: tuple[str, ...] = ()
    """Those of `wants` that have failed here just now, and are left to other nodes."""
    heads: tuple[ModelStatus, ...] = ()
    replicas: tuple[str, ...] = ()
    """Those of `heads` that it serves whoever else does."""
    holds: tuple[str, ...] = ()
    """The hashes of the manifests of which it may have blobs."""
    leases: tuple[str, ...] = ()
    """The generations of the topologies that it lends memory to."""
    lent: tuple[Lease, ...] = ()
    listing: Listing = Listing()
    claims: tuple[Claim, ...] = ()

    @property
    def vram(self) -> int:
        return sum(self.gpus.free)
