"""What a head and a worker say to each other about a stage, apart from its frames."""

from typing import Literal

from msgspec import Struct

from stagemesh.backend import Manifest, StageOptions
from stagemesh.errors import DeviceError, LinkError, NoMemoryError, StageError
from stagemesh.placement.offload import Offload
from stagemesh.runtime.serving.watchdog import StuckError
from stagemesh.runtime.weights.slices import Portion
from stagemesh.sharing import Share, SilenceError
from stagemesh.status import Transfer

STAGE, RING = "stage", "ring"
"""The purposes of a head's link to a worker, and of links between a topology's nodes."""

Cause = Literal["crash", "stuck", "link", "silence", "refusal", "memory"]
"""A request may be behind a crash or a stuck stage. Nobody is blamed for a link, and for silence
only the node that kept it. After `memory`, the node that has failed lends less."""


class NotFiniteError(StageError):
    """A topology's first frame has failed as damaged weights make it fail."""


class Assign(Struct, frozen=True, kw_only=True, tag=True):
    """The head's first message on a stage's link. The lease lasts as long as the link."""

    model: str
    manifest: Manifest
    options: StageOptions
    generation: str
    start: int
    end: int
    ram: int
    offload: Offload = Offload()
    on_disk: int = 0
    portion: Portion = Portion()
    share: Share = Share()
    crew: tuple[str, ...] = ()
    """The nodes of a shared stage, by rank. Only the first has the next two."""
    after: str | None = None
    """The worker that sends it frames. None: the head does, on this link."""
    before: str | None = None
    """The worker that it sends frames to. None: the head, on this link."""


class Stock(Struct, frozen=True, tag=True):
    """Sent in place of an assignment that may come: only fetch its weights, and say `Loaded`."""

    assign: Assign


class Loading(Struct, frozen=True, tag=True):
    transfer: Transfer


class Loaded(Struct, frozen=True, tag=True):
    pass


class Failed(Struct, frozen=True, tag=True):
    reason: str
    cause: Cause
    rank: int | None = None
    """That of the node at fault, if it is another of the same stage."""

    @classmethod
    def of(cls, error: BaseException) -> "Failed":
        if isinstance(error, SilenceError):
            return cls(str(error), "silence", error.rank)
        if isinstance(error, NoMemoryError | DeviceError):
            return cls(str(error), "memory")
        if isinstance(error, StageError):
            return cls(str(error), "stuck" if isinstance(error, StuckError) else "crash")
        return cls(str(error), "link" if isinstance(error, LinkError) else "refusal")
