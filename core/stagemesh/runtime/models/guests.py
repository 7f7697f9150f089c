"""Loads stored models when requests ask for them, and unloads them when their stay is over."""

from collections.abc import Callable
from contextlib import aclosing

import anyio
import structlog
from msgspec.structs import replace

from stagemesh.config.settings import ModelSettings
from stagemesh.errors import LinkError, MeshError, UsageError
from stagemesh.runtime.faults import unavailable
from stagemesh.runtime.models.catalog import Catalog
from stagemesh.runtime.models.lifecycle import Phase
from stagemesh.runtime.models.room import Room
from stagemesh.runtime.models.stay import Stay
from stagemesh.runtime.models.wanted import WantedModel
from stagemesh.runtime.peers.channel import Channel
from stagemesh.runtime.peers.view import MeshView
from stagemesh.transport import Link

PURPOSE = "load"

HOPELESS_SECONDS = 5.0
"""How long a guest that cannot fit, whoever leaves, waits for the mesh to change."""
FALSE_STARTS = 4

log = structlog.get_logger()


class Guests:
    def __init__(
        self,
        mesh: MeshView,
        catalog: Catalog,
        room: Room,
        stored: Callable[[], dict[str, str]],
        defaults: ModelSettings,
        keep_alive: float,
    ) -> None:
        self.stored = stored
        """The REF of each model that this node would load, by id."""
        self._mesh = mesh
        self._catalog = catalog
        self._room = room
        self._defaults = defaults
        self._keep_alive = keep_alive

    async def invite(self, model_id: str, settings: ModelSettings, insist: bool) -> WantedModel:
        """With `insist`, a guest that is here with other settings is loaded anew."""
        self._catalog.check(settings)
        while model := self._catalog.models.get(model_id):
            if (not insist or model.settings == settings) and not model.scope.cancel_called:
                return model
            if not (model.stay or model.scope.cancel_called):
                raise UsageError(f"{model_id} is loaded with other settings. Unload it first.")
            await self._catalog.remove(model)
        return self._admit(settings)

    def _admit(self, settings: ModelSettings) -> WantedModel:
        stay = Stay(self._keep_alive, anyio.current_time())
        return self._catalog.add(settings, stay=stay, keeper=self._keep)

    async def demand(self, node: str, model: str) -> None:
        """Wait until that node has the model ready, or is no longer the one to ask."""
        if node == self._mesh.id:
            await self._wait_for(model)
            return
        try:
            async with aclosing(await self._mesh.connect(node, PURPOSE)) as link:
                channel = Channel[str](link, str)
                await channel.send(model)
                refusal = await channel.receive()
        except LinkError:
            return
        if refusal:
            raise unavailable(refusal)

    async def answer(self, link: Link) -> None:
        channel = Channel[str](link, str)
        model = await channel.receive()
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(link.receive)  # raises when the request has gone
            try:
                await self._wait_for(model)
            except MeshError as error:
                await channel.send(str(error))
            else:
                await channel.send("")
            tasks.cancel_scope.cancel()

    async def _wait_for(self, model_id: str) -> None:
        while not self._mesh.draining:
            model = self._catalog.models.get(model_id)
            if not model and (ref := self.stored().get(model_id)):
                log.info("loading on request", model=model_id)
                model = self._admit(replace(self._defaults, model=ref))
            if not (model and (stay := model.stay)):
                break
            stay.waiters += 1
            try:
                while model.stay and model.life.phase is not Phase.ENDED and not model.is_open:
                    await self._mesh.changed()
            finally:
                stay.waiters -= 1
            if model.life.phase is not Phase.ENDED:
                stay.admitted(anyio.current_time())
                return
            if model.life.reason:
                raise unavailable(f"{model_id} cannot be loaded: {model.life.reason}")
            if model_id in self._catalog.listing().unloaded:
                raise unavailable(f"{model_id} was unloaded while the request waited for it.")

    async def _keep(self, model: WantedModel) -> None:
        """Returns when a guest should be unloaded, and raises if it is not going to be ready."""
        life, hopeful = model.life, anyio.current_time()
        while stay := model.stay:
            now, leaving = anyio.current_time(), stay.leaving
            named = any(model.id in m.advert.listing.named for m in self._mesh.members().values())
            needed, ready = named or self._room.is_needed(model.id), life.phase is Phase.READY
            if stay.is_over(now, ready=ready, proven=life.proven, wanted_away=needed):
                why = "its place is needed" if stay.leaving else "it is not in use"
                log.info("unloading", model=model.id, reason=why)
                return
            if life.phase not in (Phase.WAITING, Phase.FAILED) or model.id in self._room.claims:
                hopeful = now
            stuck = now > hopeful + HOPELESS_SECONDS or life.pause >= FALSE_STARTS
            if stuck and not (ready or stay.requests):
                raise MeshError(life.reason)
            if stay.leaving != leaving:
                self._mesh.announce()
            await self._mesh.changed(within=1)
        await anyio.sleep_forever()  # the operator has made it stay
