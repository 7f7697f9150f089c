"""A model's adapters at its head: those of its settings and of its presets, as they come and go.

Stages hold all of them, and each sequence takes its own. So one more needs a new topology.
"""

from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping

import anyio
import structlog
from msgspec import Struct

from stagemesh.backend import Backend, Manifest, Model, Progress
from stagemesh.config.values import MAX_ADAPTER_SCALE
from stagemesh.errors import MeshError, RequestError, UsageError
from stagemesh.placement.plans import NoPlanError
from stagemesh.requests import Adapter, Request
from stagemesh.runtime import disk
from stagemesh.runtime.faults import HeadLostError, unavailable
from stagemesh.runtime.peers.view import MeshView
from stagemesh.runtime.serving.pipeline import Pipeline
from stagemesh.runtime.weights.adapting import joined, read_adapter
from stagemesh.runtime.weights.library import Library
from stagemesh.runtime.weights.records import Record
from stagemesh.windows import MOST_ADAPTERS, Mix

RETRY_SECONDS = 5.0
"""After so long, a request has an adapter that was refused tried again."""

log = structlog.get_logger()


class Refusal(Struct, frozen=True):
    reason: str
    at: float


class Adapters:
    _backend: Backend
    _model: Model

    def __init__(
        self,
        model: str,
        own: tuple[Adapter, ...],
        mesh: MeshView,
        library: Library,
        patience: float,
    ) -> None:
        self.loaded: dict[str, Record] = {}
        """By key, those of the topology that runs or comes next."""
        self._id, self._own, self._mesh, self._library = model, own, mesh, library
        self._patience = patience
        self._read: dict[str, Record | Refusal] = {}
        """By REF."""
        self._waiting = 0
        self._closed = False

    async def prepare(self, backend: Backend, model: Model, progress: Progress) -> Model:
        """The model with them. One of its own must do, but a preset's must not cost the model."""
        self._backend, self._model = backend, model
        self._read = await self._news(self._wanted(), progress)
        for adapter in self._own:
            if isinstance(refused := self._read[adapter.ref], Refusal):
                raise UsageError(refused.reason)
        try:
            scales_of(self._own, None)
        except RequestError as error:
            raise UsageError(f"{error} Give the others to --lora as FILE:0.") from None
        self.loaded = _by_key(self._read)
        return joined(model, self.loaded.values())

    async def renew(self, pipeline: Pipeline, progress: Progress) -> Model | None:
        """Between two topologies: the model, if its adapters are now others."""
        self._forget_unused(pipeline)
        self._read |= await self._news([*self._read], progress)
        before, self.loaded = self.loaded, _by_key(self._read)
        for sequence in [*pipeline.scheduler.queued, *pipeline.scheduler.active]:
            if error := self.lacks(sequence.job.adapters):
                pipeline.fail(sequence, error)
        self._mesh.notify()
        return joined(self._model, self.loaded.values()) if before or self.loaded else None

    async def outgrown(
        self, pipeline: Pipeline, check: Callable[[Model], Awaitable[object]], progress: Progress
    ) -> None:
        """Returns once there is a new one, and a request waits for it or none is running.

        `check` raises if the model would not fit with it.
        """
        while True:
            self._forget_unused(pipeline)
            news = await self._news({*self._wanted(), *self._read}, progress)
            read = (each for each in news.values() if isinstance(each, Record))
            if added := [each for each in read if each.id not in self.loaded]:
                try:
                    await check(joined(self._model, _by_key(self._read | news).values()))
                except (NoPlanError, UsageError) as error:
                    why = f"{self._id} does not fit with it. {error}"
                    news |= {each.ref: self._refuse(each.ref, why) for each in added}
            if news:
                self._read |= news
                self._mesh.notify()
            coming = _by_key(self._read).keys() - self.loaded.keys()
            if coming and (self._waiting or not pipeline.requests):
                log.info("loading again for an adapter", model=self._id)
                return
            await self._mesh.changed(within=1)

    def close(self) -> None:
        self._closed = True
        self._mesh.notify()

    def added_to(self, manifest: Manifest) -> Manifest:
        """Peers may fetch their blobs from now on."""
        manifest = joined(Model(manifest, {}), self.loaded.values()).manifest
        self._library.know(self._id, manifest)
        return manifest

    def lacks(self, mix: Mix) -> RequestError | None:
        if all(key in self.loaded for key, _ in mix):
            return None
        return unavailable(f"An adapter of {self._id} has changed or gone since the answer began.")

    async def mix(self, request: Request) -> Mix:
        """It waits for those that are new. No REF is opened for a request: only the operator's."""
        if not (scales := scales_of((*self._own, *request.adapters), request.lora)):
            return ()
        stale = anyio.current_time() - RETRY_SECONDS
        for ref in scales:
            if isinstance(refused := self._read.get(ref), Refusal) and refused.at < stale:
                del self._read[ref]
        if not (mix := await self._ready(scales)):
            self._waiting += 1
            self._mesh.notify()
            try:
                with anyio.move_on_after(self._patience):
                    while not (mix := await self._ready(scales)):
                        await self._mesh.changed(within=1)
            finally:
                self._waiting -= 1
        if not mix:
            raise unavailable(f"{self._id} has not loaded the adapters of this request yet.")
        return mix

    async def _ready(self, scales: Mapping[str, float]) -> Mix:
        due = await self._due(scales)
        if self._closed:
            raise HeadLostError(f"{self._mesh.name} no longer heads {self._id}.")
        by_key: dict[str, float] = {}
        for ref, scale in scales.items():
            if isinstance(read := self._read.get(ref), Refusal):
                raise unavailable(f"{self._mesh.name} cannot use an adapter. {read.reason}")
            if not read or ref in due or read.id not in self.loaded:
                return ()
            by_key[read.id] = by_key.get(read.id, 0.0) + scale
        return tuple(sorted(by_key.items()))

    def _wanted(self) -> list[str]:
        presets = (each for each in self._mesh.presets if each.model == self._id)
        adapters = (*self._own, *(adapter for each in presets for adapter in each.adapters))
        return list(dict.fromkeys(adapter.ref for adapter in adapters))

    def _forget_unused(self, pipeline: Pipeline) -> None:
        """An answer keeps its adapter, even if its preset has gone."""
        sequences = (*pipeline.scheduler.queued, *pipeline.scheduler.active) if self._read else ()
        used = (self.loaded[key].ref for each in sequences for key, _ in each.job.adapters)
        kept = {*self._wanted(), *used}
        self._read = {ref: each for ref, each in self._read.items() if ref in kept}

    async def _due(self, refs: Iterable[str]) -> list[str]:
        """Those that have not been read as their files are now."""
        read = {ref: self._read.get(ref) for ref in refs}

        def look() -> list[str]:
            return [r for r, e in read.items() if not e or (isinstance(e, Record) and e.changed())]

        return await disk.run(look, abandon=True) if read else []

    async def _news(self, refs: Collection[str], progress: Progress) -> dict[str, Record | Refusal]:
        news: dict[str, Record | Refusal] = {}
        for ref in await self._due(refs):
            try:
                store = self._library.store
                news[ref] = read = await read_adapter(
                    self._backend, self._model, ref, store, progress
                )
                await disk.run(self._library.add_source, read)
            except MeshError as error:
                news[ref] = self._refuse(ref, str(error))
        return news

    def _refuse(self, ref: str, reason: str) -> Refusal:
        if self.loaded or all(ref != adapter.ref for adapter in self._own):
            log.warning("an adapter is left out", model=self._id, reason=reason)
        return Refusal(reason, anyio.current_time())


def scales_of(
    offered: tuple[Adapter, ...], chosen: Iterable[tuple[int, float]] | None
) -> dict[str, float]:
    """By REF, those that are not 0. As in llama.cpp, a caller who chooses some gets no others."""
    by_number = {number: adapter.scale for number, adapter in enumerate(offered)}
    scales: dict[str, float] = {}
    for number, scale in (by_number if chosen is None else dict(chosen)).items():
        if not scale:
            continue
        if number not in by_number:
            has = f"ids run from 0 to {len(offered) - 1}" if offered else "this model has none"
            message = f"There is no adapter {number}: {has}. GET /lora-adapters lists them."
            raise RequestError(message, param="lora")
        if not abs(scale) <= MAX_ADAPTER_SCALE:
            message = (
                f"Adapter {number}'s scale is {scale}, but must be within ±{MAX_ADAPTER_SCALE}."
            )
            raise RequestError(message, param="lora")
        scales[offered[number].ref] = scales.get(offered[number].ref, 0.0) + scale
    scales = {ref: scale for ref, scale in scales.items() if scale}
    if len(scales) > MOST_ADAPTERS:
        message = f"{len(scales)} adapters would apply at once, and the limit is {MOST_ADAPTERS}."
        raise RequestError(message, code="limit_exceeded", param="lora")
    return scales


def _by_key(read: Mapping[str, Record | Refusal]) -> dict[str, Record]:
    return {each.id: each for each in read.values() if isinstance(each, Record)}
