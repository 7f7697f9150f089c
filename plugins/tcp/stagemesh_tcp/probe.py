"""Timing a bare connection on a thread, so that neither TLS nor a busy event loop is counted."""

import socket
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from statistics import median
from typing import TypeVar

import anyio
from anyio import to_thread

from stagemesh import MAX_MESSAGE, LinkError

HEADER = 4
FINISHED = (1 << 8 * HEADER) - 1
PIECE = 256 << 10

VOLLEY = 24
LEAST_TRIPS, MOST_SECONDS = 3, 0.4
PAUSE_SECONDS = 0.02
"""Between volleys, for whatever holds the processor or the interpreter to pass."""
QUICK_SECONDS = 0.001
"""A trip that has waited for the interpreter takes longer than this."""

T = TypeVar("T")


class SocketProbe:
    def __init__(self, bare: socket.socket) -> None:
        self._socket = bare

    async def trips(self) -> Sequence[float]:
        return await self._run(self._trips)

    async def burst(self, size: int) -> float:
        return await self._run(partial(self._burst, size))

    async def finish(self) -> None:
        await self._run(partial(self._socket.sendall, FINISHED.to_bytes(HEADER)))

    async def answer(self) -> None:
        await self._run(self._answer)

    async def aclose(self) -> None:
        self._socket.close()

    async def _run(self, work: Callable[[], T]) -> T:
        """If it is cancelled, the thread is woken and waited for: it is using the descriptor."""
        done = anyio.Event()

        async def wake() -> None:
            try:
                await done.wait()
            finally:
                if not done.is_set():
                    with suppress(OSError):
                        self._socket.shutdown(socket.SHUT_RDWR)

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(wake)
            try:
                return await to_thread.run_sync(work, limiter=anyio.CapacityLimiter(1))
            except OSError as error:
                reason = str(error)
            finally:
                done.set()
        await anyio.lowlevel.checkpoint_if_cancelled()
        raise LinkError(f"a link ended while it was being timed: {reason}")

    def _trips(self) -> list[float]:
        trips: list[float] = []
        end = time.perf_counter() + MOST_SECONDS
        while len(trips) < LEAST_TRIPS or time.perf_counter() < end:
            trips.append(self._burst(0))
            if len(trips) % VOLLEY == 0:
                if median(trips[-VOLLEY:]) < min(1.25 * min(trips), QUICK_SECONDS):
                    break
                time.sleep(PAUSE_SECONDS)
        return trips

    def _burst(self, size: int) -> float:
        first = size.to_bytes(HEADER) + bytes(size % PIECE)
        piece = bytes(PIECE if size >= PIECE else 0)
        start = time.perf_counter()
        self._socket.sendall(first)
        for _ in range(size // PIECE):
            self._socket.sendall(piece)
        self._read(memoryview(bytearray(1)))
        return time.perf_counter() - start

    def _answer(self) -> None:
        header, sink = memoryview(bytearray(HEADER)), memoryview(bytearray(PIECE))
        while (size := int.from_bytes(self._read(header))) != FINISHED:
            if size > MAX_MESSAGE:
                raise OSError(f"a burst of {size} bytes is over the limit")
            for left in range(size, 0, -PIECE):
                self._read(sink[:left])
            self._socket.sendall(b"!")

    def _read(self, buffer: memoryview) -> memoryview:
        left = buffer
        while left:
            if not (count := self._socket.recv_into(left)):
                raise OSError("the other end closed it")
            left = left[count:]
        return buffer
