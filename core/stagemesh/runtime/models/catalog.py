"""The one owner of this node's models. Each enters and leaves here, with its own task."""

from collections.abc import Iterable, Mapping
from contextlib import suppress

import anyio
import structlog
from anyio.abc import TaskGroup
from msgspec.structs import replace

from stagemesh.backend import Progress
from stagemesh.config.installed import Plugins
from stagemesh.config.loading import settings_for
from stagemesh.config.settings import NodeSettings
from stagemesh.config.spelling import match
from stagemesh.errors import UsageError
from stagemesh.placement.lock import Lock
from stagemesh.presets import Preset, look_up
from stagemesh.runtime import disk
from stagemesh.runtime.faults import explained, keep_running, unavailable
from stagemesh.runtime.models.lifecycle import Lifecycle
from stagemesh.runtime.models.presets import Presets
from stagemesh.runtime.models.wanted import NewHead, WantedModel, Wish
from stagemesh.runtime.peers.adverts import Entry, Phase, Why
from stagemesh.runtime.peers.state import Order, State
from stagemesh.runtime.peers.view import MeshView
from stagemesh.runtime.weights import naming
from stagemesh.runtime.weights.naming import Named
from stagemesh.runtime.weights.sourcing import Sources
from stagemesh.runtime.weights.stored import StoredModels

UNLOADED_SECONDS = 10.0

log = structlog.get_logger()


class Catalog:
    _tasks: TaskGroup

    def __init__(
        self,
        settings: NodeSettings,
        plugins: Plugins,
        state: State,
        mesh: MeshView,
        sources: Sources,
        lock: Lock | None,
        new_head: NewHead,
        progress: Progress,
    ) -> None:
        self.models: dict[str, WantedModel] = {}
        self.stored = StoredModels(sources.store, settings.defaults)
        configured = tuple(naming.configured(p, plugins, sources.store) for p in settings.presets)
        self.presets = Presets(mesh, sources.store.presets, self.stored, configured)
        self.loads = settings.load_on_request and not lock
        """Whether a request may have a stored model loaded, here or by a peer."""
        self._settings, self._plugins, self._state = settings, plugins, state
        self._mesh, self._sources, self._lock = mesh, sources, lock
        self._new_head, self._progress = new_head, progress
        self._locked_ids = [b.identify(lock.model) or "" for b in plugins.backends] if lock else []
        self._orders = {order.id: order for order in state.orders}
        """The operator's loads, which stand across restarts until they are undone."""
        self._saving = anyio.Lock()
        self._unloaded: dict[str, float] = {}
        self._expects_peers = False

    def start(self, tasks: TaskGroup, expects_peers: bool) -> None:
        """It blocks, but the node has not begun to answer."""
        self._tasks, self._expects_peers = tasks, expects_peers
        tasks.start_soon(keep_running, "reading the store failed", self._look)
        tasks.start_soon(keep_running, "copying presets failed", self.presets.run)
        for settings in self._settings.models:
            named = naming.named(settings.model, self._plugins, self._sources.store)
            self._add(Wish(named, replace(settings, model=named.ref), Why.CONFIGURED))
        for order in self._state.orders if self._settings.computes else ():
            try:
                named = naming.ordered(order, self._plugins, self._sources.store)
                settings = settings_for(named.ref, order.settings, self._settings, self._plugins)
                if order.id not in self.models:
                    self._add(Wish(named, settings, Why.LOADED, order.settings)).life.lasting = True
            except UsageError as error:
                log.error("model not loaded", model=order.id, reason=str(error))

    async def _look(self) -> None:
        def changed() -> None:
            self.presets.update()
            self._mesh.announce()

        await self.stored.run(changed)

    def id_of(self, typed: str) -> str:
        """Of the model that a name means here. Any other name stays as it is."""
        served, others = (
            [Preset(name=key, model=key) for key in keys]
            for keys in (self.models, (*self._orders, *self.stored.entries))
        )
        found = look_up(typed, served) or look_up(typed, (*self._mesh.names(), *others))
        return found.model if found else typed

    def entries(self) -> dict[str, Entry]:
        now = anyio.current_time()
        self._unloaded = {key: end for key, end in self._unloaded.items() if now < end}
        stored = self.stored.entries if self.loads and self._settings.computes else {}
        entries = {key: model.entry() for key, model in self.models.items()}
        for key in (*self._unloaded, *stored):
            own = stored.get(key, Entry(Why.UNLOADED))
            if key in entries:
                own = replace(entries[key], stored=own.stored, stored_sha256=own.stored_sha256)
            entries[key] = own
        for key in self._unloaded.keys() - self.models.keys():
            entries[key] = replace(entries[key], why=Why.UNLOADED)
        return entries

    async def name(self, typed: str) -> Named:
        """A served model's id, a preset's name, a stored model's id, or else a REF."""
        typed = self.id_of(typed)
        named = (
            self.models[typed].named if typed in self.models else await self._sources.name(typed)
        )
        self._check_lock(named.id)
        return named

    async def load(self, typed: str, fields: Mapping[str, object], keep: bool) -> WantedModel:
        """A model that is here with other settings is loaded anew. With none given, it stays.
        It keeps its aliases in either case.

        Without `keep` it is a guest, as if a request had named it.
        """
        named, before = await self.name(typed), None
        settings = await disk.run(settings_for, named.ref, fields, self._settings, self._plugins)
        wish = Wish(named, settings, Why.LOADED if keep else Why.GUEST, fields)
        self._check_aliases(wish, self._mesh.presets)
        with anyio.CancelScope(shield=True):  # or a hang-up could leave neither model served
            while model := self.models.get(named.id):
                if not model.scope.cancel_called:
                    wish = wish.with_aliases(model.settings.alias)
                    if self._will_do(model, wish):
                        break
                    if model.life.why is Why.LOADED:
                        before = Wish(named, model.settings, Why.LOADED, model.fields)
                await self._remove(model)
            if not model:
                model = self._add(wish, before)
            else:
                own = Wish(named, model.settings, wish.why, model.fields)
                _, model.settings, _, model.fields = own.with_aliases(wish.settings.alias)
                if keep and model.life.why is Why.GUEST:
                    model.life.why, model.life.ticket = Why.LOADED, 0
                if model.life.why is Why.LOADED:
                    self._orders[model.id] = Order(model.id, named.ref, dict(model.fields), True)
                self._mesh.announce()
            await self._save_orders()
        assert model
        return model

    async def unload(self, key: str) -> bool:
        """False if this node was not asked to serve it."""
        known, model = self._orders.pop(key, None), self.models.get(key)
        if model:
            self._unloaded[key] = anyio.current_time() + UNLOADED_SECONDS
            model.scope.cancel()
            self._mesh.announce()
        await self._save_orders()
        if model:
            await self._remove(model)
        return bool(known or model)

    async def demand(self, key: str) -> None:
        """Wait until a guest is ready, or this node is no longer the one to ask for it."""
        while not self._mesh.draining:
            if key not in self.models and self.entries().get(key, Entry(Why.MISSING)).stored:
                named = await self._sources.name(key)
                if key not in self.models:
                    log.info("loading on request", model=key)
                    settings = replace(self._settings.defaults, model=named.ref)
                    self._add(Wish(named, settings, Why.GUEST))
            if not ((model := self.models.get(key)) and (life := model.life).why is Why.GUEST):
                break
            life.stay.waiters += 1
            try:
                while life.why is Why.GUEST and life.phase is not Phase.ENDED and not model.is_open:
                    await self._mesh.changed()
            finally:
                life.stay.waiters -= 1
            if life.phase is not Phase.ENDED:
                life.stay.admitted(anyio.current_time())
                break
            if life.reason:
                raise unavailable(f"{key} cannot be loaded: {life.reason}")
            if anyio.current_time() < self._unloaded.get(key, 0):
                raise unavailable(f"{key} was unloaded while the request waited for it.")

    def _will_do(self, model: WantedModel, wish: Wish) -> bool:
        """False if it is to be replaced."""
        if model.named.ref != wish.named.ref:
            raise UsageError(
                f"Another model is served as {model.id}. Unload it first, or store this one "
                "with `mesh pull REF --name NAME` and load that."
            )
        alike = replace(model.settings, alias=()) == replace(wish.settings, alias=())
        renamed = {*wish.settings.alias} != {*model.settings.alias}
        lasts = model.life.why is not Why.CONFIGURED or not renamed  # across a restart
        if (alike or wish.fields.keys() <= {"alias"}) and lasts:
            return True
        if model.life.why is Why.CONFIGURED and wish.why is Why.LOADED:
            raise UsageError(
                f"{model.id} is one of this node's configured models, with other settings. "
                "Change them there, or unload it first."
            )
        if model.life.why is not Why.GUEST and wish.why is Why.GUEST:
            raise UsageError(f"{model.id} is loaded with other settings. Unload it first.")
        return False

    def _add(self, wish: Wish, before: Wish | None = None) -> WantedModel:
        """If it cannot be served, `before` is served again."""
        key, settings = wish.named.id, self._settings
        self._check_lock(key)
        self._check_aliases(wish)
        if key in self.models:
            raise UsageError(f"Two models have the id {key}. Rename one, or name it once.")
        life = Lifecycle(settings.failover_seconds, wish.why, settings.keep_alive)
        model = WantedModel(wish, life, self._mesh, self._sources, self._lock)
        self.models[key] = model
        if wish.why is Why.LOADED:
            self._orders[key] = Order(key, wish.named.ref, dict(wish.fields), True)
        self._unloaded.pop(key, None)
        self._mesh.announce()
        self._tasks.start_soon(self._serve, model, before)
        return model

    async def _serve(self, model: WantedModel, before: Wish | None) -> None:
        """A configured model that cannot be served stops the node. One added later does not."""
        reason = ""
        try:
            with model.scope:
                await model.run(self._new_head, self._expects_peers, self._progress)
        except* Exception as errors:
            if model.life.why is Why.CONFIGURED:
                raise
            reason = explained(errors, "model failed", model=model.id)
            log.error("model not loaded", model=model.id, reason=reason)
        finally:
            del self.models[model.id]
            model.life.ended(reason)
            self._mesh.announce()
        if reason and model.life.why is Why.LOADED and model.id in self._orders:
            del self._orders[model.id]
            if before:
                with suppress(UsageError):  # another model has taken its alias meanwhile
                    self._add(before).life.lasting = True
            await self._save_orders()

    async def _remove(self, model: WantedModel) -> None:
        """Returns once all that it held on this node is free."""
        model.scope.cancel()
        while model.life.phase is not Phase.ENDED:
            await self._mesh.changed()

    async def _save_orders(self) -> None:
        orders, self._state.orders = self._state.orders, tuple(self._orders.values())
        if self._state.orders != orders:
            with anyio.CancelScope(shield=True):
                async with self._saving:
                    await disk.run(self._state.keep_orders)

    def _check_aliases(self, wish: Wish, presets: Iterable[Preset] = ()) -> None:
        for preset in presets:
            same = preset.changes_nothing and preset.model == wish.named.id
            if not same and (alias := match(preset.name, wish.settings.alias)):
                raise UsageError(f"The alias {alias} of {wish.named.id} is a preset's name.")
        for other in self.models.values():
            taken = {name.casefold() for name in (other.id, *other.settings.alias)}
            for alias in wish.settings.alias:
                if other.id != wish.named.id and alias.casefold() in taken:
                    message = f"The alias {alias} of {wish.named.id} already means {other.id}."
                    raise UsageError(message)

    def _check_lock(self, key: str) -> None:
        if self._lock and not match(key, [self._lock.model, *self._locked_ids]):
            raise UsageError(
                f"The topology lock is for {self._lock.model!r}, so {key!r} is not served."
            )
