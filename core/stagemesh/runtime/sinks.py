"""Hands measurements to sinks, each on a thread, so that none can slow a token."""

from collections import deque
from collections.abc import Sequence

import anyio
import structlog
from anyio import to_thread

from stagemesh.telemetry import Measurement, Sink, SinkSpec

BACKLOG = 10_000
BATCH_SECONDS = 0.25

log = structlog.get_logger()


class Sinks:
    def __init__(self, specs: Sequence[SinkSpec]) -> None:
        self._queues = [(s.name, s.create(), deque[Measurement](maxlen=BACKLOG)) for s in specs]

    def record(self, measurement: Measurement) -> None:
        for _, _, queue in self._queues:
            queue.append(measurement)

    async def run(self) -> None:
        async with anyio.create_task_group() as tasks:
            for entry in self._queues:
                tasks.start_soon(_feed, *entry)


async def _feed(name: str, sink: Sink, queue: deque[Measurement]) -> None:
    failing = False
    while True:
        await anyio.sleep(BATCH_SECONDS)
        if not (batch := list(queue)):
            continue
        queue.clear()
        if len(batch) == BACKLOG:
            log.warning("sink has fallen behind, and has lost measurements", sink=name)
        try:
            await to_thread.run_sync(sink.record, batch, abandon_on_cancel=True)
            failing = False
        except Exception as error:
            if not failing:
                log.warning("sink failed", sink=name, error=repr(error))
            failing = True
