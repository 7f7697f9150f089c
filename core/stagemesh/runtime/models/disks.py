"""The speeds of the mesh's disks. No node measures its own until a head has asked, in its advert."""

import anyio
import structlog

from stagemesh.backend import Backend, Model, Store
from stagemesh.runtime.peers.view import MeshView

PATIENCE = 15.0

log = structlog.get_logger()


class Disks:
    def __init__(self, mesh: MeshView, store: Store) -> None:
        self.speed: float | None = None
        """Of this node's store."""
        self.asking = 0
        self._mesh, self._store = mesh, store
        self._asked: set[str] = set()

    async def answer(self, backend: Backend) -> None:
        while not any(advert.asks_for_disks for _, advert in self._mesh.members().values()):
            await self._mesh.changed()
        self.speed = await self._measure(backend, None)
        self._mesh.announce()

    async def ask(self, backend: Backend, model: Model) -> float:
        """Waits a moment for the peers' speeds, and gives that of the disk with the model here."""

        def silent() -> set[str]:
            members = self._mesh.members().items()
            return {key for key, (_, its) in members if its.computes and its.disk_speed is None}

        own = await self._measure(backend, model)
        if awaited := silent() - self._asked:
            self.asking += 1
            self._mesh.announce()
            try:
                with anyio.move_on_after(PATIENCE) as waiting:
                    while silent() & awaited:
                        await self._mesh.changed()
            finally:
                self.asking -= 1
                self._mesh.announce()
            if waiting.cancelled_caught:
                self._asked |= silent()
        return own

    async def _measure(self, backend: Backend, model: Model | None) -> float:
        try:
            return await backend.probe_disk(self._store, model)
        except OSError as error:
            log.warning("the disk cannot be measured, so no experts stay on it", reason=str(error))
            return 0.0
