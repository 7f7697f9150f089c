"""Runs stages, and shares of stages, for other nodes' models."""

import anyio
import structlog

from stagemesh.backend import Progress
from stagemesh.decoding.frames import Frame
from stagemesh.errors import LinkError, MeshError, StageError, first_error
from stagemesh.runtime.faults import explained
from stagemesh.runtime.peers.channel import Channel
from stagemesh.runtime.peers.view import MeshView
from stagemesh.runtime.serving.host import StageHost
from stagemesh.runtime.serving.messages import Assign, Failed, Loaded, Loading, Stock
from stagemesh.runtime.serving.ring import LocalStage
from stagemesh.runtime.serving.ties import Lobby, Ties, tied
from stagemesh.sharing import MAX_SHARES
from stagemesh.status import Transfer
from stagemesh.transport import Link

HEARD_SECONDS = 5.0
"""The most that a stage which has failed waits for the head to hear why."""

log = structlog.get_logger()


class Worker:
    def __init__(self, mesh: MeshView, host: StageHost, progress: Progress) -> None:
        self._mesh = mesh
        self._host = host
        self._progress = progress
        self._lobby = Lobby()

    async def serve_stage(self, link: Link) -> None:
        asked = await Channel[Assign | Stock](link, Assign | Stock).receive()
        assign = asked.assign if isinstance(asked, Stock) else asked
        head = Channel[Frame](link, Frame)
        about = log.bind(model=assign.model, layers=f"{assign.start} to {assign.end - 1}")
        async with tied(self._mesh, assign, self._lobby) as ties:
            try:
                self._check(assign)
                self._check_crew(assign, link.peer)
                if isinstance(asked, Stock):
                    await self._stock(assign, head)
                else:
                    await _Lease(self._progress, assign, head, ties).run(self._host)
            except* Exception as errors:
                error = first_error(errors)
                if not isinstance(error, MeshError):
                    error = StageError(explained(error, "stage failed", model=assign.model))
                about.info("stage ended", reason=str(error))
                await head.send(Failed.of(error))
            # Or the other nodes might report their lost links first, and hide the cause.
            with anyio.move_on_after(HEARD_SECONDS):
                while True:
                    await link.receive()

    async def serve_ring(self, link: Link) -> None:
        await self._lobby.arrive(link)

    async def _stock(self, assign: Assign, head: Channel[Frame]) -> None:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(head.link.receive)  # which raises if the head gives up
            await self._host.stock(assign, self._progress, head.link.peer)
            tasks.cancel_scope.cancel()
        await head.send(Loaded())

    def _check(self, assign: Assign) -> None:
        manifest, options = assign.manifest, assign.options
        if self._mesh.draining or not self._host.machine:
            raise MeshError("it is stopping, or computes nothing")
        if not manifest.hashed:
            raise MeshError("the head has not hashed the weights")
        ends = (*manifest.cuts, manifest.layers)
        starts = (0, *manifest.cuts) if assign.share.rank else manifest.cuts
        if assign.start not in starts or assign.end not in ends or assign.end <= assign.start:
            raise MeshError(
                f"layers {assign.start} to {assign.end - 1} are not a stage of the model"
            )
        if not (0 < options.slots <= 256 and 0 < options.width <= options.context):
            raise MeshError("the stage's slots, context or width are out of range")

    def _check_crew(self, assign: Assign, head: str) -> None:
        share, crew = assign.share, assign.crew or (self._mesh.id,)
        if not len({*crew}) == len(crew) == len(share.weights) <= MAX_SHARES:
            raise MeshError(f"a stage needs a share for each of up to {MAX_SHARES} different nodes")
        if not (min(share.weights) > 0 and sum(share.weights) < 2**31):
            raise MeshError("the stage's shares are out of range")
        if (share.rank, self._mesh.id) not in enumerate(crew):
            raise MeshError(f"it is not the stage's node of rank {share.rank}")
        if (crew[0] == head) != (assign.start == 0):
            raise MeshError("the head leads the first stage, and no other")
        if share.rank and (assign.after or assign.before):
            raise MeshError("only a stage's leader has a place in the ring")


class _Lease:
    def __init__(
        self, progress: Progress, assign: Assign, head: Channel[Frame], ties: Ties
    ) -> None:
        self._progress = progress
        self._assign = assign
        self._head = head
        self._ties = ties
        self._stage: LocalStage | None = None
        self._transfer: Transfer | None = None

    async def run(self, host: StageHost) -> None:
        assign = self._assign
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._listen)
            reporting = anyio.Lock()
            tasks.start_soon(self._report, reporting)
            mates = await self._ties.mates()
            async with host.open(assign, self._note, self._head.link.peer, mates) as stage:
                self._stage = stage
                async with reporting:
                    await self._head.send(Loaded())
                with stage.mover.interruptible():
                    if mates and assign.share.rank:
                        await stage.follow(*mates.channels)
                    else:
                        await self._lead(stage)

    async def _lead(self, stage: LocalStage) -> None:
        after, before = self._assign.after, self._assign.before
        async with anyio.create_task_group() as tasks:
            if after:
                tasks.start_soon(self._take_frames, stage, after)
            # The head sends no frame until every stage has loaded, so the next is ready for a link.
            frame = await stage.compute()
            following = Channel(await self._ties.call(before), Frame) if before else self._head
            while True:
                await following.send(frame)
                frame = await stage.compute()

    async def _take_frames(self, stage: LocalStage, after: str) -> None:
        frames = Channel[Frame](await self._ties.expect(after), Frame)
        while True:
            stage.put(await frames.receive())

    async def _listen(self) -> None:
        """Also how a lease ends: this raises when the head closes the link, or is lost."""
        while True:
            try:
                frame = await self._head.receive()
            except LinkError:
                if self._stage:
                    self._stage.mover.interrupted = True
                raise
            if not self._stage or self._assign.after or self._assign.share.rank:
                raise LinkError("the head sent a frame that this stage was not to get from it")
            self._stage.put(frame)

    def _note(self, what: str, done: int, total: int) -> None:
        self._transfer = Transfer(what, done, total)
        self._progress(what, done, total)

    async def _report(self, reporting: anyio.Lock) -> None:
        while not self._stage:
            if self._transfer:
                async with reporting:
                    await self._head.send(Loading(self._transfer))
            await anyio.sleep(0.25)
