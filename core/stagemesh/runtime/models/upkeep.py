"""A head's hold on its model's weights: found, kept within reach, hashed in time and checked."""

from collections.abc import Sequence
from contextlib import ExitStack

import anyio
import structlog

from stagemesh.backend import Progress
from stagemesh.config.settings import ModelSettings
from stagemesh.errors import MeshError
from stagemesh.runtime.models.lifecycle import Lifecycle, Phase
from stagemesh.runtime.peers.view import MeshView
from stagemesh.runtime.wakeup import Wakeup
from stagemesh.runtime.weights.library import Weights
from stagemesh.runtime.weights.sourcing import Sources

RETRY_SECONDS = 2.0

log = structlog.get_logger()


class Upkeep:
    def __init__(
        self,
        settings: ModelSettings,
        weights: Weights | None,
        life: Lifecycle,
        sources: Sources,
        mesh: MeshView,
    ) -> None:
        self.weights = weights
        self._ref, self._settings = settings.model, settings
        self._life = life
        self._sources = sources
        self._mesh = mesh
        self._pins = ExitStack()
        self._log = log.bind(model=sources.model_id(settings.model))

    def close(self) -> None:
        self._pins.close()

    async def obtain(self, progress: Progress, *, hashed: bool = False) -> Weights:
        library = self._sources.library
        while True:
            weights = await self._sources.obtain(self._ref, self.weights, progress, self._settings)
            if self.weights and self.weights.manifest == weights.manifest:
                weights = self.weights
            self.weights = weights
            with self._pins.pop_all():  # or a file that was replaced would be lost in between
                self._pins.enter_context(library.pinned(weights.manifest.blobs))
            if not hashed or await self.hash(progress):
                return weights

    async def obtain_again(self, progress: Progress) -> Weights:
        """A file that served once is waited for: it is most likely being copied over."""
        while True:
            try:
                return await self.obtain(progress)
            except MeshError as error:
                if self._life.reason != str(error):
                    self._log.warning("model has no weights", reason=str(error))
                self._life.found_no_weights(str(error))
                self._mesh.announce()
            await anyio.sleep(RETRY_SECONDS)

    async def hash(self, progress: Progress) -> bool:
        """False if the weights have changed or gone."""
        assert self.weights
        if not self.weights.sha256:
            await self._sources.library.hash(self.weights, progress)
            self._mesh.announce()
        return bool(self.weights.sha256)

    async def hash_for_peers(self, progress: Progress) -> None:
        """A peer that may have to take over can fetch only what has been hashed."""
        mesh, weights = self._mesh, self.weights
        while weights and not weights.sha256:
            wanted = any(weights.model in advert.wants for _, advert in mesh.members().values())
            if wanted and self._life.phase is Phase.READY:
                await self.hash(progress)
                return
            await mesh.changed()

    async def doubt(self, workers: Sequence[str], reason: str) -> None:
        if self.weights and self._life.doubted(anyio.current_time()):
            self._log.warning("checking the weights", reason=reason)
            await self._sources.doubt(self.weights, workers)

    async def doubt_on(self, not_finite: Wakeup, workers: Sequence[str]) -> None:
        """Only the last stage sees such logits, but any stage's weights can be behind them."""
        while True:
            await not_finite.wait()
            await self.doubt(workers, "the model's output is not finite")
