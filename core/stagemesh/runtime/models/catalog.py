"""The models that this node was asked to serve. Each enters and leaves here, with its own task."""

from collections.abc import Awaitable, Callable, Sequence

import anyio
import structlog
from anyio.abc import TaskGroup

from stagemesh.config.settings import ModelSettings
from stagemesh.errors import UsageError
from stagemesh.runtime.faults import explained
from stagemesh.runtime.models.lifecycle import Phase
from stagemesh.runtime.models.stay import Stay
from stagemesh.runtime.models.wanted import NewHead, WantedModel
from stagemesh.runtime.peers.adverts import Guest, Listing
from stagemesh.runtime.peers.view import MeshView

UNLOADED_SECONDS = 10.0

Keeper = Callable[[WantedModel], Awaitable[None]]
"""Runs beside a model, which is unloaded when it returns."""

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
        self._unloaded: dict[str, float] = {}

    def start(
        self, tasks: TaskGroup, configured: Sequence[ModelSettings], expects_peers: bool
    ) -> None:
        self._tasks, self._expects_peers = tasks, expects_peers
        for settings in configured:
            self.add(settings, configured=True)

    def add(
        self,
        settings: ModelSettings,
        *,
        configured: bool = False,
        stay: Stay | None = None,
        keeper: Keeper | None = None,
        on_failure: Callable[[], None] = lambda: None,
    ) -> WantedModel:
        """A configured model that cannot be served stops the node. One added later does not."""
        model = self._checked(settings, configured)
        if model.id in self.models:
            raise UsageError(f"Two models have the id {model.id}. Rename one, or name it once.")
        self.models[model.id], model.stay = model, stay
        self._unloaded.pop(model.id, None)
        self._mesh.announce()
        self._tasks.start_soon(self._serve, model, configured, keeper, on_failure)
        return model

    def check(self, settings: ModelSettings) -> None:
        """Raise `UsageError` if it could not take the place of the model with its id."""
        self._checked(settings, configured=False)

    def settle(self, guest: WantedModel) -> None:
        """From now on it stays until it is unloaded."""
        guest.stay = None
        self._mesh.announce()

    def listing(self) -> Listing:
        now, models = anyio.current_time(), self.models.values()
        return Listing(
            named=tuple(model.id for model in models if not model.stay),
            guests=tuple(Guest(m.id, m.stay.idle(now), m.stay.leaving) for m in models if m.stay),
            unloaded=tuple(key for key, end in self._unloaded.items() if now < end),
            aliases={alias: model.id for model in models for alias in model.settings.alias},
        )

    async def remove(self, model: WantedModel) -> None:
        """Returns once all that it held on this node is free."""
        model.scope.cancel()
        while model.life.phase is not Phase.ENDED:
            await self._mesh.changed()

    async def unload(self, model: WantedModel) -> None:
        self._unloaded[model.id] = anyio.current_time() + UNLOADED_SECONDS
        self._mesh.announce()
        await self.remove(model)

    def _checked(self, settings: ModelSettings, configured: bool) -> WantedModel:
        model = self._want(settings, not configured)
        for other in self.models.values():
            taken = {name.casefold() for name in (other.id, *other.settings.alias)}
            for alias in settings.alias:
                if other.id != model.id and alias.casefold() in taken:
                    raise UsageError(f"The alias {alias} of {model.id} already means {other.id}.")
        return model

    async def _serve(
        self,
        model: WantedModel,
        configured: bool,
        keeper: Keeper | None,
        on_failure: Callable[[], None],
    ) -> None:
        reason = ""
        try:
            with model.scope:
                async with anyio.create_task_group() as tasks:
                    tasks.start_soon(model.run, self._new_head, self._expects_peers)
                    if keeper:
                        await keeper(model)
                        model.scope.cancel()
        except* Exception as errors:
            if configured:
                raise
            reason = explained(errors, "model failed", model=model.id)
            log.error("model not loaded", model=model.id, reason=reason)
            on_failure()
        finally:
            del self.models[model.id]
            model.life.ended(reason)
            self._mesh.announce()
