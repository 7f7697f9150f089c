"""Measurements for sinks. None holds any text of a prompt or answer."""

from collections.abc import Callable, Sequence
from typing import Protocol

from msgspec import Struct

from stagemesh.requests import Timings


class StageSpan(Struct, frozen=True):
    """When a stage computed a frame, in Unix seconds by the head's clock."""

    node: str
    start: float
    seconds: float
    stage: int = 0
    """Its place in the ring. Two nodes may have one name."""


class FrameTraced(Struct, frozen=True, kw_only=True):
    """A frame has been round the ring."""

    model: str
    requests: tuple[str, ...]
    tokens: int
    committed: int
    """Tokens that it added to answers."""
    prompt: bool
    wasted: bool
    spans: tuple[StageSpan, ...]


class RequestEnded(Struct, frozen=True, kw_only=True):
    model: str
    request: str
    start: float
    """Unix seconds."""
    seconds: float
    outcome: str
    """The finish reason, `cancelled`, or an error's code."""
    queue_seconds: float | None = None
    """How long it waited for its first frame. None if it never came to the queue."""
    first_token_seconds: float | None = None
    timings: Timings | None = None


class StageLost(Struct, frozen=True, kw_only=True):
    model: str
    reason: str


Measurement = FrameTraced | RequestEnded | StageLost


class Sink(Protocol):
    def record(self, measurements: Sequence[Measurement]) -> None:
        """Runs on a thread. A sink that falls behind loses measurements, and that is logged."""


class SinkSpec(Struct, frozen=True):
    name: str
    create: Callable[[], Sink]
