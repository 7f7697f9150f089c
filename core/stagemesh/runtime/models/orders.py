"""The operator's loads and unloads. A load stands, across restarts, until it is undone."""

from collections.abc import Callable, Mapping

import structlog

from stagemesh.config.settings import ModelSettings
from stagemesh.errors import UsageError
from stagemesh.runtime.models.catalog import Catalog
from stagemesh.runtime.models.wanted import WantedModel
from stagemesh.runtime.peers.state import Order, State

log = structlog.get_logger()


class Orders:
    def __init__(
        self,
        catalog: Catalog,
        state: State,
        model_id: Callable[[str], str],
        settings_for: Callable[[str, Mapping[str, object]], ModelSettings],
    ) -> None:
        self._catalog = catalog
        self._state = state
        self._model_id = model_id
        self._settings_for = settings_for
        self._orders = {order.id: order for order in state.orders}

    def restore(self) -> None:
        """One that cannot be followed now is kept: its disk may only be unplugged."""
        for order in self._orders.values():
            try:
                if order.id not in self._catalog.models:
                    self._catalog.add(self._settings_for(order.model, order.settings))
            except UsageError as error:
                log.error("model not loaded", model=order.id, reason=str(error))

    async def load(self, ref: str, fields: Mapping[str, object]) -> WantedModel:
        """A model that is here with other settings is loaded anew. With none given, it stays."""
        catalog, model_id = self._catalog, self._model_id(ref)
        settings = self._settings_for(ref, fields)
        catalog.check(settings)
        while model := catalog.models.get(model_id):
            if model.scope.cancel_called:
                pass
            elif not fields or model.settings == settings:
                if model.stay:
                    self._keep(Order(model_id, model.settings.model, dict(fields)))
                    catalog.settle(model)
                return model
            elif not model.replica:
                raise UsageError(
                    f"{model_id} is one of this node's configured models, with other settings. "
                    "Change them there, or unload it first."
                )
            await catalog.remove(model)
        order = Order(model_id, ref, dict(fields))
        self._keep(order)
        return catalog.add(settings, on_failure=lambda: self._drop(order))

    def forget(self, model: str) -> bool:
        if order := self._orders.get(model):
            self._drop(order)
        return bool(order)

    def _keep(self, order: Order) -> None:
        self._orders[order.id] = order
        self._state.keep_orders(self._orders.values())

    def _drop(self, order: Order) -> None:
        if self._orders.get(order.id) is order:
            del self._orders[order.id]
            self._state.keep_orders(self._orders.values())
