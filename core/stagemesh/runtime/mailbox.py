"""Values that are kept until they are read, so that a slow reader holds up nobody."""

from collections import deque
from typing import Generic, Self, TypeVar

from anyio.lowlevel import checkpoint

from stagemesh.runtime.wakeup import Wakeup

T = TypeVar("T")


class Mailbox(Generic[T]):
    """Unlike anyio's memory streams, it can end with an error."""

    def __init__(self) -> None:
        self._values = deque[T]()
        self._arrival = Wakeup()
        self._closed = False
        self._error: Exception | None = None

    def put(self, value: T) -> None:
        self._values.append(value)
        self._arrival.notify()

    def close(self, error: Exception | None = None) -> None:
        """The reader gets the error after the values. Only the first call counts."""
        if not self._closed:
            self._closed, self._error = True, error
            self._arrival.notify()

    def clear(self) -> None:
        """An error's frames refer to its mailbox, and would keep both until they are collected."""
        self._values.clear()
        self._error = None

    async def wait(self) -> None:
        """Until there is a value or an end. Raises the error, if that is next."""
        await (checkpoint() if self._values or self._closed else self._arrival.wait())
        if self._error and not self._values:
            raise self._error

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        await self.wait()
        if not self._values:
            raise StopAsyncIteration
        return self._values.popleft()
