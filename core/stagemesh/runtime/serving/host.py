"""The stages that run on this node, whether for its own models or for other heads'."""

from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import cast

import anyio
from msgspec.structs import replace

import stagemesh
from stagemesh.backend import Backend, Hardware, Machine, Progress
from stagemesh.decoding.prefixes import key_of
from stagemesh.errors import DeviceError, LinkError, NoMemoryError, StageError, first_error
from stagemesh.placement.offload import Offload
from stagemesh.runtime import disk
from stagemesh.runtime.peers.adverts import Advert, Lease
from stagemesh.runtime.resources import Ledger
from stagemesh.runtime.serving.messages import Assign
from stagemesh.runtime.serving.moves import Mover
from stagemesh.runtime.serving.prefix_store import PrefixStore
from stagemesh.runtime.serving.ring import LocalStage
from stagemesh.runtime.serving.shortages import Shortages
from stagemesh.runtime.serving.ties import Mates
from stagemesh.runtime.serving.watchdog import Watchdog
from stagemesh.runtime.weights.guard import Guard, guarded
from stagemesh.runtime.weights.transfer import Transfers

LOAD_SECONDS = 120.0
"""A stage that is loading may go this long without progress."""


class StageHost:
    def __init__(
        self,
        machine: Machine | None,
        hardware: Hardware,
        ledger: Ledger,
        transfers: Transfers,
        backend_named: Callable[[str], Backend],
        prefixes: PrefixStore,
        shortages: Shortages,
    ) -> None:
        self.machine = machine
        """None on a node that computes nothing."""
        self.leases: dict[str, tuple[Lease, Watchdog]] = {}
        """Each stage that is loading or running here, by its topology's generation."""
        self._shortages = shortages
        self._hardware = hardware
        self._prefixes = prefixes
        self._ledger = ledger
        self.transfers = transfers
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
            lean_speed=self.machine.lean_speed,
            arithmetic=self.machine.arithmetic,
            capacity=sum(self._ledger.totals),
            holds=tuple(dict.fromkeys(sha256 for sha256, _ in list(self._library.known))),
            lent={
                generation: replace(lease, pulse=watchdog.feeds) if lease.pulse else lease
                for generation, (lease, watchdog) in self.leases.items()
            },
        )

    @property
    def stalled(self) -> bool:
        return any(anyio.current_time() > watchdog.deadline for _, watchdog in self.leases.values())

    async def stock(self, assign: Assign, progress: Progress, head: str = "") -> None:
        """Fetch a stage's weights, and lend it nothing."""
        async with self._guarded(assign, progress, head):
            pass

    def _guarded(
        self, assign: Assign, progress: Progress, head: str
    ) -> AbstractAsyncContextManager[Guard]:
        needs = assign.model, assign.manifest, range(assign.start, assign.end), assign.portion
        return guarded(self.transfers, *needs, progress, head)

    @asynccontextmanager
    async def open(
        self, assign: Assign, progress: Progress, head: str = "", mates: Mates | None = None
    ) -> AsyncIterator[LocalStage]:
        """Lend a stage its memory, fetch its weights and load it, until the block ends."""
        if assign.generation in self.leases:
            raise LinkError("it already holds a stage of this topology")
        first = not (assign.start or assign.share.rank)
        lease = Lease(
            assign.model, first, assign.ram, assign.offload.memory, int(assign.on_disk > 0)
        )
        with self._ledger.grant(lease.ram, lease.vram):
            self.leases[assign.generation] = lease, (watchdog := Watchdog())
            self._prefixes.trim()
            try:
                async with (
                    self._guarded(assign, progress, head) as guard,
                    self._load(assign, mates, guard, watchdog, progress) as stage,
                ):
                    yield stage
            except* (NoMemoryError, DeviceError) as errors:
                error = cast(NoMemoryError | DeviceError, first_error(errors))
                if not await self._shortages.met(error, lease):
                    raise StageError(str(error)) from None
                raise
            finally:
                del self.leases[assign.generation]

    @asynccontextmanager
    async def _load(
        self,
        assign: Assign,
        mates: Mates | None,
        guard: Guard,
        watchdog: Watchdog,
        progress: Progress,
    ) -> AsyncIterator[LocalStage]:
        def note(what: str, done: int, total: int) -> None:
            watchdog.feed()
            if loading:
                progress(f"{what} of {assign.model}", done, total)

        manifest, layers, options = assign.manifest, range(assign.start, assign.end), assign.options
        backend, loading = self._backend_named(manifest.backend), True
        hardware = replace(self.hardware_for(assign.offload), on_disk=assign.on_disk)
        followers = mates.channels if mates and not assign.share.rank else ()
        watchdog.arm(anyio.current_time(), LOAD_SECONDS)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(watchdog.run)
            async with (
                backend.shared_stage(guard.model, layers, options, hardware, mates.crew, note)
                if mates
                else backend.stage(guard.model, layers, options, hardware, note)
            ) as stage:
                await disk.run(guard.loaded)
                watchdog.disarm()
                loading = False
                tasks.start_soon(guard.run)
                identity = self._identity(backend, assign)
                mover = Mover(stage, self._prefixes, identity, assign.generation)
                try:
                    yield LocalStage(stage, manifest, layers, options, watchdog, mover, followers)
                finally:
                    await (mover.drop_all() if guard.failed else mover.keep(options.context))
            tasks.cancel_scope.cancel()

    def _identity(self, backend: Backend, assign: Assign) -> str:
        """Of all that the bits of a stage's cache depend on, besides its tokens."""
        kernels = stagemesh.__version__, backend.version, self.machine and self.machine.arithmetic
        options = replace(assign.options, slots=0, width=0, notes=b"")
        layers = assign.start, assign.end, assign.share, assign.offload.layers
        return key_of(assign.manifest.sha256, layers, options, kernels)

    def hardware_for(self, offload: Offload) -> Hardware:
        if not self._ledger.gpus.free:
            return self._hardware
        return replace(
            self._hardware,
            max_vram=sum(offload.memory),
            gpu_layers=None if self._shortages.on_gpus else self._hardware.gpu_layers,
            gpu_shares=offload.layers,
            cpu_expert_layers=offload.cpu_expert_layers,
        )
