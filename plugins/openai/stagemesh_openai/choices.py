"""Runs a request's choices side by side, for both kinds of completion."""

import time
from collections.abc import Sequence
from typing import Any, Protocol

import anyio
import msgspec
from msgspec import Struct
from msgspec.structs import replace

from stagemesh import (
    Delta,
    Exchange,
    Finished,
    Generate,
    Mesh,
    Reading,
    RequestError,
    Started,
    sse,
)
from stagemesh_openai.errors import error_body
from stagemesh_openai.options import Options

MAX_CHOICES = 16

Json = dict[str, Any]

_DETAILS = "reasoning_tokens", "accepted_prediction_tokens", "rejected_prediction_tokens"
_DONE = b"data: [DONE]\n\n"


class StreamOptions(Struct):
    include_usage: bool | None = None


class ChoiceOptions(Options, kw_only=True):
    n: int | None = None
    n_cmpl: int | None = None
    stream_options: StreamOptions | None = None
    return_progress: bool | None = None

    def choices(self, prompts: int = 1) -> int:
        """How many each prompt has."""
        count = next(each for each in (self.n_cmpl, self.n, 1) if each is not None)
        if not 1 <= count * prompts <= MAX_CHOICES:
            message = f"The request asks for {count * prompts} choices. Ask for 1 to {MAX_CHOICES}."
            raise RequestError(message, code="limit_exceeded", param="n")
        return count


def as_choice(request: Generate, choice: int) -> Generate:
    seed = request.sampling.seed
    sampling = replace(request.sampling, seed=None if seed is None else seed + choice)
    own_seed = frozenset({"seed"} if choice else ())  # a preset's would make all choices alike
    chosen = None if request.chosen is None else request.chosen | own_seed
    return replace(request, sampling=sampling, chosen=chosen)


class Start:
    """If any choice is refused, the status must say so, so nothing is sent until none is."""

    def __init__(self, exchange: Exchange, choices: int, *, streaming: bool) -> None:
        self._exchange = exchange
        self._awaited = choices
        self._streaming = streaming
        self._all_started = anyio.Event()
        if streaming:
            exchange.will_stream(_last_event)

    async def together(self) -> None:
        self._awaited -= 1
        if not self._awaited:
            if self._streaming:
                await self._exchange.stream(_last_event)
            self._all_started.set()
        await self._all_started.wait()


class Shape(Protocol):
    """How one route writes a choice."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def opening(self, index: int) -> Json | None: ...

    def chunk(self, index: int, delta: Delta) -> Json: ...

    def closing(self, index: int, finished: Finished) -> Json: ...

    async def whole(self, index: int, deltas: Sequence[Delta], finished: Finished) -> Json: ...


class Completion:
    def __init__(self, exchange: Exchange, options: ChoiceOptions, shape: Shape) -> None:
        self._exchange = exchange
        self._options = options
        self._shape = shape
        self._envelope: Json = {
            "id": shape.id_prefix + exchange.id,
            "object": shape.chunk_object if options.stream else shape.whole_object,
            "created": int(time.time()),
        }
        self._finished: dict[int, Finished] = {}
        self._whole: dict[int, Json] = {}

    async def run(self, mesh: Mesh, requests: Sequence[Generate]) -> None:
        start = Start(self._exchange, len(requests), streaming=bool(self._options.stream))
        async with anyio.create_task_group() as tasks:
            for index, request in enumerate(requests):
                tasks.start_soon(self._run_choice, mesh, request, index, start)

        totals = {"usage": self._usage(), "timings": self._finished[0].timings}
        if not self._options.stream:
            choices = [self._whole[index] for index in range(len(requests))]
            await self._exchange.reply({**self._envelope, "choices": choices, **totals})
        elif self._options.stream_options and self._options.stream_options.include_usage:
            await self._exchange.send(sse({**self._envelope, "choices": [], **totals}) + _DONE)
        else:
            await self._exchange.send(_DONE)

    async def _run_choice(self, mesh: Mesh, request: Generate, index: int, start: Start) -> None:
        shape, streaming, deltas = self._shape, self._options.stream, []
        if streaming:
            request = replace(request, progress=bool(self._options.return_progress))
        async with mesh.call(request) as events:
            async for event in events:
                if isinstance(event, Delta):
                    if streaming:
                        await self._send(shape.chunk(index, event))
                    else:
                        deltas.append(event)
                elif isinstance(event, Started):
                    self._envelope["model"] = event.model
                    await start.together()
                    if streaming and (opening := shape.opening(index)):
                        await self._send(opening)
                elif isinstance(event, Reading):
                    counts = msgspec.structs.asdict(event)
                    await self._send(shape.chunk(index, Delta()), prompt_progress=counts)
                elif isinstance(event, Finished):
                    self._finished[index] = event
        finished = self._finished[index]
        if streaming:
            await self._send(shape.closing(index, finished), timings=finished.timings)
        else:
            self._whole[index] = await shape.whole(index, deltas, finished)

    async def _send(self, choice: Json, **more: object) -> None:
        await self._exchange.send(sse({**self._envelope, "choices": [choice], **more}))

    def _usage(self) -> Json:
        timings = [self._finished[index].timings for index in range(len(self._finished))]
        prompts = timings[:: self._options.choices()]
        prompt = sum(each.prompt_n + each.cache_n for each in prompts)
        completion = sum(each.predicted_n for each in timings)
        usage: Json = {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(each.cache_n for each in prompts)},
        }
        details = {
            count: sum(getattr(finished, count) for finished in self._finished.values())
            for count in _DETAILS
        }
        if self._options.prediction or details["reasoning_tokens"]:
            usage["completion_tokens_details"] = details
        return usage


def _last_event(error: RequestError) -> bytes:
    return sse(error_body(error))
