"""A stage's place in the ring: frames in, frames out. The same at the head and at a worker."""

import math
from collections.abc import Awaitable, Callable

import anyio
from msgspec import Struct

from stagemesh.backend import Manifest, Stage, StageOptions, StageOutput
from stagemesh.decoding.frames import Frame, Inbox, Visit
from stagemesh.errors import StageError


class StuckError(StageError):
    """A stage has work, and has made no progress in far more time than that should take."""


class Station:
    def __init__(
        self, stage: Stage, manifest: Manifest, layers: range, options: StageOptions
    ) -> None:
        last = layers.stop == manifest.layers
        self.deadline = math.inf
        """When the frame that it is computing, or is stuck on, is overdue."""
        self._stage = stage
        self._inbox = Inbox(options, manifest.vocabulary, stage.row_bytes, last)
        self._arrival = anyio.Event()

    def put(self, frame: Frame) -> None:
        self._inbox.put(frame, anyio.current_time())
        self._arrival.set()

    async def compute(self) -> Frame:
        """Wait for a frame, and return it as it is to be passed on."""
        while not self._inbox:
            self._arrival = anyio.Event()
            await self._arrival.wait()
        frame, arrived = self._inbox.take()
        start = anyio.current_time()
        tokens = sum(len(window.tokens) for window in frame.windows)
        output = StageOutput()
        if frame.windows:
            self.deadline = start + frame.patience
            with anyio.CancelScope(deadline=self.deadline) as waiting:
                output = await self._stage.run(frame.windows, frame.activations)
            if waiting.cancelled_caught:
                raise StuckError(f"it made no progress in {frame.patience:.0f} s")
            self.deadline = math.inf
        self._inbox.finish(frame, output)
        frame.visits.append(Visit(tokens, start - arrived, anyio.current_time() - start))
        return frame


class Ring(Struct, frozen=True):
    """A topology, as its head uses it."""

    names: tuple[str, ...]
    first: Station
    send: Callable[[Frame], Awaitable[None]] | None
    """To the second stage. None if the first is the last."""
    receive: Callable[[], Awaitable[Frame]]
    """From the last stage, if that is another."""
    token_seconds: float
    """What the planner expects."""
