"""A simulated slow link: a relay on loopback that delays bytes, and may limit their rate."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial

import anyio
from anyio.abc import ByteStream, SocketAttribute, TaskStatus
from anyio.from_thread import start_blocking_portal

from stagemesh.cli.trial.node import LOOPBACK

CHUNKS_IN_FLIGHT = 1024


@contextmanager
def slow_link(target: int, rtt_ms: float, mbit: float = math.inf) -> Iterator[int]:
    """A port that leads to the port `target`. Each connection has `mbit` in each direction."""
    with start_blocking_portal() as portal:
        relay, port = portal.start_task(partial(_listen, target, rtt_ms / 2000, mbit * 1e6 / 8))
        try:
            yield port
        finally:
            relay.cancel()


async def _listen(
    target: int, seconds: float, rate: float, *, task_status: TaskStatus[int]
) -> None:
    async def relay(near: ByteStream) -> None:
        async with near:
            with suppress(OSError):
                far = await anyio.connect_tcp(LOOPBACK, target)
                async with far, anyio.create_task_group() as tasks:
                    tasks.start_soon(delay, near, far, seconds, rate)
                    tasks.start_soon(delay, far, near, seconds, rate)

    async with await anyio.create_tcp_listener(local_host=LOOPBACK) as listener:
        task_status.started(listener.extra(SocketAttribute.local_port))
        await listener.serve(relay)


async def delay(
    source: ByteStream, sink: ByteStream, seconds: float, rate: float = math.inf
) -> None:
    """Reading goes on while earlier bytes wait, so their delays overlap as on a real wire."""
    enter, leave = anyio.create_memory_object_stream[tuple[float, bytes]](CHUNKS_IN_FLIGHT)

    async def read() -> None:
        free = 0.0  # when the wire has taken the last byte, at `rate` of them a second
        with enter, suppress(anyio.BrokenResourceError):
            async for data in source:
                free = max(free, anyio.current_time()) + len(data) / rate
                await enter.send((free + seconds, data))

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(read)
        with leave, suppress(anyio.BrokenResourceError, OSError):
            async for due, data in leave:
                await anyio.sleep_until(due)
                await sink.send(data)
            await sink.send_eof()
        tasks.cancel_scope.cancel()
