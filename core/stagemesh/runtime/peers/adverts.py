"""What each node tells all the others, with every heartbeat."""

from msgspec import Struct

from stagemesh.placement.offload import Gpus
from stagemesh.status import ModelStatus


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

    @property
    def vram(self) -> int:
        return sum(self.gpus.free)
