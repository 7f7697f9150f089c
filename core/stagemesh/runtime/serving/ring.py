"""A stage's place in the ring: frames in, frames out. The same at the head and at a worker."""

from collections.abc import Awaitable, Callable

import anyio
from msgspec import Struct

from stagemesh.backend import Manifest, Stage, StageOptions, StageOutput
from stagemesh.decoding.frames import Frame, Inbox, Visit
from stagemesh.runtime.serving.watchdog import Watchdog
from stagemesh.runtime.wakeup import Wakeup
from stagemesh.runtime.weights.guard import Guard

LINK_PATIENCE = 30.0
"""Seconds that a frame may spend on links, beyond what its stages may spend on it."""


class LocalStage:
    """A stage on this node, and the frames that wait for it."""

    def __init__(
        self,
        stage: Stage,
        manifest: Manifest,
        layers: range,
        options: StageOptions,
        watchdog: Watchdog,
        guard: Guard | None = None,
    ) -> None:
        last = layers.stop == manifest.layers
        self.vocabulary = manifest.vocabulary
        self._stage = stage
        self._watchdog = watchdog
        self._guard = guard
        self._inbox = Inbox(options, manifest.vocabulary, stage.row_bytes, last)
        self._arrival = Wakeup()

    def put(self, frame: Frame) -> None:
        self._inbox.put(frame, anyio.current_time())
        self._arrival.notify()

    async def compute(self) -> Frame:
        """Wait for a frame, and return it as it is to be passed on."""
        while not self._inbox:
            await self._arrival.wait()
        frame, arrived = self._inbox.take()
        start = anyio.current_time()
        tokens = sum(len(window.tokens) for window in frame.windows)
        output = StageOutput()
        if frame.windows:
            if self._guard:
                self._guard.before_frame(start)
            self._watchdog.arm(start, frame.patience)
            output = await self._stage.run(frame.windows, frame.activations)
            self._watchdog.disarm()
        self._inbox.finish(frame, output)
        frame.visits.append(Visit(tokens, start - arrived, anyio.current_time() - start))
        return frame


class Ring(Struct, frozen=True):
    """A topology, as its head uses it."""

    names: tuple[str, ...]
    first: LocalStage
    send: Callable[[Frame], Awaitable[None]] | None
    """To the second stage. None if the first is the last."""
    receive: Callable[[], Awaitable[Frame]]
    """From the last stage, if that is another."""
    token_seconds: float
    """What the planner expects."""
