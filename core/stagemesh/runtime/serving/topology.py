"""Forms a topology from a plan: every stage loaded and linked, or none."""

import secrets
import sys
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from functools import partial

import anyio
from anyio.streams.memory import MemoryObjectSendStream
from msgspec.structs import replace

from stagemesh.backend import Manifest, Progress, StageOptions
from stagemesh.decoding.frames import MAX_FRAMES, Frame
from stagemesh.errors import LinkError, MeshError
from stagemesh.placement.plans import Plan
from stagemesh.runtime.peers.channel import Channel
from stagemesh.runtime.peers.view import MeshView
from stagemesh.runtime.serving.host import StageHost
from stagemesh.runtime.serving.messages import STAGE, Assign, Failed, Loaded, Loading, Stock
from stagemesh.runtime.serving.ring import LocalStage, Ring
from stagemesh.runtime.serving.ties import tied
from stagemesh.runtime.weights.apportioning import apportion
from stagemesh.sharing import Division
from stagemesh.status import Transfer

Report = Loading | Loaded | Failed | Frame


class WorkerError(MeshError):
    def __init__(self, node: str, name: str, failure: Failed) -> None:
        super().__init__(f"the stage on {name} has ended: {failure.reason}")
        self.node = node
        self.failure = failure


class Topology:
    def __init__(
        self,
        model: str,
        manifest: Manifest,
        options: StageOptions,
        plan: Plan,
        division: Division | None,
    ) -> None:
        self.plan = plan
        self.options = options
        self.head, *self.workers = (member.node for member in plan.members)
        self.generation = secrets.token_hex(8)
        """Never used twice, even by a head that has restarted."""
        self.transfers: dict[str, Transfer] = {}
        """By node, while it fetches or reads its weights."""
        leaders = [None, *(stage.node for stage in plan.stages[1:]), None]
        self._assigns = {
            member.node: Assign(
                model=model,
                manifest=manifest,
                options=options,
                generation=self.generation,
                start=stage.start,
                end=stage.end,
                ram=member.ram,
                offload=member.offload,
                on_disk=member.on_disk,
                share=stage.share(rank),
                crew=tuple(each.node for each in stage.members),
                after=leaders[index - 1] if index and not rank else None,
                before=None if rank else leaders[index + 1],
            )
            for index, stage in enumerate(plan.stages)
            for rank, member in enumerate(stage.members)
        }
        self._division = division
        self._channels: dict[str, Channel[Report]] = {}
        self._loaded = {node: anyio.Event() for node in self.workers}
        self._first: LocalStage | None = None

    @asynccontextmanager
    async def form(
        self, mesh: MeshView, host: StageHost, progress: Progress
    ) -> AsyncIterator[Ring]:
        """The block is cancelled with a `WorkerError` as soon as any worker fails."""
        await self._apportion(host, progress)
        own = self._assigns[self.head]
        returning, returned = anyio.create_memory_object_stream[Frame](MAX_FRAMES)
        with returning, returned:
            async with tied(mesh, own) as ties, anyio.create_task_group() as tasks:
                for node in self.workers:
                    tasks.start_soon(self._lease, mesh, node, returning)
                async with host.open(own, progress, mates=await ties.mates()) as first:
                    self._first = first
                    for event in self._loaded.values():
                        await event.wait()
                    names = tuple(stage.name for stage in self.plan.stages)
                    send = self._channels[own.before].send if own.before else None
                    pulse = partial(self._pulse, mesh)
                    with first.mover.interruptible():
                        yield Ring(names, first, send, returned.receive, self.plan.seconds, pulse)
                tasks.cancel_scope.cancel()

    def _pulse(self, mesh: MeshView) -> int:
        adverts = mesh.adverts() if self.plan.on_disk else {}
        leases = (advert.lent.get(self.generation) for advert in adverts.values())
        return sum(lease.pulse for lease in leases if lease)

    async def stock(self, mesh: MeshView, host: StageHost, progress: Progress) -> None:
        """Have each node fetch the weights that it would need. No memory is taken."""

        async def ask(node: str) -> None:
            async with aclosing(await mesh.connect(node, STAGE)) as link:
                channel = Channel[Loaded | Failed](link, Loaded | Failed)
                await channel.send(Stock(self._assigns[node]))
                if isinstance(report := await channel.receive(), Failed):
                    failures.append(self.blame(node, report))

        failures: list[WorkerError] = []
        await self._apportion(host, progress)
        async with anyio.create_task_group() as tasks:
            for node in self.workers:
                tasks.start_soon(ask, node)
            await host.stock(self._assigns[self.head], progress)
        if failures:  # only now, so that one full disk does not stop the others
            raise failures[0]

    async def _apportion(self, host: StageHost, progress: Progress) -> None:
        """Name the slices of the weights that each node of a shared stage needs."""
        for leader in (self._assigns[s.node] for s in self.plan.stages if s.members[1:]):
            assert self._division
            of = leader.model, leader.manifest, range(leader.start, leader.end), self._division
            crew, weights = leader.crew, leader.share.weights
            portions = await apportion(host.transfers, *of, crew, weights, progress)
            for node, portion in zip(crew, portions, strict=True):
                self._assigns[node] = replace(self._assigns[node], portion=portion)

    def blame(self, witness: str, failure: Failed) -> WorkerError:
        """A failure is that of the node which reports it, unless it names another of its stage."""
        crew = enumerate(self._assigns[witness].crew)
        node = next((node for rank, node in crew if rank == failure.rank), witness)
        return WorkerError(node, next(m.name for m in self.plan.members if m.node == node), failure)

    async def _lease(
        self, mesh: MeshView, node: str, frames: MemoryObjectSendStream[Frame]
    ) -> None:
        try:
            async with aclosing(await mesh.connect(node, STAGE)) as link:
                channel = self._channels[node] = Channel[Report](link, Report)
                await channel.send(self._assigns[node])
                while True:
                    match await channel.receive():
                        case Frame() as frame if node == self.plan.stages[-1].node:
                            frames.send_nowait(frame)
                        case Frame():
                            raise LinkError("it sent a frame, and does not lead the last stage")
                        case Loading(transfer):
                            self.transfers[node] = transfer
                        case Loaded():
                            self.transfers.pop(node, None)
                            self._loaded[node].set()
                        case Failed() as failure:
                            raise self.blame(node, failure)
        except (LinkError, anyio.WouldBlock) as error:
            raise self.blame(node, Failed(str(error), "link")) from None
        finally:
            if self._first and isinstance(ending := sys.exception(), WorkerError):
                self._first.mover.interrupted = ending.node != self.head  # a hung one saves nothing
