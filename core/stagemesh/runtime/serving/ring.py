"""A stage's place in the ring: frames in, frames out. The same at the head and at a worker."""

from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import cast

import anyio
from msgspec import Struct

from stagemesh.backend import Manifest, SharedStage, Stage, StageOptions, StageOutput
from stagemesh.decoding.frames import Frame, Inbox, Text, Visit
from stagemesh.errors import LinkError, MeshError, StageError
from stagemesh.runtime.faults import explained
from stagemesh.runtime.peers.channel import Channel
from stagemesh.runtime.serving.moves import MOVE_PATIENCE, Mover
from stagemesh.runtime.serving.prefix_store import PrefixStore
from stagemesh.runtime.serving.watchdog import Watchdog
from stagemesh.runtime.wakeup import Wakeup
from stagemesh.sharing import SILENT_SECONDS
from stagemesh.windows import Close, Fork, Load

LINK_PATIENCE = 30.0
"""Seconds that a frame may spend on links, beyond what its stages may spend on it."""


class LocalStage:
    """A stage on this node, or its share of one, and the frames that wait for it."""

    def __init__(
        self,
        stage: Stage,
        manifest: Manifest,
        layers: range,
        options: StageOptions,
        watchdog: Watchdog,
        mover: Mover | None = None,
        followers: Sequence[Channel[Frame]] = (),
    ) -> None:
        last = layers.stop == manifest.layers
        self.vocabulary = manifest.vocabulary
        self.mover = mover or Mover(stage, PrefixStore(lambda _: 0), "", "")
        self.projector = stage.projector
        self.followers = followers
        self._stage = stage
        self._watchdog = watchdog
        self._inbox = Inbox(options, manifest.vocabulary, stage.row_bytes, last, manifest.adapters)
        self._arrival = Wakeup()

    def put(self, frame: Frame) -> None:
        self._inbox.put(frame, anyio.current_time())
        self._arrival.notify()

    async def compute(self) -> Frame:
        """Wait for a frame, and return it as it is to be passed on."""
        while not self._inbox:
            await self._arrival.wait()
        frame, arrived = self._inbox.take()
        if frame.moves or frame.dropped or not self.mover.written.issuperset(frame.keep):
            await self._move(frame)  # which counts as waiting, since it is no cost of the tokens
        windows = frame.windows
        start = anyio.current_time()
        tokens = sum(len(window.tokens) for window in frame.windows)
        output = StageOutput()
        if windows:
            # A leader that waits for a silent follower must have the time to say so.
            self._watchdog.arm(start, frame.patience + SILENT_SECONDS * bool(self.followers))
            with _as_crash():
                output = await self._stage.run(windows, frame.activations)
            self._watchdog.disarm()
        self._inbox.finish(frame, output)
        busy = anyio.current_time() - start
        frame.visits.append(Visit(tokens, start - arrived, busy, output.computing or (busy,)))
        return frame

    async def follow(self, leader: Channel[Frame]) -> None:
        """The backend computes as the leader's tells it. Only frames' moves come through here."""
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._obey, leader)
            with _as_crash():
                await cast(SharedStage, self._stage).follow()

    async def _obey(self, leader: Channel[Frame]) -> None:
        while True:
            frame = await leader.receive()
            if frame.windows or any(isinstance(move, Close) for move in frame.moves):
                raise LinkError(f"frame {frame.number} has work that only a leader can do")
            self.put(frame)
            await leader.send(await self.compute())

    async def _move(self, frame: Frame) -> None:
        """Every node of the stage makes the moves at once. A miss at any is a miss."""
        copies, written = [m for m in frame.moves if not isinstance(m, Close)], self.mover.written
        part = Frame(
            frame.number,
            Text(),
            frame.patience,
            b"",
            copies,
            dropped=frame.dropped,
            keep=frame.keep,
        )
        told = self.followers if copies or part.dropped or {*part.keep} - written else ()
        self._watchdog.arm(anyio.current_time(), MOVE_PATIENCE)
        for follower in told:
            await follower.send(part)
        for move in frame.moves:
            with _as_crash():
                if not await self.mover.move(move, frame):
                    self._inbox.miss(frame, move)
        self._watchdog.disarm()
        for key in frame.dropped:
            self.mover.drop(key)
        written.update(frame.keep)
        for follower in told:
            missed = (await _reply(follower)).missed
            for move in frame.moves:
                if isinstance(move, Fork | Load) and (move.slot, move.epoch) in missed:
                    self._inbox.miss(frame, move)


async def _reply(follower: Channel[Frame]) -> Frame:
    """It watches itself. This is for what that misses."""
    with anyio.move_on_after(MOVE_PATIENCE + LINK_PATIENCE):
        return await follower.receive()
    raise LinkError("a follower has not said how its moves went")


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
    pulse: Callable[[], int] = int
    """It rises while any stage waits for a disk that delivers."""
