"""Takes a request to one of its model's heads, and to the next if that is lost."""

import math
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager, ExitStack, asynccontextmanager, suppress
from functools import partial

import anyio
from anyio.abc import TaskGroup
from msgspec.structs import replace

from stagemesh.callers import Caller, Limits
from stagemesh.errors import RequestError
from stagemesh.exchange import expect_a_wait
from stagemesh.requests import (
    Chat,
    Describe,
    Event,
    Generate,
    Request,
    Tokenize,
)
from stagemesh.runtime.answering import attachments, calls, forwarding
from stagemesh.runtime.answering.directory import At, Directory, Load, Wait
from stagemesh.runtime.answering.encoding import made_for
from stagemesh.runtime.answering.forwarding import NotTakenError
from stagemesh.runtime.answering.limits import check_steps
from stagemesh.runtime.answering.meaning import Meant, same_or_better
from stagemesh.runtime.answering.metering import Meters
from stagemesh.runtime.answering.relay import Emit, Relay, detached
from stagemesh.runtime.answering.transcript import Transcript
from stagemesh.runtime.faults import HeadLostError, unavailable
from stagemesh.runtime.models.catalog import Catalog
from stagemesh.runtime.peers.adverts import Why
from stagemesh.runtime.peers.view import MeshView
from stagemesh.status import ModelStatus
from stagemesh.telemetry import Measurement
from stagemesh.turns import Lane

REMEMBERED = 4096

Events = AbstractAsyncContextManager[AsyncIterator[Event]]


class Router:
    tasks: TaskGroup

    def __init__(
        self,
        mesh: MeshView,
        catalog: Catalog,
        meters: Meters,
        limits: Limits,
        patience: float,
        record: Callable[[Measurement], None],
    ) -> None:
        self.requests = 0
        """Those that this node has taken, whether they are at a head or wait for one."""
        self.last_event = -math.inf
        """When one of this node's own clients last got any."""
        self._under_way = Counter[tuple[str, str]]()
        """By model and head. An advert comes too late to spread a burst."""
        self._mesh = mesh
        self._catalog = catalog
        self._meters = meters
        self._limits = limits
        """This node's own. A client does not choose a model that its head would refuse it."""
        self._patience = patience
        self._record = record
        self._dialling = defaultdict[str, Lane](lambda: Lane(forwarding.DIALS_AT_ONCE))
        self._homes: dict[int, str] = {}
        """The node that each recent conversation last went to."""

    def directory(self) -> Directory:
        mesh = self._mesh
        present = {k: a for k, a in mesh.adverts().items() if k == mesh.id or not a.draining}
        departed, patience = mesh.departed(), self._patience
        recent = (advert for advert, since in departed.values() if since < patience)
        presets = mesh.names((*present.values(), *recent))
        directory = Directory(present, departed, patience, self._catalog.loads, presets)
        return directory.within(self._limits)

    def call(self, request: Request, caller: Caller, meant: Meant) -> Events:
        """For a caller of this node's own. It is counted here, whichever heads answer."""
        return self._run(request, partial(self._let_in, request, caller, meant), unavailable)

    def take(self, request: Request, transcript: Transcript, client: Caller | None) -> Events:
        """A request is never forwarded twice: the node that was called finds the next head."""
        work = partial(self._for_client, client) if client else self._here
        return self._run(request, partial(work, request, transcript), NotTakenError)

    async def load(self, model: str, client: Caller | None) -> None:
        """For a request that waits at another node."""
        with ExitStack() as stack:
            if client:
                self.directory().within(client.limits).permit(model, None)
                waiting = Tokenize(model=model, prompt=())
                stack.enter_context(self._meters.open(client, waiting, Transcript(), object()))
            await self._catalog.demand(model)

    @asynccontextmanager
    async def _run(
        self,
        request: Request,
        work: Callable[[Emit], Awaitable[None]],
        refusal: Callable[[str], RequestError],
    ) -> AsyncIterator[AsyncIterator[Event]]:
        if self._mesh.draining:
            raise refusal(f"{self._mesh.name} is stopping.")
        self.requests += 1
        try:
            async with detached(self.tasks, work, request.id, self._mesh.name) as events:
                yield events
        finally:
            self.requests -= 1

    async def _let_in(self, request: Request, caller: Caller, meant: Meant, emit: Emit) -> None:
        await attachments.check_text(request)
        transcript = Transcript()
        with self._meters.open(caller, request, transcript, request.id or object()) as meter:
            relay = Relay(meter.request, transcript, meter.passing_on(meant.passing_on(emit)))
            await self._route(meter.request, caller.limits, meant, relay)

    async def _for_client(
        self, client: Caller, request: Request, transcript: Transcript, emit: Emit
    ) -> None:
        """The head at which it ends counts all of it. Each call is a request of its own."""
        preset = self.directory().within(client.limits).permit(request.model or "", request.preset)
        request = replace(request, adapters=preset.adapters)
        with self._meters.open(client, request, transcript, object()) as meter:
            try:
                await self._here(meter.request, transcript, meter.passing_on(emit))
            except BaseException as error:
                if isinstance(error, HeadLostError) or self.tasks.cancel_scope.cancel_called:
                    meter.waive()
                raise

    async def _route(self, request: Request, limits: Limits, meant: Meant, relay: Relay) -> None:
        """It waits for as long as the model's loading gets further, and its patience after that."""
        furthest = Counter[tuple[str, str]]()
        directory, model = meant.directory, meant.preset.model
        loose = meant.loose and not request.preset
        resumed, asked, fresh = directory.is_awaited(model), False, True
        deadline, failure = anyio.current_time() + self._patience, None
        while True:
            directory, fresh = directory if fresh else self.directory().within(limits), False
            start = anyio.current_time()
            if loose and not relay.transcript.weights:  # its purpose may not have been known
                model, loose = same_or_better(directory, request, model)
            best = partial(self._least_busy, replace(request, model=model))
            choice = directory.choose(model, relay.transcript.weights, resumed, best)
            match choice:
                case RequestError():
                    raise choice
                case At(node):
                    try:
                        return await self._put(model, node, directory, relay)
                    except NotTakenError as error:  # its advert was out of date
                        choice = Wait(str(error))
                    except HeadLostError as error:
                        relay.hand_on(error)
                        resumed, deadline = True, anyio.current_time() + self._patience
                        furthest.clear()
                        failure = None
                        continue
                case Load() if isinstance(request, Describe) and not request.loads:
                    raise unavailable(f"{model} is not loaded. Send it a request first.")
                case Load(node, stopgap) if not (asked or failure):
                    expect_a_wait()
                    try:
                        await self._demand(node, model)
                    except RequestError as error:
                        if not stopgap:
                            raise
                        failure = str(error)
                    asked, deadline = True, deadline + anyio.current_time() - start
                    continue
                case Wait(_, head) if head and _got_further(head, furthest):
                    deadline = start + self._patience
            if (left := deadline - anyio.current_time()) <= 0:
                reason = choice.reason if isinstance(choice, Wait) else failure or "it is loading"
                raise unavailable(f"{model} is not ready: {reason}")
            asked = False
            await self._mesh.changed(within=min(left, 1))

    async def name(self, request: Request, caller: Caller) -> Meant:
        """A request that has to wait for this is held to its caller's limits meanwhile."""

        def now() -> Meant:
            directory = self.directory().within(caller.limits)
            return Meant(directory, *directory.name(request.model, made_for(request)))

        with suppress(RequestError):
            if not ((meant := now()).loose and request.model):
                return meant
        with self._meters.open(caller, request, Transcript(), request.id or object()):
            return await self._once_heard(now)

    async def _once_heard(self, now: Callable[[], Meant]) -> Meant:
        """A node that has just started cannot yet say that the mesh has no such model."""
        await self._catalog.presets.refresh()  # it may have been pulled or created just now
        deadline = anyio.current_time() + self._patience
        while True:
            try:
                return now()
            except RequestError:
                if self._mesh.draining:
                    raise unavailable(f"{self._mesh.name} is stopping.") from None
                if not self._mesh.joining(serves=bool(self._catalog.models)):
                    raise
            if (left := deadline - anyio.current_time()) <= 0:
                causes = (each.hello.problem for each in self._mesh.membership.refused().values())
                unreached = f"{self._mesh.name} has not reached the mesh's other members."
                raise unavailable(" ".join([unreached, *causes]))
            await self._mesh.changed(within=min(left, 1))

    async def _demand(self, node: str, model: str) -> None:
        if node == self._mesh.id:
            await self._catalog.demand(model)
        else:
            await forwarding.demand(self._mesh, node, model)

    async def _put(self, model: str, node: str, directory: Directory, relay: Relay) -> None:
        def emit(event: Event) -> None:
            self.last_event = anyio.current_time()
            relay.pass_on(event)

        advert, request, transcript = directory.present[node], relay.rest(model), relay.transcript
        pinned = transcript.weights
        transcript.weights = pinned or advert.models[model].weights
        self._under_way[model, node] += 1
        try:
            if node == self._mesh.id:
                await self._here(request, transcript, emit)
            else:
                await forwarding.forward(
                    self._mesh, self._dialling[node], node, advert.name, request, transcript, emit
                )
        except NotTakenError:
            transcript.weights = pinned
            raise
        except HeadLostError:
            if not relay.is_whole:
                self._learn_hash(model, node, transcript)
                raise
        finally:
            self._under_way -= Counter([(model, node)])

    def _learn_hash(self, model: str, node: str, transcript: Transcript) -> None:
        """A head may have hashed its weights only after the answer began."""
        departed = {key: advert for key, (advert, _) in self._mesh.departed().items()}
        advert = (self._mesh.adverts() | departed).get(node)
        last = advert.models[model].weights if advert and model in advert.models else None
        if last and last.sha256 and transcript.weights and last.matches(transcript.weights):
            transcript.weights = last

    async def _here(self, request: Request, transcript: Transcript, emit: Emit) -> None:
        model = self._catalog.models.get(request.model or "")
        refusal = f"{self._mesh.name} cannot serve {request.model} now"
        if not (model and model.is_open and (head := model.head) and transcript.weights):
            raise NotTakenError(refusal)
        model.life.stay.began(request.keep_alive)
        try:
            if not await head.has(transcript.weights):
                raise NotTakenError(refusal)
            await check_steps(transcript.steps, head.tokenizer.size, head.context)
            async with calls.call(head, request, self._record, transcript) as events:
                async for event in events:
                    emit(event)
        finally:
            model.life.stay.ended(anyio.current_time())
            if model.life.why is Why.GUEST:
                self._mesh.notify()

    def _least_busy(self, request: Request, heads: Mapping[str, ModelStatus]) -> str:
        """A conversation stays where it is cached, if there is room. The first wins a tie."""
        if len(heads) < 2:
            return next(iter(heads))
        key = _conversation(request)
        home = self._homes.pop(key, None)

        def cost(node: str) -> tuple[bool, float]:
            status = heads[node]
            told = status.active_requests + status.queued_requests
            load = max(told, self._under_way[status.id, node]) / max(status.parallel, 1)
            return node != home or load >= 1, load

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


def _got_further(head: ModelStatus, furthest: Counter[tuple[str, str]]) -> bool:
    """Work that has started again counts only once it has passed where it was."""
    before = furthest.total()
    for node, work in [("", head.progress), *((s.node_id, s.progress) for s in head.stages)]:
        if work:
            furthest[node, work.what] = max(furthest[node, work.what], work.done)
    return furthest.total() > before
