"""The speeds of the mesh's disks. No node measures its own until a head's advert asks for it."""

from collections.abc import Sequence

import anyio
import structlog
from msgspec.structs import replace

from stagemesh.backend import Backend, Model
from stagemesh.errors import MeshError
from stagemesh.runtime import disk
from stagemesh.runtime.peers.adverts import Advert
from stagemesh.runtime.peers.view import MeshView
from stagemesh.runtime.weights.library import Library

PATIENCE = 15.0

log = structlog.get_logger()


class Disks:
    def __init__(self, mesh: MeshView, library: Library, backends: Sequence[Backend]) -> None:
        self._speed: float | None = None
        """Of this node's store."""
        self._asking = 0
        self._backends = backends
        self._mesh, self._library = mesh, library
        self._asked: set[str] = set()

    def added_to(self, advert: Advert) -> Advert:
        return replace(advert, disk_speed=self._speed, asks_for_disks=self._asking > 0)

    async def answer(self) -> None:
        while not any(advert.asks_for_disks for _, advert in self._mesh.members().values()):
            await self._mesh.changed()
        self._speed = await self._measure(self._backends[0], None)
        self._mesh.announce()

    async def ask(self, backend: Backend, model: Model) -> float:
        """Waits a moment for the peers' speeds, and gives that of the disk with the model here."""

        def silent() -> set[str]:
            members = self._mesh.members().items()
            return {key for key, (_, its) in members if its.computes and its.disk_speed is None}

        held = await disk.run(self._library.located, model.manifest.blobs)
        own = await self._measure(backend, Model(model.manifest, {**held, **model.extents}))
        self._asked &= silent()
        if awaited := silent() - self._asked:
            self._asking += 1
            self._mesh.announce()
            try:
                with anyio.move_on_after(PATIENCE) as waiting:
                    while silent() & awaited:
                        await self._mesh.changed()
            finally:
                self._asking -= 1
                self._mesh.announce()
            if waiting.cancelled_caught:
                self._asked |= silent()
        return own

    async def _measure(self, backend: Backend, model: Model | None) -> float:
        try:
            return await backend.probe_disk(self._library.store, model)
        except (OSError, MeshError) as error:
            log.warning("the disk cannot be measured, so no experts stay on it", reason=str(error))
            return 0.0
