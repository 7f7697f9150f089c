"""Runs a request at its model's head: text to tokens, a job for the scheduler, and back."""

import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, aclosing, asynccontextmanager

import anyio
import structlog
from msgspec.structs import replace

from stagemesh.decoding.answer import Answer
from stagemesh.decoding.prediction import Prediction
from stagemesh.decoding.steps import Job, Step
from stagemesh.decoding.tiles import Placed
from stagemesh.errors import RequestError
from stagemesh.proposer import Brief
from stagemesh.requests import (
    Chat,
    Embed,
    Event,
    Finished,
    Generate,
    Infill,
    Reading,
    Request,
    Sampling,
    Started,
    Timings,
    Tokenize,
    Tokens,
)
from stagemesh.runtime.answering import encoding, images
from stagemesh.runtime.answering.limits import check_request
from stagemesh.runtime.answering.mending import sampling_of, with_whole_calls
from stagemesh.runtime.answering.transcript import Beginning, Transcript
from stagemesh.runtime.faults import unavailable
from stagemesh.runtime.models.served import Served
from stagemesh.telemetry import Measurement, RequestEnded
from stagemesh.tokenizer import Prompt

log = structlog.get_logger()

_SAMPLE_CHARACTERS = 250_000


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
        encoding.check_purpose(request, served)
        check_request(request, served.tokenizer.size)
        if not isinstance(request, Embed) and isinstance(request.prompt, Chat):
            request = replace(request, prompt=with_whole_calls(request.prompt))
        async with AsyncExitStack() as stack:
            if isinstance(request, Generate):
                events = await running.generate(request, transcript or Transcript(), stack)
            elif isinstance(request, Embed):
                events = await running.embed(request, stack)
            else:
                events = running.tokenize(request)
            yield await stack.enter_async_context(aclosing(events))
    except Exception as error:
        running.outcome = error.code if isinstance(error, RequestError) else "internal_error"
        raise
    finally:
        record(running.end())


def timed(counts: Timings, reading: float, writing: float) -> Timings:
    """With these seconds for the prompt and for the answer."""
    return replace(
        counts,
        prompt_ms=reading * 1000,
        prompt_per_second=counts.prompt_n / reading if reading else 0.0,
        predicted_ms=writing * 1000,
        # The first token came with the prompt.
        predicted_per_second=(counts.predicted_n - 1) / writing if writing else 0.0,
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
        self.outcome = "cancelled"

    async def generate(
        self, request: Generate, transcript: Transcript, stack: AsyncExitStack
    ) -> AsyncGenerator[Event, None]:
        tokenizer = self._served.tokenizer
        sampling = sampling_of(request, self._served)
        param = "messages" if isinstance(request.prompt, Chat) else "prompt"
        given = await self._around(request.prompt, request.infill, param)
        prompt, tokens, tiles = await self._prepare(given, sampling)
        if not transcript.beginning:
            self._check_length(tokens, param)
            transcript.beginning = Beginning(tuple(tokens), sampling, tuple(t.start for t in tiles))
        if len(starts := transcript.beginning.tiles) != len(tiles):
            raise unavailable("The model's head was lost, and the next reads images differently.")
        room = self._served.context - len(transcript.beginning.prompt)
        job = Job(
            prompt=transcript.beginning.prompt,
            answered=[token for step in transcript.steps for token in step.tokens],
            max_tokens=min(request.max_tokens or room, room),
            sampling=transcript.beginning.sampling,
            constraint=prompt.constraint,
            ends=frozenset() if sampling.ignore_eos else tokenizer.ends,
            caller=request.caller,
            request=request.id,
            progress=request.progress,
            brief=await self._brief(request, transcript.beginning),
            tiles=[replace(tile, start=at) for tile, at in zip(tiles, starts, strict=True)],
        )
        steps = None
        if not (transcript.steps and transcript.steps[-1].finish):
            if len(job.answered) >= job.max_tokens:
                raise unavailable(
                    "The model's head was lost, and the next has too short a context."
                )
            steps = await stack.enter_async_context(self._served.run(job))
        told = await stack.enter_async_context(aclosing(_all_steps(transcript.steps, steps)))
        return self._answer(told, Answer(tokenizer, prompt, request.stop), job)

    async def _prepare(
        self, given: Chat | str | Sequence[int], sampling: Sampling
    ) -> tuple[Prompt, Sequence[int], Sequence[Placed]]:
        """The prompt, its tokens once its images have been spread over them, and their tiles."""
        tokenizer = self._served.tokenizer
        if isinstance(given, Chat) and any(message.images for message in given.messages):
            if projecting := self._served.projecting:
                laid_out = await images.lay_out(given, self._request.caller, projecting)
                prompt = await tokenizer.prepare(given, sampling)
                *_, space = await tokenizer.encode(" ")
                return prompt, *images.spread(prompt.tokens, laid_out, space)
            given = images.without_images(given, self._served.id)
        prompt = await tokenizer.prepare(given, sampling)
        return prompt, prompt.tokens, ()

    async def _brief(self, request: Generate, beginning: Beginning) -> Brief:
        chat = request.prompt if isinstance(request.prompt, Chat) else Chat(messages=())
        await self._refuse_if_huge(request.prediction, "prediction")
        predicted = (
            await self._served.tokenizer.encode(request.prediction) if request.prediction else ()
        )
        return Brief(
            prompt_length=len(beginning.prompt),
            sampling=beginning.sampling,
            tools=chat.tools,
            schema=chat.schema,
            prediction=predicted,
        )

    async def _around(
        self, prompt: Chat | str | Sequence[int], infill: Infill | None, param: str
    ) -> Chat | str | Sequence[int]:
        """The prompt, with the text around its gap if it has one."""
        await self._refuse_if_huge(prompt, param)
        if infill is None:
            return prompt
        fill = getattr(self._served.tokenizer, "infill", None)
        if fill is None or not isinstance(prompt, str):
            message = "A suffix needs a text prompt, and a model that can fill in the middle."
            raise RequestError(message, code="unsupported_parameter", param="suffix")
        tokens: Sequence[int] = await fill(prompt, infill)
        return tokens

    async def _answer(
        self, steps: AsyncIterator[Step], answer: Answer, job: Job
    ) -> AsyncGenerator[Event, None]:
        queued = anyio.current_time()
        prediction = Prediction(job.brief.prediction)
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
            told, delta = answer.tokens, await answer.add(step)
            prediction.extend(step.tokens[: answer.tokens - told])
            if answer.reason:
                self.outcome = answer.reason
                self._timings = timings = self._time(
                    answer, len(job.prompt) - step.cached, step.cached, queued, self._first_token
                )
            if delta.text or delta.reasoning or delta.calls or delta.logprobs:
                yield delta
            if answer.reason:
                yield Finished(
                    reason=answer.reason,
                    stop=answer.stop,
                    timings=timings,
                    accepted_prediction_tokens=prediction.accepted,
                    rejected_prediction_tokens=prediction.rejected,
                )
                return
        raise RequestError("The model stopped in mid-answer.", status=503, code="unavailable")

    def _time(
        self, answer: Answer, computed: int, cached: int, queued: float, first_token: float
    ) -> Timings:
        counts = Timings(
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
        return timed(counts, first_token - queued, anyio.current_time() - first_token)

    async def embed(self, request: Embed, stack: AsyncExitStack) -> AsyncGenerator[Event, None]:
        inputs = await encoding.tokens_of(request, self._served)
        jobs = await stack.enter_async_context(AsyncExitStack())
        return self._to_the_end(encoding.embeddings(inputs, request, self._served, jobs))

    async def _to_the_end(self, events: AsyncGenerator[Event, None]) -> AsyncGenerator[Event, None]:
        async with aclosing(events):
            async for event in events:
                yield event
        self.outcome = "stop"

    async def tokenize(self, request: Tokenize) -> AsyncGenerator[Event, None]:
        tokenizer = self._served.tokenizer
        tokens: Sequence[int]
        if isinstance(request.prompt, Chat):
            _, tokens, _ = await self._prepare(request.prompt, Sampling())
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

    def _check_length(self, tokens: Sequence[int], param: str) -> None:
        if not tokens:
            raise RequestError(f"{param} is empty.", param=param)
        if len(tokens) >= self._served.context:
            raise self._too_long(len(tokens), param)

    async def _refuse_if_huge(self, prompt: Chat | str | Sequence[int], param: str) -> None:
        """Megabytes take seconds to tokenize, and their start is enough to tell."""
        if isinstance(prompt, Chat):
            prompt = "".join(message.content for message in prompt.messages)
        size = max(_SAMPLE_CHARACTERS, 8 * self._served.context)
        if isinstance(prompt, str) and len(prompt) > 2 * size:
            sample = await self._served.tokenizer.encode(prompt[:size], parse_special=True)
            if len(sample) > self._served.context:
                raise self._too_long(len(sample) * len(prompt) // size, param, ", at an estimate")

    def _too_long(self, tokens: int, param: str, how: str = "") -> RequestError:
        # Agents look for these words of OpenAI's and Anthropic's, and then shorten the history.
        most = min(self._served.context, tokens - 1)  # a prompt that fills it leaves no answer
        return RequestError(
            f"This model's maximum context length is {self._served.context} tokens, and the "
            f"prompt is too long: {tokens} tokens > {most} maximum{how}. "
            "Shorten it, or raise --ctx-size.",
            code="context_length_exceeded",
            param=param,
        )

    def end(self) -> RequestEnded:
        ended = RequestEnded(
            model=self._served.id,
            request=self._request.id,
            start=self._unix_start,
            seconds=anyio.current_time() - self._start,
            outcome=self.outcome,
            first_token_seconds=(
                None if self._first_token is None else self._first_token - self._start
            ),
            timings=self._timings,
        )
        counts = self._timings and {
            "prompt_tokens": self._timings.prompt_n + self._timings.cache_n,
            "answer_tokens": self._timings.predicted_n,
            "tokens_per_second": round(self._timings.predicted_per_second, 1),
        }
        log.info(
            "request ended",
            request=ended.request,
            model=ended.model,
            outcome=ended.outcome,
            seconds=round(ended.seconds, 3),
            **(counts or {}),
        )
        return ended
