"""A stage's place in the ring: frames in, frames out. The same at the head and at a worker."""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager

import anyio
from msgspec import Struct

from stagemesh.backend import Manifest, Stage, StageOptions, StageOutput
from stagemesh.decoding.frames import Frame, Inbox, Inputs, Visit
from stagemesh.errors import MeshError, StageError
from stagemesh.runtime.faults import explained
from stagemesh.runtime.serving.moves import MOVE_PATIENCE, Mover
from stagemesh.runtime.serving.prefix_store import PrefixStore
from stagemesh.runtime.serving.watchdog import Watchdog
from stagemesh.runtime.wakeup import Wakeup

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
        mover: Mover | None = None,
    ) -> None:
        last = layers.stop == manifest.layers
        self.vocabulary = manifest.vocabulary
        self.mover = mover or Mover(stage, PrefixStore(lambda _: 0), "", "")
        self.projector = stage.projector
        self._stage = stage
        self._watchdog = watchdog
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
        if frame.moves or frame.dropped:
            await self._move(frame)  # which counts as waiting, since it is no cost of the tokens
        windows = frame.windows
        if frame.keep and not isinstance(frame.work, Inputs):
            self.mover.written.update(window.slot for window in windows)
        start = anyio.current_time()
        tokens = sum(len(window.tokens) for window in frame.windows)
        output = StageOutput()
        if windows:
            self._watchdog.arm(start, frame.patience)
            with _as_crash():
                output = await self._stage.run(windows, frame.activations)
            self._watchdog.disarm()
        self._inbox.finish(frame, output)
        busy = anyio.current_time() - start
        frame.visits.append(Visit(tokens, start - arrived, busy, output.computing or (busy,)))
        return frame

    async def _move(self, frame: Frame) -> None:
        self._watchdog.arm(anyio.current_time(), MOVE_PATIENCE)
        for move in frame.moves:
            with _as_crash():
                if not await self.mover.move(move, frame):
                    self._inbox.miss(frame, move)
        self._watchdog.disarm()
        for key in frame.dropped:
            self.mover.drop(key)


@contextmanager
def _as_crash() -> Iterator[None]:
    """An exception is a crash like any other, so that its request is found."""
    try:
        yield
    except MeshError:
        raise
    except Exception as error:
        raise StageError(explained(error, "stage failed")) from None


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
