"""One request's events, from one head after another. This is also where its faults stop."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from typing import Self

import anyio
import structlog
from msgspec.structs import replace

from stagemesh.errors import RequestError, UsageError
from stagemesh.requests import Embed, Event, Finished, Reading, Request, Started
from stagemesh.runtime.answering.calls import timed
from stagemesh.runtime.answering.transcript import Delivered, Transcript
from stagemesh.runtime.faults import HeadLostError, request_failed, unavailable

MOST_HEADS = 3
"""A request that outlives this many heads without getting further may be what ends them."""

Open = Callable[[Request, Transcript, AsyncExitStack], Awaitable[AsyncIterator[Event]]]
"""Waits for a head, and puts the request to it. Closing the stack cancels the request there."""

log = structlog.get_logger()


class Relay:
    _events: AsyncIterator[Event]

    def __init__(
        self, request: Request, transcript: Transcript, open_at_head: Open, node: str, moves: bool
    ) -> None:
        """`moves` is false for another node's request. That node finds the next head itself."""
        self._request = request
        self._transcript = transcript
        self._open_at_head = open_at_head
        self._node = node
        self._moves = moves
        self._stack = AsyncExitStack()
        self._delivered = Delivered()
        self._whole = False
        self._moved = False
        self._losses = 0
        self._started = anyio.current_time()
        self._first_token: float | None = None

    async def __aenter__(self) -> Self:
        await self._open()
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        await self._leave(error)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        while True:
            try:
                event = await anext(self._events)
                news = self._delivered.news(event) if self._moves else event
            except StopAsyncIteration:
                raise
            except Exception as error:
                if self._whole and isinstance(error, HeadLostError):
                    raise StopAsyncIteration from None
                await self._survive(error)
                await self._open()
            else:
                if news:
                    return self._noted(news)

    async def _open(self) -> None:
        request = self._request
        if isinstance(request, Embed):
            request = replace(request, inputs=request.inputs[self._delivered.embeddings :])
        while True:
            try:
                self._events = await self._open_at_head(request, self._transcript, self._stack)
            except Exception as error:
                await self._survive(error)
            except BaseException as error:
                await self._leave(error)
                raise
            else:
                return

    async def _survive(self, error: Exception) -> None:
        """Returns if the request can go to another head."""
        await self._leave(error)
        if not isinstance(error, RequestError | UsageError):
            raise request_failed(error, self._request.id, self._node) from None
        if not (self._moves and isinstance(error, HeadLostError)):
            raise error
        self._losses += 1
        if self._losses >= MOST_HEADS:
            raise unavailable(f"{error} This request has now lost {MOST_HEADS} heads in a row.")
        self._delivered.start_over()
        self._moved, transcript = True, self._transcript
        if not (transcript.beginning or self._delivered.embeddings or self._delivered.tokens):
            transcript.weights = ""
        tokens = sum(len(step.tokens) for step in transcript.steps)
        log.info("request handed on", request=self._request.id, tokens=tokens, reason=str(error))

    async def _leave(self, error: BaseException | None) -> None:
        """End the request at its head, which is told how it ended."""
        if error is None:
            await self._stack.aclose()
            return
        with suppress(type(error)):
            await self._stack.__aexit__(type(error), error, error.__traceback__)

    def _noted(self, event: Event) -> Event:
        now = anyio.current_time()
        if isinstance(event, Started):
            self._started = now
        if isinstance(event, Started | Reading):
            return event
        self._losses, self._first_token = 0, self._first_token or now
        inputs = len(self._request.inputs) if isinstance(self._request, Embed) else None
        self._whole = isinstance(event, Finished) or self._delivered.embeddings == inputs
        if isinstance(event, Finished) and self._moved:  # the last head timed only its own part
            seconds = self._first_token - self._started, now - self._first_token
            return replace(event, timings=timed(event.timings, *seconds))
        return event
