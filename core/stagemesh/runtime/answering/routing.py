"""Takes a request to one of its model's heads, chosen by load and by cached prefix."""

from collections import Counter
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial

import anyio
from msgspec.structs import replace

from stagemesh.errors import RequestError
from stagemesh.exchange import expect_a_wait
from stagemesh.requests import Chat, Event, Generate, Request
from stagemesh.runtime.answering import calls, forwarding
from stagemesh.runtime.answering.directory import Directory
from stagemesh.runtime.answering.encoding import can_answer
from stagemesh.runtime.answering.relay import Relay
from stagemesh.runtime.answering.transcript import Transcript
from stagemesh.runtime.faults import unavailable
from stagemesh.runtime.models.guests import Guests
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
        directory: Directory,
        guests: Guests,
        patience: float,
        record: Callable[[Measurement], None],
    ) -> None:
        self.requests: Counter[str] = Counter()
        """By model: those that this node has taken, whether they are at a head or wait for one."""
        self.under_way: Counter[tuple[str, str]] = Counter()
        """By model and head. An advert comes too late to spread a burst."""
        self._mesh = mesh
        self._patience = patience
        self._record = record
        self._models = models
        self._directory = directory
        self._guests = guests
        self._homes: dict[int, str] = {}
        """The node that each recent conversation last went to."""

    @asynccontextmanager
    async def call(
        self, request: Request, forwarded: Transcript | None = None
    ) -> AsyncIterator[AsyncIterator[Event]]:
        """A model that is on its way is waited for. A request is never forwarded twice."""
        mesh = self._mesh
        if mesh.draining:
            raise (forwarding.NotTakenError if forwarded else unavailable)(
                f"{mesh.name} is stopping."
            )
        model = request.model if forwarded and request.model else await self._name(request)
        request = replace(request, model=model)
        opening = partial(self._open_here if forwarded else self._open, model)
        self.requests[model] += 1
        try:
            async with Relay(
                request, forwarded or Transcript(), opening, mesh.name, moves=not forwarded
            ) as events:
                yield events
        finally:
            self.requests -= Counter([model])

    async def _name(self, request: Request) -> str:
        """A node that has just started cannot yet say that the mesh has no such model."""
        deadline = anyio.current_time() + self._patience
        while True:
            try:
                return self._directory.name(request.model, partial(self._suits, request))
            except RequestError:
                if not self._mesh.joining(serves=bool(self._models)):
                    raise
            if (left := deadline - anyio.current_time()) <= 0:
                raise unavailable(f"{self._mesh.name} has not reached the mesh's other members.")
            await self._mesh.changed(within=min(left, 1))

    def _suits(self, request: Request, model: str) -> bool:
        """A model that is still loading may."""
        heads = self._heads(model).values()
        return all(can_answer(head.purpose, request) for head in heads if head.ctx_size)

    async def _open(
        self, model: str, request: Request, transcript: Transcript, stack: AsyncExitStack
    ) -> AsyncIterator[Event]:
        """It waits for as long as the model's loading gets further, and its patience after that."""
        mesh, directory, furthest = self._mesh, self._directory, Counter[tuple[str, str]]()
        resumed = bool(transcript.beginning) or directory.is_awaited(model)
        deadline = anyio.current_time() + self._patience
        while True:
            deadline += await self._load_on_request(model, resumed)
            heads = self._heads(model)
            able = {node: s for node, s in heads.items() if _can_go_on(transcript, s)}
            chosen = self._choose(request, able)
            if chosen and heads[chosen].state == "ready":
                pinned, transcript.weights = transcript.weights, heads[chosen].manifest_sha256
                try:
                    return await self._put(model, chosen, request, transcript, stack)
                except forwarding.NotTakenError:  # its advert was out of date
                    await stack.aclose()
                    transcript.weights = pinned
            elif chosen and _got_further(heads[chosen], furthest):
                deadline = anyio.current_time() + self._patience
            if (left := deadline - anyio.current_time()) <= 0:
                absence = directory.absence(model)
                reason = heads[chosen].reason or "it is loading" if chosen else absence
                reason = "its head has other weights now" if heads and not able else reason
                raise unavailable(f"{model} is not ready: {reason}")
            if not (heads or directory.is_awaited(model) or directory.host(model, resumed)):
                raise unavailable(f"{model} is not served now: {directory.absence(model)}.")
            await mesh.changed(within=min(left, 1))

    async def _load_on_request(self, model: str, resumed: bool) -> float:
        """Wait for a guest to be ready, if it is one. Returns how long that took."""
        start, ready = (
            anyio.current_time(),
            (s.state == "ready" for s in self._heads(model).values()),
        )
        if any(ready) or not (host := self._directory.host(model, resumed)):
            return 0.0
        expect_a_wait()
        await self._guests.demand(host, model)
        return anyio.current_time() - start

    async def _open_here(
        self, model: str, request: Request, transcript: Transcript, stack: AsyncExitStack
    ) -> AsyncIterator[Event]:
        status = self._heads(model).get(self._mesh.id)
        if not (status and status.state == "ready" and _can_go_on(transcript, status)):
            raise forwarding.NotTakenError(f"{self._mesh.name} cannot serve {model} now.")
        return await self._put(model, self._mesh.id, request, transcript, stack)

    async def _put(
        self, model: str, node: str, request: Request, transcript: Transcript, stack: AsyncExitStack
    ) -> AsyncIterator[Event]:
        self.under_way[model, node] += 1
        stack.callback(self.under_way.subtract, [(model, node)])
        if node != self._mesh.id:
            stack.callback(self._pin, model, node, transcript)
            name = self._mesh.members()[node].peer.name
            call = forwarding.forward(self._mesh, node, name, request, transcript)
        else:
            head = self._models[model].head
            assert head
            stack.enter_context(self._models[model].answering(request.keep_alive))
            call = calls.call(head, request, self._record, transcript)
        return await stack.enter_async_context(call)

    def _pin(self, model: str, node: str, transcript: Transcript) -> None:
        """A head may have hashed its weights only after the answer began."""
        transcript.weights = transcript.weights or self._directory.weights(node, model)

    def _heads(self, model: str) -> dict[str, ModelStatus]:
        """This node first, if it is one. A model that is leaving counts as gone."""
        own = self._models.get(model)
        leaving = own and own.life.state == "ready" and not own.is_open
        return ({self._mesh.id: own.head.status()} if own and own.head and not leaving else {}) | {
            peer.id: status
            for (peer, advert), status in self._mesh.heads(model)
            if not advert.draining
            and not any(each.model == model and each.leaving for each in advert.listing.guests)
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


def _can_go_on(transcript: Transcript, head: ModelStatus) -> bool:
    """An answer is never finished by other weights than began it."""
    unknown = not head.manifest_sha256 and head.state != "ready"
    return unknown or transcript.weights in ("", head.manifest_sha256)


def _got_further(head: ModelStatus, furthest: Counter[tuple[str, str]]) -> bool:
    """Work that has started again counts only once it has passed where it was."""
    before = furthest.total()
    for node, work in [("", head.progress), *((s.node_id, s.progress) for s in head.stages)]:
        if work:
            furthest[node, work.what] = max(furthest[node, work.what], work.done)
    return furthest.total() > before
