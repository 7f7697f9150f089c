"""Runs stages for other nodes' models."""

from contextlib import AsyncExitStack, aclosing

import anyio
import structlog

from stagemesh.backend import Progress
from stagemesh.decoding.frames import Frame
from stagemesh.errors import LinkError, MeshError, StageError, first_error
from stagemesh.runtime.faults import explained
from stagemesh.runtime.peers.channel import Channel
from stagemesh.runtime.peers.view import MeshView
from stagemesh.runtime.serving.host import StageHost
from stagemesh.runtime.serving.messages import RING, Assign, Failed, Loaded, Loading
from stagemesh.runtime.serving.ring import LocalStage
from stagemesh.status import Transfer
from stagemesh.transport import Link

log = structlog.get_logger()


class Worker:
    def __init__(self, mesh: MeshView, host: StageHost, progress: Progress) -> None:
        self._mesh = mesh
        self._host = host
        self._progress = progress
        self._expected: dict[tuple[str, str], tuple[LocalStage, anyio.Event]] = {}
        """By generation and the worker before: the stage, and what to set if that link ends."""

    async def serve_stage(self, link: Link) -> None:
        assign = await Channel[Assign](link, Assign).receive()
        head = Channel[Frame](link, Frame)
        about = log.bind(model=assign.model, layers=f"{assign.start} to {assign.end - 1}")
        try:
            self._check(assign)
            await _Lease(self._mesh, self._progress, assign, head, self._expected).run(self._host)
        except* Exception as errors:
            error = first_error(errors)
            if not isinstance(error, MeshError):
                error = StageError(explained(error, "stage failed", model=assign.model))
            about.info("stage ended", reason=str(error))
            await head.send(Failed.of(error))

    async def serve_ring(self, link: Link) -> None:
        generation = await Channel[str](link, str).receive()
        if found := self._expected.get((generation, link.peer)):
            stage, ended = found
            frames = Channel[Frame](link, Frame)
            try:
                while True:
                    stage.put(await frames.receive())
            finally:
                ended.set()

    def _check(self, assign: Assign) -> None:
        manifest, options = assign.manifest, assign.options
        if self._mesh.draining or not self._host.machine:
            raise MeshError("it is stopping, or computes nothing")
        if not manifest.hashed:
            raise MeshError("the head has not hashed the weights")
        ends = (*manifest.cuts, manifest.layers)
        if (
            assign.start not in manifest.cuts
            or assign.end not in ends
            or assign.end <= assign.start
        ):
            raise MeshError(
                f"layers {assign.start} to {assign.end - 1} are not a stage of the model"
            )
        if not (0 < options.slots <= 256 and 0 < options.width <= options.context):
            raise MeshError("the stage's slots, context or width are out of range")


class _Lease:
    def __init__(
        self,
        mesh: MeshView,
        progress: Progress,
        assign: Assign,
        head: Channel[Frame],
        expected: dict[tuple[str, str], tuple[LocalStage, anyio.Event]],
    ) -> None:
        self._mesh = mesh
        self._progress = progress
        self._assign = assign
        self._head = head
        self._expected = expected
        self._stage: LocalStage | None = None
        self._transfer: Transfer | None = None

    async def run(self, host: StageHost) -> None:
        assign = self._assign
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._listen)
            reporting = anyio.Lock()
            tasks.start_soon(self._report, reporting)
            async with host.open(assign, self._note, self._head.link.peer) as stage:
                key, cut = (assign.generation, assign.after or ""), anyio.Event()
                self._stage, self._expected[key] = stage, (stage, cut)
                try:
                    tasks.start_soon(self._watch, stage, cut)
                    async with reporting:
                        await self._head.send(Loaded())
                    with stage.mover.interruptible():
                        await self._compute(stage)
                finally:
                    del self._expected[key]

    async def _compute(self, stage: LocalStage) -> None:
        # The head sends no frame until every stage has loaded, so the next is ready for a link.
        frame = await stage.compute()
        async with AsyncExitStack() as stack:
            following = self._head
            if self._assign.before:
                link = await self._mesh.connect(self._assign.before, RING)
                following = Channel(await stack.enter_async_context(aclosing(link)), Frame)
                await following.send(self._assign.generation)
            while True:
                await following.send(frame)
                frame = await stage.compute()

    async def _listen(self) -> None:
        """Also how a lease ends: this raises when the head closes the link, or is lost."""
        while True:
            try:
                frame = await self._head.receive()
            except LinkError:
                if self._stage:
                    self._stage.mover.interrupted = True
                raise
            if not self._stage or self._assign.after:
                raise LinkError("the head sent a frame that this stage was not to get from it")
            self._stage.put(frame)

    async def _watch(self, stage: LocalStage, cut: anyio.Event) -> None:
        await cut.wait()
        stage.mover.interrupted = True
        raise LinkError("the link from the stage before it has ended")

    def _note(self, what: str, done: int, total: int) -> None:
        self._transfer = Transfer(what, done, total)
        self._progress(what, done, total)

    async def _report(self, reporting: anyio.Lock) -> None:
        while not self._stage:
            if self._transfer:
                async with reporting:
                    await self._head.send(Loading(self._transfer))
            await anyio.sleep(0.25)
