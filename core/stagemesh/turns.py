"""Callers take turns at the work that comes before a model's queue, such as reading JSON."""

from collections import Counter, deque
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from contextvars import ContextVar

import anyio
from anyio.lowlevel import RunVar, checkpoint, checkpoint_if_cancelled

from stagemesh.fairness import RecentWork

PASSES = 12
"""Of the event loop, before each turn. They let it accept and answer a connection."""

current_caller = ContextVar("caller", default="")


@contextmanager
def on_behalf_of(caller: str) -> Iterator[None]:
    """The turns that this task takes in the block are that caller's."""
    token = current_caller.set(caller)
    try:
        yield
    finally:
        current_caller.reset(token)


class Lane:
    """A semaphore that callers share fairly. It knows whose request the current task serves."""

    def __init__(self, places: int) -> None:
        self._places = places
        self._held = Counter[str]()
        self._waiting: dict[str, deque[anyio.Event]] = {}
        """The caller that has gone longest without a turn comes first."""
        self._work = RecentWork()

    @asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        """A free place goes to the caller that holds the fewest, and then that has had least."""
        await checkpoint_if_cancelled()
        caller, called, start = current_caller.get(), anyio.Event(), None
        self._waiting.setdefault(caller, deque()).append(called)
        self._call_next()
        try:
            if not called.is_set():
                await called.wait()
            start = anyio.current_time()
            yield
        finally:
            line = self._waiting.pop(caller, deque())
            if called.is_set():
                self._held -= Counter([caller])
                self._work.add(caller, 0 if start is None else anyio.current_time() - start)
            else:
                line.remove(called)
            if line:
                self._waiting[caller] = line
            self._call_next()

    def _call_next(self) -> None:
        if self._waiting and self._held.total() < self._places:
            caller = min(self._waiting, key=lambda each: (self._held[each], self._work[each]))
            self._held[caller] += 1
            self._waiting[caller].popleft().set()
            if not self._waiting[caller]:
                del self._waiting[caller]


_reading = RunVar[Lane]("turns")


async def take_turn(size: int = 1) -> None:
    """For work on `size` bytes on the event loop. The turn lasts until the task next waits."""
    if not size:
        return
    if not (lane := _reading.get(None)):
        _reading.set(lane := Lane(1))
    async with lane.turn():
        for _ in range(PASSES):
            await checkpoint()
