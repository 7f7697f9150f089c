"""A request's events, on their way from one head after another to a reader who may be slow."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

import anyio
import structlog
from anyio.abc import TaskGroup
from msgspec.structs import replace

from stagemesh.errors import RequestError, UsageError
from stagemesh.requests import Embed, Event, Finished, Reading, Request, Started
from stagemesh.runtime.answering.calls import timed
from stagemesh.runtime.answering.transcript import Delivered, Transcript
from stagemesh.runtime.faults import HeadLostError, request_failed, unavailable
from stagemesh.runtime.mailbox import Mailbox

MOST_HEADS = 3
"""A request that outlives this many heads without getting further may be what ends them."""

Emit = Callable[[Event], None]

log = structlog.get_logger()


@asynccontextmanager
async def detached(
    tasks: TaskGroup, work: Callable[[Emit], Awaitable[None]], request: str, node: str
) -> AsyncIterator[AsyncIterator[Event]]:
    """The work runs ahead of its reader, who so holds no model. Leaving the block cancels it.

    This is where a request's faults stop. One that precedes every event is raised on entering.
    """
    events, scope, ended = Mailbox[Event](), anyio.CancelScope(), anyio.Event()

    async def run() -> None:
        try:
            with scope:
                await work(events.put)
            events.close()
        except (RequestError, UsageError) as error:
            events.close(error)
        except Exception as error:
            events.close(request_failed(error, request, node))
        finally:
            events.close(unavailable(f"{node} is stopping."))
            ended.set()

    tasks.start_soon(run)
    try:
        await events.wait()
        yield events
    finally:
        scope.cancel()
        with anyio.CancelScope(shield=True):
            await ended.wait()
        events.clear()


class Relay:
    """Makes one answer of what several heads tell."""

    def __init__(self, request: Request, transcript: Transcript, emit: Emit) -> None:
        self.transcript = transcript
        self.is_whole = False
        self._request = request
        self._emit = emit
        self._delivered = Delivered()
        self._moved = False
        self._losses = 0
        self._started = anyio.current_time()
        self._first_token: float | None = None

    def rest(self, model: str) -> Request:
        """What to ask of the next head."""
        request = replace(self._request, model=model)
        if isinstance(request, Embed):
            return replace(request, inputs=request.inputs[self._delivered.embeddings :])
        return request

    def pass_on(self, told: Event) -> None:
        if not (event := self._delivered.news(told)):
            return
        now = anyio.current_time()
        if isinstance(event, Started):
            self._started = now
        elif not isinstance(event, Reading):
            self._losses, self._first_token = 0, self._first_token or now
            inputs = len(self._request.inputs) if isinstance(self._request, Embed) else None
            self.is_whole = isinstance(event, Finished) or self._delivered.embeddings == inputs
            if isinstance(event, Finished) and self._moved:  # the last head timed only its part
                seconds = self._first_token - self._started, now - self._first_token
                timings = timed(event.timings, self.transcript.steps, *seconds)
                event = replace(event, timings=timings)
        self._emit(event)

    def hand_on(self, error: HeadLostError) -> None:
        """Returns if the request can go to another head."""
        self._losses += 1
        if self._losses >= MOST_HEADS:
            raise unavailable(f"{error} This request has now lost {MOST_HEADS} heads in a row.")
        self._delivered.start_over()
        self._moved, transcript = True, self.transcript
        if not (transcript.beginning or self._delivered.embeddings or self._delivered.tokens):
            transcript.weights = None
        tokens = sum(len(step.tokens) for step in transcript.steps)
        log.info("request handed on", request=self._request.id, tokens=tokens, reason=str(error))
