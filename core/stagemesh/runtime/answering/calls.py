"""Runs a request at its model's head: a job for the scheduler, and its steps as events."""

import secrets
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, aclosing, asynccontextmanager

import anyio
import structlog
from msgspec.structs import replace

from stagemesh.decoding.answer import Answer
from stagemesh.decoding.prediction import Prediction
from stagemesh.decoding.steps import Job, Step
from stagemesh.errors import RequestError
from stagemesh.requests import (
    Chat,
    Describe,
    Description,
    Embed,
    Embedding,
    Event,
    Finished,
    Generate,
    Reading,
    Request,
    Sampling,
    Started,
    Timings,
    Tokenize,
    Tokens,
)
from stagemesh.runtime.answering import encoding, history, prompting
from stagemesh.runtime.answering.limits import check_request
from stagemesh.runtime.answering.mending import defaults_of, sampling_of, with_whole_calls
from stagemesh.runtime.answering.transcript import Beginning, Transcript
from stagemesh.runtime.faults import unavailable
from stagemesh.runtime.models.served import Served
from stagemesh.runtime.serving.outbox import Outbox
from stagemesh.telemetry import Measurement, RequestEnded
from stagemesh.turns import on_behalf_of

log = structlog.get_logger()


@asynccontextmanager
async def call(
    served: Served,
    request: Request,
    record: Callable[[Measurement], None],
    transcript: Transcript | None = None,
) -> AsyncIterator[AsyncIterator[Event]]:
    """`Mesh.call`, for a model whose head is this node. It goes on from `transcript`."""
    running = _Call(served, request)
    try:
        async with AsyncExitStack() as stack:
            stack.enter_context(on_behalf_of(request.caller))
            encoding.check_purpose(request, served)
            await check_request(request, served.tokenizer.size)
            if not isinstance(request, Embed) and isinstance(request.prompt, Chat):
                request = replace(request, prompt=with_whole_calls(request.prompt))
            if isinstance(request, Generate):
                events = await running.generate(request, transcript or Transcript(), stack)
            elif isinstance(request, Embed):
                events = await running.embed(request, stack)
            elif isinstance(request, Describe):
                events = running.describe(request)
            else:
                events = running.tokenize(request)
            yield await stack.enter_async_context(aclosing(events))
    except Exception as error:
        running.outcome = error.code if isinstance(error, RequestError) else "internal_error"
        raise
    finally:
        record(running.end())


def timed(counts: Timings, steps: Sequence[Step], reading: float, writing: float) -> Timings:
    """With these seconds for the prompt and for the answer."""
    with_prompt = len(steps[0].tokens) if steps else 1  # a draft may have ridden in its frame
    return replace(
        counts,
        prompt_ms=reading * 1000,
        prompt_per_second=counts.prompt_n / reading if reading else 0.0,
        predicted_ms=writing * 1000,
        predicted_per_second=max(counts.predicted_n - with_prompt, 0) / writing if writing else 0.0,
    )


async def _all_steps(
    known: list[Step], coming: AsyncIterator[Step] | None
) -> AsyncGenerator[Step, None]:
    """Those of earlier heads, and then this one's, which are added to them."""
    for step in known:
        yield step
        await anyio.lowlevel.checkpoint()
    while coming and (new := await anext(coming, None)):
        new = replace(new, cached=known[0].cached) if known else new
        if new.tokens:
            known.append(new)
        yield new


class _Call:
    """Jobs are entered on `call`'s stack, so that the task that leaves the block cancels them."""

    def __init__(self, served: Served, request: Request) -> None:
        self._served = served
        self._request = request
        self._unix_start = time.time()
        self._start = anyio.current_time()
        self._first_token: float | None = None
        self._timings: Timings | None = None
        self._jobs: list[Outbox] = []
        self._prompt_tokens = 0
        self._answer_tokens = 0
        self.outcome = "cancelled"

    @asynccontextmanager
    async def _run(self, job: Job) -> AsyncIterator[AsyncIterator[Step]]:
        async with self._served.run(job) as steps:
            self._jobs.append(steps)
            yield steps

    async def generate(
        self, request: Generate, transcript: Transcript, stack: AsyncExitStack
    ) -> AsyncGenerator[Event, None]:
        served, tokenizer = self._served, self._served.tokenizer
        begun = transcript.beginning
        sampling = begun.sampling if begun else sampling_of(request, served)
        adapters = await served.adapters.mix(request)
        alias = "" if request.reuse else secrets.token_hex(8)
        prompt, tokens, tiles, dropped = await stack.enter_async_context(
            history.fitted(served, request, sampling, alias or request.caller, transcript)
        )
        admitted = bool(transcript.beginning and transcript.steps)  # a client's has no beginning
        if not transcript.beginning:
            starts = tuple(tile.start for tile in tiles)
            transcript.beginning = Beginning(tuple(tokens), sampling, starts, dropped, adapters)
        if adapters != transcript.beginning.adapters:
            raise unavailable("The model's head was lost, and the next has other adapters.")
        if len(starts := transcript.beginning.tiles) != len(tiles):
            raise unavailable("The model's head was lost, and the next reads images differently.")
        room = served.context - len(transcript.beginning.prompt)
        job = Job(
            prompt=transcript.beginning.prompt,
            answered=[token for step in transcript.steps for token in step.tokens],
            admitted=admitted,
            max_tokens=room if request.max_tokens is None else min(request.max_tokens or 1, room),
            sampling=transcript.beginning.sampling,
            constraint=prompt.constraint,
            adapters=adapters,
            ends=frozenset() if sampling.ignore_eos else tokenizer.ends,
            caller=request.caller,
            alias=alias,
            reuse=request.reuse,
            request=request.id,
            progress=request.progress,
            brief=await prompting.brief(served, request, transcript.beginning),
            tiles=[replace(tile, start=at) for tile, at in zip(tiles, starts, strict=True)],
        )
        steps = None
        if not (transcript.steps and transcript.steps[-1].finish):
            if len(job.answered) >= job.max_tokens:
                raise unavailable(
                    "The model's head was lost, and the next has too short a context."
                )
            steps = await stack.enter_async_context(self._run(job))
        told = await stack.enter_async_context(aclosing(_all_steps(transcript.steps, steps)))
        return self._answer(told, Answer(tokenizer, prompt, request.stop), job, request, transcript)

    async def _answer(
        self,
        steps: AsyncIterator[Step],
        answer: Answer,
        job: Job,
        request: Generate,
        transcript: Transcript,
    ) -> AsyncGenerator[Event, None]:
        queued = anyio.current_time()
        prediction = Prediction(job.brief.prediction)
        self._prompt_tokens = len(job.prompt)
        yield Started(self._served.id, len(job.prompt))
        async for step in steps:
            if self._first_token is None:
                now, total = anyio.current_time(), len(job.prompt)
                if job.progress:
                    read, ms = step.read or total, round(1000 * (now - queued))
                    yield Reading(total=total, cache=step.cached, processed=read, time_ms=ms)
                if not step.tokens:
                    continue
                self._first_token = now
            if request.max_tokens == 0:  # its one token only showed that the prompt is in the cache
                step = replace(step, tokens=(), finish="length")
            told, delta = answer.tokens, await answer.add(step)
            self._answer_tokens = answer.tokens
            prediction.extend(step.tokens[: answer.tokens - told])
            if answer.reason:
                self.outcome = answer.reason
                counts = self._counts(answer, len(job.prompt) - step.cached, step.cached)
                seconds = self._first_token - queued, anyio.current_time() - self._first_token
                self._timings = timings = timed(counts, transcript.steps, *seconds)
            if delta.text or delta.reasoning or delta.calls or delta.logprobs:
                yield delta
            if answer.reason:
                ending = Finished(
                    reason=answer.reason,
                    stop=answer.stop,
                    timings=timings,
                    accepted_prediction_tokens=prediction.accepted,
                    rejected_prediction_tokens=prediction.rejected,
                    reasoning_tokens=answer.reasoning_tokens(),
                )
                yield history.noted(ending, request, job, transcript)
                return
        raise RequestError("The model stopped in mid-answer.", status=503, code="unavailable")

    def _counts(self, answer: Answer, computed: int, cached: int) -> Timings:
        return Timings(
            prompt_n=computed,
            prompt_ms=0,
            prompt_per_second=0,
            predicted_n=answer.tokens,
            predicted_ms=0,
            predicted_per_second=0,
            cache_n=cached,
            draft_n=answer.drafted,
            draft_n_accepted=answer.accepted,
            speculative_strategy=self._served.strategy,
        )

    async def embed(self, request: Embed, stack: AsyncExitStack) -> AsyncGenerator[Event, None]:
        inputs = await encoding.tokens_of(request, self._served)
        jobs = await stack.enter_async_context(AsyncExitStack())
        return self._to_the_end(encoding.embeddings(inputs, request, self._served, self._run, jobs))

    async def _to_the_end(self, events: AsyncGenerator[Event, None]) -> AsyncGenerator[Event, None]:
        async with aclosing(events):
            async for event in events:
                self._prompt_tokens += event.tokens if isinstance(event, Embedding) else 0
                yield event
        self.outcome = "stop"

    async def tokenize(self, request: Tokenize) -> AsyncGenerator[Event, None]:
        tokenizer = self._served.tokenizer
        tokens: Sequence[int]
        if isinstance(request.prompt, Chat):
            preparing = prompting.prepared(self._served, request.prompt, Sampling(), request.caller)
            async with preparing as (_, tokens, _):
                pass
        elif isinstance(request.prompt, str):
            tokens = await tokenizer.encode(
                request.prompt, add_special=request.add_special, parse_special=request.parse_special
            )
        else:
            tokens = request.prompt
        self.outcome = "stop"
        step = max(request.per_event or len(tokens), 1)
        for start in range(0, max(len(tokens), 1), step):
            part = tuple(tokens[start : start + step])
            yield Tokens(part, tuple(map(tokenizer.piece, part)))
            await anyio.lowlevel.checkpoint()

    async def describe(self, request: Describe) -> AsyncGenerator[Event, None]:
        served, tokenizer = self._served, self._served.tokenizer
        text = await tokenizer.render(request.prompt) if isinstance(request.prompt, Chat) else ""
        self.outcome = "stop"
        yield Description(
            model=served.id,
            context=served.context,
            sampling=Sampling(**defaults_of(served)),
            template=tokenizer.template,
            bos=tokenizer.bos,
            eos=tokenizer.eos,
            prompt=text,
            adapters=tuple(each.bare() for each in (*served.settings.lora, *request.adapters)),
        )

    def end(self) -> RequestEnded:
        ended = RequestEnded(
            model=self._served.id,
            request=self._request.id,
            start=self._unix_start,
            seconds=anyio.current_time() - self._start,
            outcome=self.outcome,
            queue_seconds=sum(job.queue_seconds for job in self._jobs) if self._jobs else None,
            first_token_seconds=(
                None if self._first_token is None else self._first_token - self._start
            ),
            timings=self._timings,
        )
        speed = self._timings and {
            "tokens_per_second": round(self._timings.predicted_per_second, 1)
        }
        waits = {
            "queue_seconds": ended.queue_seconds,
            "first_token_seconds": ended.first_token_seconds,
        }
        log.info(
            "request ended",
            request=ended.request,
            key=self._request.caller_name,
            model=ended.model,
            outcome=ended.outcome,
            seconds=round(ended.seconds, 3),
            **{name: round(wait, 3) for name, wait in waits.items() if wait is not None},
            prompt_tokens=self._prompt_tokens,
            answer_tokens=self._answer_tokens,
            **(speed or {}),
        )
        return ended
