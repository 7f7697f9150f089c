"""What each node tells all the others, with every heartbeat."""

from enum import StrEnum, auto

from msgspec import Struct

from stagemesh.backend import Purpose, StandIn
from stagemesh.placement.offload import Gpus
from stagemesh.status import ModelStatus, StoredStatus


class Why(StrEnum):
    """Why a node has an entry for a model."""

    CONFIGURED = auto()
    """The nodes that are configured for it elect one head."""
    LOADED = auto()
    """By the operator. Like a guest, it is served here whoever else serves it."""
    GUEST = auto()
    STORED = auto()
    """A request would have it loaded."""
    UNLOADED = auto()
    """Just now, by the operator. Its own answers do not bring it back."""
    MISSING = auto()
    """It is stored, but one of its files has been moved or deleted."""

    @property
    def named(self) -> bool:
        """Whether the operator has asked for it."""
        return self in (Why.CONFIGURED, Why.LOADED)


class Phase(StrEnum):
    STANDING_BY = auto()
    """Another node heads the model, or its head is being chosen."""
    PREPARING = auto()
    """Its weights are being found, and its tokenizer and draft model opened."""
    PLANNING = auto()
    WAITING = auto()
    """It does not fit the mesh as that is now."""
    LOADING = auto()
    """A topology's stages are being loaded and proved."""
    READY = auto()
    RECOVERING = auto()
    """A topology has ended, and what it held is being given back."""
    FAILED = auto()
    """A fault has ended its head. It rests, and meanwhile another node may take over."""
    ENDED = auto()


class Identity(Struct, frozen=True):
    """Names the weights that an answer depends on. It has at least one of the two."""

    sha256: str | None = None
    stand_in: StandIn | None = None

    def matches(self, other: "Identity") -> bool:
        if self.sha256 and other.sha256:
            return self.sha256 == other.sha256
        return self.stand_in is not None and self.stand_in == other.stand_in

    def may_match(self, head: "Identity | None") -> bool:
        """Once that head has found its weights and, if that would tell, hashed them."""
        return head is None or self.matches(head) or bool(self.sha256 and not head.sha256)


class Claim(Struct, frozen=True, array_like=True):
    """A model's place in the queue for memory."""

    ticket: int
    guests: tuple[tuple[str, str], ...] = ()
    """Those that it waits to see leave, each as its head and its id."""
    generation: str = ""
    nodes: tuple[str, ...] = ()
    """With `generation`, the topology that it is forming, once it has a plan."""


class Entry(Struct, frozen=True, omit_defaults=True):
    """One model at one node."""

    why: Why
    phase: Phase = Phase.ENDED
    aliases: tuple[str, ...] = ()
    status: ModelStatus | None = None
    """Set while this node heads it."""
    weights: Identity | None = None
    fetches: bool = False
    """It may take over, and would then need another head's weights."""
    failure: str = ""
    """Why it cannot be restored after a restart. No new request waits for it then."""
    claim: Claim | None = None
    idle: float = 0.0
    leaving: bool = False
    """It takes no more requests."""
    stored: StoredStatus | None = None
    """Set if a request would load it from this node's store."""
    stored_sha256: str | None = None

    @property
    def purpose(self) -> Purpose | None:
        """None until it is known."""
        if self.status and self.status.ctx_size:
            return self.status.purpose
        return self.stored.purpose if self.stored else None


class Lease(Struct, frozen=True, array_like=True):
    model: str
    first: bool
    """It is the first stage, so its lender is the topology's head."""
    ram: int
    vram: tuple[int, ...]
    pulse: int = 0
    """For a stage with experts on disk, it rises whenever that has told of progress."""


class Edition(Struct, frozen=True, array_like=True):
    """Digests of a node's presets, which are too long to go with every heartbeat."""

    configured: bytes = b""
    stored: bytes = b""


class Advert(Struct, frozen=True, kw_only=True):
    name: str = ""
    computes: bool = False
    draining: bool = False
    ram: int = 0
    gpus: Gpus = Gpus()
    capacity: int = 0
    """The memory that it lends in all. Of the nodes that store a model, the largest heads it."""
    speed: float = 0.0
    cpu_speed: float = 0.0
    lean_speed: float = 0.0
    disk_speed: float | None = None
    """Of its store, once some head has asked for that. 0 if it cannot be measured."""
    asks_for_disks: bool = False
    arithmetic: str = ""
    holds: tuple[str, ...] = ()
    """The hashes of the manifests of which it may have blobs."""
    lent: dict[str, Lease] = {}
    """By the generation of the topology that has it."""
    models: dict[str, Entry] = {}
    """By id, the configured ones first."""
    presets: Edition = Edition()

    @property
    def vram(self) -> int:
        return sum(self.gpus.free)

    @property
    def served(self) -> dict[str, Entry]:
        """The models that it heads, or stands by for."""
        return {key: each for key, each in self.models.items() if each.phase is not Phase.ENDED}

    @property
    def heads(self) -> list[ModelStatus]:
        return [entry.status for entry in self.models.values() if entry.status]
