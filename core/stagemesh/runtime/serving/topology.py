"""Forms a topology from a plan: every stage loaded and linked, or none."""

import secrets
import sys
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager

import anyio
from anyio.streams.memory import MemoryObjectSendStream

from stagemesh.backend import Manifest, Progress, StageOptions
from stagemesh.decoding.frames import MAX_FRAMES, Frame
from stagemesh.errors import LinkError, MeshError
from stagemesh.placement.planner import Placement, Plan
from stagemesh.runtime.peers.channel import Channel
from stagemesh.runtime.peers.view import MeshView
from stagemesh.runtime.serving.host import StageHost
from stagemesh.runtime.serving.messages import STAGE, Assign, Failed, Loaded, Loading
from stagemesh.runtime.serving.ring import LocalStage, Ring
from stagemesh.status import Transfer

Report = Loading | Loaded | Failed | Frame


class WorkerError(MeshError):
    def __init__(self, stage: Placement, failure: Failed) -> None:
        super().__init__(f"the stage on {stage.name} has ended: {failure.reason}")
        self.node = stage.node
        self.failure = failure


class Topology:
    def __init__(self, model: str, manifest: Manifest, options: StageOptions, plan: Plan) -> None:
        self.plan = plan
        self.options = options
        self.workers = [stage.node for stage in plan.stages[1:]]
        self.generation = secrets.token_hex(8)
        """Never used twice, even by a head that has restarted."""
        self.transfers: dict[str, Transfer] = {}
        """By node, while it fetches or reads its weights."""
        workers = [None, *self.workers, None]
        self._assigns = [
            Assign(
                model=model,
                manifest=manifest,
                options=options,
                generation=self.generation,
                start=stage.start,
                end=stage.end,
                ram=stage.ram,
                offload=stage.offload,
                after=workers[index - 1] if index else None,
                before=workers[index + 1],
            )
            for index, stage in enumerate(plan.stages)
        ]
        self._channels: dict[int, Channel[Report]] = {}
        self._first: LocalStage | None = None

    @asynccontextmanager
    async def form(
        self, mesh: MeshView, host: StageHost, progress: Progress
    ) -> AsyncIterator[Ring]:
        """The block is cancelled with a `WorkerError` as soon as any worker fails."""
        loaded = [anyio.Event() for _ in self.plan.stages[1:]]
        returning, returned = anyio.create_memory_object_stream[Frame](MAX_FRAMES)
        with returning, returned:
            async with anyio.create_task_group() as tasks:
                for index, event in enumerate(loaded, 1):
                    tasks.start_soon(self._lease, mesh, index, event, returning)
                async with host.open(self._assigns[0], progress) as first:
                    self._first = first
                    for event in loaded:
                        await event.wait()
                    names = tuple(stage.name for stage in self.plan.stages)
                    send = self._channels[1].send if loaded else None
                    with first.mover.interruptible():
                        yield Ring(names, first, send, returned.receive, self.plan.seconds)
                tasks.cancel_scope.cancel()

    async def _lease(
        self, mesh: MeshView, index: int, loaded: anyio.Event, frames: MemoryObjectSendStream[Frame]
    ) -> None:
        stage = self.plan.stages[index]
        try:
            async with aclosing(await mesh.connect(stage.node, STAGE)) as link:
                channel = self._channels[index] = Channel[Report](link, Report)
                await channel.send(self._assigns[index])
                while True:
                    match await channel.receive():
                        case Frame() as frame:
                            frames.send_nowait(frame)
                        case Loading(transfer):
                            self.transfers[stage.node] = transfer
                        case Loaded():
                            self.transfers.pop(stage.node, None)
                            loaded.set()
                        case Failed() as failure:
                            raise WorkerError(stage, failure)
        except (LinkError, anyio.WouldBlock) as error:
            raise WorkerError(stage, Failed(str(error), "link")) from None
        finally:
            if self._first and isinstance(sys.exception(), WorkerError):
                self._first.mover.interrupted = True
