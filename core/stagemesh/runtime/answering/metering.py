"""Holds a call to its caller's limits, and counts its tokens."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import anyio
from msgspec.structs import replace

from stagemesh.callers import Caller
from stagemesh.errors import RequestError
from stagemesh.requests import Embedding, Event, Finished, Generate, Request, Started, Tokenize
from stagemesh.runtime.accounts.book import Book, Tab
from stagemesh.runtime.answering.relay import Emit
from stagemesh.runtime.answering.transcript import Transcript


def as_asked_by(caller: Caller, request: Request) -> Request:
    """Editors send a `keep_alive` with every question, so only the operator's is heeded."""
    keep_alive = request.keep_alive if caller.operator else None
    return replace(request, caller=caller.id, caller_name=caller.name, keep_alive=keep_alive)


class Meter:
    """A request that is alone always gets to its end, which its key's tokens may bring forward."""

    def __init__(
        self,
        book: Book,
        tab: Tab,
        request: Request,
        transcript: Transcript,
        check: Callable[[Caller], None],
    ) -> None:
        self.request = request
        """What may be asked of a head."""
        self._book = book
        self._tab = tab
        self._transcript = transcript
        self._check = check
        self._steps = 0
        self._tokens = 0
        if (left := self._left()) is not None and isinstance(request, Generate):
            left = max(left, sum(len(step.tokens) for step in transcript.steps) + 1)
            if request.max_tokens is None or request.max_tokens > left:
                self.request = replace(request, max_tokens=left)

    def passing_on(self, emit: Emit) -> Emit:
        def counted(event: Event) -> None:
            self._count(event)
            emit(event)

        return counted

    def waive(self) -> None:
        """Another node is to count the whole request."""
        self._tab.waived = True

    def _count(self, event: Event) -> None:
        """Raises if the caller's key has been revoked, or its other requests have had the rest."""
        tab, request = self._tab, self.request
        if isinstance(event, Finished):  # a stop string may have cut the last step short
            self.catch_up()
            self._add(event.timings.predicted_n - self._tokens)
            return
        self._check(tab.caller)
        self._left()
        if isinstance(event, Started) and isinstance(request, Generate):
            tab.counts = True
            if not any(request.prompt is each for each in tab.prompts):
                tab.prompts.append(request.prompt)
                tab.prompt_tokens += event.prompt_tokens
        elif isinstance(event, Embedding):
            tab.counts = True
            tab.prompt_tokens += event.tokens
        self.catch_up()

    def catch_up(self) -> None:
        steps = self._transcript.steps
        self._add(sum(len(step.tokens) for step in steps[self._steps :]))
        self._steps = len(steps)

    def _add(self, tokens: int) -> None:
        self._tokens += tokens
        self._tab.completion_tokens += tokens

    def _left(self) -> int | None:
        """Of the day's tokens, after all other requests'."""
        book, tab, caller = self._book, self._tab, self._tab.caller
        if not (limit := caller.limits.tokens_per_day) or isinstance(self.request, Tokenize):
            return None
        if (left := limit - book.tokens_today(caller.account) + tab.tokens) > 0:
            return left
        raise RequestError(
            f"{caller.name} has used its {limit:,} tokens for today. There are more at 00:00 UTC.",
            status=429,
            code="insufficient_quota",
            retry_after=book.seconds_left_today(),
        )


class Meters:
    def __init__(self, book: Book, check: Callable[[Caller], None]) -> None:
        """`check` raises for a caller who may no longer ask."""
        self._book = book
        self._check = check

    @contextmanager
    def open(
        self, caller: Caller, request: Request, transcript: Transcript, ticket: object
    ) -> Iterator[Meter]:
        """Calls with one `ticket` are one request. It counts unless it is refused."""
        book, tab = self._book, self._book.open(caller, ticket)
        try:
            self._check(caller)
            most = caller.limits.parallel
            # A head that was lost in mid-answer may still seem to hold this very request.
            active = (
                len(book.tabs[caller.account]) if transcript.steps else book.active(caller.account)
            )
            if most and tab.calls == 1 and active > most:
                message = f"{caller.name} has its limit of requests at once, {most}. Try again."
                raise RequestError(message, status=429, code="rate_limit_exceeded", retry_after=1)
            meter = Meter(book, tab, request, transcript, self._check)
            try:
                yield meter
            finally:
                meter.catch_up()
        except anyio.get_cancelled_exc_class():
            tab.counts |= not isinstance(request, Tokenize)
            raise
        finally:
            book.close(caller, ticket)
