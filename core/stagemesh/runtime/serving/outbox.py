"""A job's steps, between the pipeline and the request that reads them."""

from collections import deque
from typing import Self

from anyio.lowlevel import checkpoint

from stagemesh.decoding.steps import Step
from stagemesh.errors import RequestError
from stagemesh.runtime.wakeup import Wakeup


class Outbox:
    """Steps are kept until they are read, so a slow reader holds up nobody."""

    def __init__(self) -> None:
        self._results: deque[Step | RequestError] = deque()
        self._arrival = Wakeup()
        self._finished = False
        self._tokens = 0
        self._first = self._last = 0.0

    @property
    def speed(self) -> float:
        """Tokens a second, as `Timings` has it: the first token came with the prompt."""
        return (self._tokens - 1) / (self._last - self._first) if self._last > self._first else 0.0

    def put(self, result: Step | RequestError, now: float = 0.0) -> None:
        if isinstance(result, Step) and result.tokens:
            self._first, self._last = self._first if self._tokens else now, now
            self._tokens += len(result.tokens)
        self._results.append(result)
        self._arrival.notify()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Step:
        if self._finished:
            raise StopAsyncIteration
        await (checkpoint() if self._results else self._arrival.wait())
        result = self._results.popleft()
        if isinstance(result, RequestError):
            raise result
        self._finished = result.finish is not None
        return result
