"""The models that this node was asked to serve. Each enters and leaves here, with its own task."""

from collections.abc import Callable, Sequence

import structlog
from anyio.abc import TaskGroup

from stagemesh.config.settings import ModelSettings
from stagemesh.errors import UsageError
from stagemesh.runtime.faults import explained
from stagemesh.runtime.models.head import Head
from stagemesh.runtime.models.lifecycle import Phase
from stagemesh.runtime.models.wanted import NewHead, WantedModel
from stagemesh.runtime.peers.view import MeshView

log = structlog.get_logger()


class Catalog:
    _tasks: TaskGroup

    def __init__(
        self,
        mesh: MeshView,
        want: Callable[[ModelSettings, bool], WantedModel],
        new_head: NewHead,
    ) -> None:
        self.models: dict[str, WantedModel] = {}
        self._mesh = mesh
        self._want = want
        self._new_head = new_head
        self._expects_peers = False

    def start(
        self, tasks: TaskGroup, configured: Sequence[ModelSettings], expects_peers: bool
    ) -> None:
        self._tasks, self._expects_peers = tasks, expects_peers
        for settings in configured:
            self.add(settings, configured=True)

    def add(self, settings: ModelSettings, *, configured: bool = False) -> WantedModel:
        """A configured model that cannot be served stops the node. One added later does not."""
        model = self._want(settings, not configured)
        if model.id in self.models:
            raise UsageError(f"Two models have the id {model.id}. Rename one, or name it once.")
        self.models[model.id] = model
        self._mesh.announce()
        self._tasks.start_soon(self._serve, model, configured)
        return model

    async def remove(self, model: WantedModel) -> None:
        """Returns once all that it held on this node is free."""
        model.scope.cancel()
        while model.life.phase is not Phase.ENDED:
            await self._mesh.changed()

    def heads(self) -> dict[str, Head]:
        return {key: model.head for key, model in self.models.items() if model.head}

    async def _serve(self, model: WantedModel, configured: bool) -> None:
        reason = ""
        try:
            with model.scope:
                await model.run(self._new_head, self._expects_peers)
        except* Exception as errors:
            if configured:
                raise
            reason = explained(errors, "model failed", model=model.id)
            log.error("model not loaded", model=model.id, reason=reason)
        finally:
            del self.models[model.id]
            model.life.ended(reason)
            self._mesh.announce()
