"""Takes a request to one of its model's heads, chosen by load and by cached prefix."""

import math
from collections import Counter
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager

import anyio
from msgspec.structs import replace

from stagemesh.errors import RequestError
from stagemesh.requests import Chat, Event, Generate, Request
from stagemesh.runtime.answering import calls, forwarding
from stagemesh.runtime.faults import unavailable
from stagemesh.runtime.models.wanted import WantedModel
from stagemesh.runtime.peers.view import MeshView
from stagemesh.status import ModelStatus
from stagemesh.telemetry import Measurement

REMEMBERED = 4096


class Router:
    def __init__(
        self,
        mesh: MeshView,
        models: Mapping[str, WantedModel],
        patience: float,
        record: Callable[[Measurement], None],
    ) -> None:
        self.under_way: Counter[tuple[str, str]] = Counter()
        """By model and head. An advert comes too late to spread a burst."""
        self._mesh = mesh
        self._patience = patience
        self._record = record
        self._models = models
        self._wanted: dict[str, tuple[tuple[str, ...], float]] = {}
        """Each peer's models, and when it was lost. A head that restarts is worth waiting for."""
        self._homes: dict[int, str] = {}
        """The node that each recent conversation last went to."""

    def observe(self) -> None:
        """Call it whenever the mesh has changed."""
        now, kept = anyio.current_time(), self._patience
        self._wanted = {
            peer: (models, min(lost, now))
            for peer, (models, lost) in self._wanted.items()
            if now < lost + kept
        }
        for peer, advert in self._mesh.members().values():
            if not advert.draining:
                self._wanted[peer.id] = advert.wants, math.inf

    @asynccontextmanager
    async def call(
        self, request: Request, forwarded: bool = False
    ) -> AsyncIterator[AsyncIterator[Event]]:
        """A model that is on its way is waited for. A request is never forwarded twice."""
        mesh = self._mesh
        self.observe()
        known = {*self._models, *(m for models, _ in self._wanted.values() for m in models)}
        model = request.model if forwarded and request.model else _named(request.model, known)
        request = replace(request, model=model)
        deadline = anyio.current_time() + self._patience
        while True:
            if mesh.draining:
                raise unavailable(f"{mesh.name} is stopping.")
            head = self._models[model].head if model in self._models else None
            heads = {mesh.id: head.status()} if head else {}
            heads |= {} if forwarded else self._elsewhere(model)
            if forwarded and not head:
                raise unavailable(f"{mesh.name} no longer heads {model}.")
            chosen = self._choose(request, heads)
            if chosen and heads[chosen].state == "ready":
                async with AsyncExitStack() as stack:
                    self.under_way[model, chosen] += 1
                    stack.callback(self.under_way.subtract, [(model, chosen)])
                    events: AsyncIterator[Event] | None
                    if head and chosen == mesh.id:
                        events = await stack.enter_async_context(
                            calls.call(head, request, self._record)
                        )
                    else:
                        events = await stack.enter_async_context(
                            forwarding.forward(mesh, chosen, request)
                        )
                    if events:
                        yield events
                        return
            if (left := deadline - anyio.current_time()) <= 0:
                reason = heads[chosen].reason or "it is loading" if chosen else "it has no head"
                raise unavailable(f"{model} is not ready: {reason}")
            with anyio.move_on_after(min(left, 1)):
                await mesh.changed()

    def _elsewhere(self, model: str) -> dict[str, ModelStatus]:
        return {
            peer.id: status
            for peer, advert in self._mesh.members().values()
            for status in advert.heads
            if status.id == model and not advert.draining
        }

    def _choose(self, request: Request, heads: Mapping[str, ModelStatus]) -> str | None:
        """The first wins a tie."""
        if len(heads) < 2:
            return next(iter(heads), None)
        key = _conversation(request)
        home = self._homes.pop(key, None)

        def cost(node: str) -> tuple[bool, bool, float]:
            status = heads[node]
            told = status.active_requests + status.queued_requests
            load = max(told, self.under_way[status.id, node]) / max(status.parallel, 1)
            return status.state != "ready", node != home or load >= 1, load

        self._homes[key] = chosen = min(heads, key=cost)
        if len(self._homes) > REMEMBERED:
            del self._homes[next(iter(self._homes))]
        return chosen


def _conversation(request: Request) -> int:
    """The same for every turn of one conversation."""
    prompt = request.prompt if isinstance(request, Generate) else request.id
    if not isinstance(prompt, Chat):
        return hash((request.caller, request.model, prompt[:256]))
    first = next((m.content for m in prompt.messages if m.role == "user"), "")
    return hash((request.caller, request.model, first))


def _named(model: str | None, known: set[str]) -> str:
    if model is None and len(known) == 1:
        return next(iter(known))
    for candidate in sorted(known, key=lambda each: each != model):
        if model is not None and candidate.casefold() == model.casefold():
            return candidate
    problem = "The request names no model" if model is None else f"There is no model {model!r}"
    message = f"{problem}. The mesh serves {', '.join(sorted(known)) or 'none'}."
    raise RequestError(message, status=404, code="model_not_found", param="model")
