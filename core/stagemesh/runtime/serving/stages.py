"""Loading a stage on this node, whether for its own model or for another head's."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Literal

import anyio
from msgspec import Struct
from msgspec.structs import replace

from stagemesh.backend import Manifest, Progress, StageOptions
from stagemesh.errors import LinkError, StageError
from stagemesh.runtime.serving.ring import Station
from stagemesh.runtime.serving.watchdog import StuckError, Watchdog
from stagemesh.runtime.site import Site
from stagemesh.runtime.weights import transfer
from stagemesh.status import Transfer

LOAD_SECONDS, SLOWEST_DISK = 120.0, 5e6
"""A stage may take this long to load, plus the time to read its weights at these bytes a second."""


class Assign(Struct, frozen=True, kw_only=True, tag=True):
    """The head's first message on a stage's link. The lease lasts as long as the link."""

    model: str
    manifest: Manifest
    options: StageOptions
    generation: str
    start: int
    end: int
    memory: int
    after: str | None = None
    """The worker that sends it frames. None: the head does, on this link."""
    before: str | None = None
    """The worker that it sends frames to. None: the head, on this link."""


class Loading(Struct, frozen=True, tag=True):
    transfer: Transfer


class Loaded(Struct, frozen=True, tag=True):
    pass


class Failed(Struct, frozen=True, tag=True):
    reason: str
    cause: Literal["crash", "stuck", "link", "refusal"]
    """A request may be behind a crash or a stuck stage. Nobody is blamed for a link."""

    @classmethod
    def of(cls, error: BaseException) -> "Failed":
        if isinstance(error, StageError):
            return cls(str(error), "stuck" if isinstance(error, StuckError) else "crash")
        return cls(str(error), "link" if isinstance(error, LinkError) else "refusal")


@asynccontextmanager
async def open_station(
    site: Site, assign: Assign, progress: Progress, head: str = ""
) -> AsyncIterator[Station]:
    manifest, layers = assign.manifest, range(assign.start, assign.end)
    backend, blobs = site.backend_named(manifest.backend), manifest.needed(layers)
    if assign.generation in site.leased:
        raise LinkError("it already holds a stage of this topology")
    with site.ledger.grant(assign.memory) as vram:
        site.leased[assign.generation] = blobs
        try:
            shelf = site.library.know(assign.model, manifest)
            await transfer.fetch(site, shelf, blobs, progress, head)
            model = site.library.model(manifest, layers)
            hardware = site.hardware
            if vram < assign.memory and vram:
                hardware = replace(hardware, max_vram=vram)
            site.watchdogs[assign.generation] = watchdog = Watchdog()
            reading = sum(blob.size for blob in blobs) / SLOWEST_DISK
            watchdog.arm(anyio.current_time(), LOAD_SECONDS + reading)
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(watchdog.run)
                async with backend.stage(model, layers, assign.options, hardware) as stage:
                    watchdog.disarm()
                    yield Station(stage, manifest, layers, assign.options, watchdog)
                tasks.cancel_scope.cancel()
        finally:
            site.watchdogs.pop(assign.generation, None)
            del site.leased[assign.generation]
