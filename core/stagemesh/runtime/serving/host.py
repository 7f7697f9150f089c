"""The stages that run on this node, whether for its own models or for other heads'."""

import inspect
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager

import anyio
from msgspec.structs import replace

import stagemesh
from stagemesh.backend import Backend, Hardware, Machine, Model, Progress, Stage
from stagemesh.decoding.prefixes import key_of
from stagemesh.errors import LinkError
from stagemesh.placement.offload import Offload
from stagemesh.runtime.peers.adverts import Advert, Lease
from stagemesh.runtime.resources import Ledger
from stagemesh.runtime.serving.messages import Assign
from stagemesh.runtime.serving.moves import Mover
from stagemesh.runtime.serving.prefix_store import PrefixStore
from stagemesh.runtime.serving.ring import LocalStage
from stagemesh.runtime.serving.watchdog import Watchdog
from stagemesh.runtime.weights.guard import Guard
from stagemesh.runtime.weights.transfer import Transfers

LOAD_SECONDS, SLOWEST_DISK = 120.0, 5e6
"""A stage that is loading may go this long without progress. If its backend reports none, it also
gets the time to read its weights at these bytes a second."""


class StageHost:
    def __init__(
        self,
        machine: Machine | None,
        hardware: Hardware,
        ledger: Ledger,
        transfers: Transfers,
        backend_named: Callable[[str], Backend],
        prefixes: PrefixStore | None = None,
    ) -> None:
        self.machine = machine
        """None on a node that computes nothing."""
        self.leases: dict[str, Watchdog] = {}
        """Each stage that is loading or running here, by its topology's generation."""
        self._lent: dict[str, Lease] = {}
        self._hardware = hardware
        self._prefixes = prefixes or PrefixStore(lambda: 0)
        self._ledger = ledger
        self._transfers = transfers
        self._library = transfers.library
        self._backend_named = backend_named

    def offer(self) -> Advert:
        """The part of this node's advert that is about the machine."""
        if not self.machine:
            return Advert()
        return Advert(
            computes=True,
            ram=self._ledger.ram,
            gpus=self._ledger.gpus,
            speed=self.machine.speed,
            cpu_speed=self.machine.cpu_speed or self.machine.speed,
            arithmetic=self.machine.arithmetic,
            holds=tuple(self._library.known),
            leases=tuple(self.leases),
            lent=tuple(self._lent.values()),
        )

    @property
    def stalled(self) -> bool:
        return any(anyio.current_time() > watchdog.deadline for watchdog in self.leases.values())

    @asynccontextmanager
    async def open(
        self, assign: Assign, progress: Progress, head: str = ""
    ) -> AsyncIterator[LocalStage]:
        """Lend a stage its memory, fetch its weights and load it, until the block ends."""
        manifest, layers = assign.manifest, range(assign.start, assign.end)
        backend, blobs = self._backend_named(manifest.backend), manifest.needed(layers)
        if assign.generation in self.leases:
            raise LinkError("it already holds a stage of this topology")
        with self._ledger.grant(assign.ram, assign.offload.memory), self._library.using(blobs):
            self.leases[assign.generation] = watchdog = Watchdog()
            self._lent[assign.generation] = Lease(
                assign.generation, assign.model, not assign.start, assign.ram, assign.offload.memory
            )
            self._prefixes.trim()
            try:
                weights = self._library.know(assign.model, manifest)
                await self._transfers.fetch(weights, blobs, progress, head)
                model = self._library.model(manifest, layers)
                hardware = self._share(assign.offload)
                guard = Guard(self._library, blobs, model)
                opening = _load(backend, model, layers, assign, hardware, watchdog, progress)
                async with anyio.create_task_group() as tasks:
                    tasks.start_soon(watchdog.run)
                    async with opening as stage:
                        watchdog.disarm()
                        guard.loaded()
                        tasks.start_soon(guard.run)
                        identity = self._identity(backend, assign)
                        mover = Mover(stage, self._prefixes, identity, assign.generation)
                        try:
                            yield LocalStage(
                                stage, manifest, layers, assign.options, watchdog, guard, mover
                            )
                        finally:
                            if guard.failed:
                                mover.drop_all()
                            else:
                                await mover.keep(assign.options.context)
                    tasks.cancel_scope.cancel()
            finally:
                del self.leases[assign.generation], self._lent[assign.generation]

    def _identity(self, backend: Backend, assign: Assign) -> str:
        """Of all that the bits of a stage's cache depend on, besides its tokens."""
        kernels = stagemesh.__version__, backend.version, self.machine and self.machine.arithmetic
        options = replace(assign.options, slots=0, width=0, notes=b"")
        layers = assign.start, assign.end, assign.offload.layers
        return key_of(assign.manifest.sha256, layers, options, kernels)

    def _share(self, offload: Offload) -> Hardware:
        if not self._ledger.gpus.free:
            return self._hardware
        return replace(
            self._hardware,
            max_vram=sum(offload.memory),
            gpu_shares=offload.layers,
            cpu_expert_layers=offload.cpu_expert_layers,
        )


def _load(
    backend: Backend,
    model: Model,
    layers: range,
    assign: Assign,
    hardware: Hardware,
    watchdog: Watchdog,
    progress: Progress,
) -> AbstractAsyncContextManager[Stage]:
    def note(what: str, done: int, total: int) -> None:
        watchdog.feed()
        progress(f"{what} of {assign.model}", done, total)

    reports = "progress" in inspect.signature(backend.stage).parameters
    unseen = 0 if reports else sum(blob.size for blob in model.manifest.needed(layers))
    watchdog.arm(anyio.current_time(), LOAD_SECONDS + unseen / SLOWEST_DISK)
    return backend.stage(
        model, layers, assign.options, hardware, **({"progress": note} if reports else {})
    )
