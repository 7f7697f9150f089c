"""Turns the frames that have come back into measurements."""

import time
from collections.abc import Callable, Sequence

import anyio

from stagemesh.decoding.frames import Visit
from stagemesh.decoding.scheduler import Flight
from stagemesh.telemetry import FrameTraced, Measurement, StageSpan

BATCH_SECONDS = 0.2


class Tracer:
    """It works in batches: just after a frame the CPU's caches are cold, and the next one waits."""

    def __init__(self, model: str, record: Callable[[Measurement], None]) -> None:
        self._model = model
        self._names: Sequence[str] = ()
        self._record = record
        self._landed: list[tuple[Flight, Sequence[Visit], float, int]] = []

    def use(self, names: Sequence[str]) -> None:
        """The stages' nodes, from now on."""
        self.flush()
        self._names = names

    def add(self, flight: Flight, visits: Sequence[Visit], now: float, committed: int) -> None:
        self._landed.append((flight, visits, now - flight.sent, committed))
        if now - self._landed[0][0].sent > BATCH_SECONDS:
            self.flush()

    def flush(self) -> None:
        to_unix = time.time() - anyio.current_time()
        for flight, visits, seconds, committed in self._landed:
            prompt = any(len(w.tokens) > w.outputs for _, w in flight.windows)
            traced = FrameTraced(
                model=self._model,
                requests=tuple(sequence.job.request for sequence, _ in flight.windows),
                tokens=max(flight.width, committed),
                committed=committed,
                prompt=prompt,
                wasted=not committed and not prompt,
                spans=self._spans(visits, flight.sent + to_unix, seconds),
            )
            self._record(traced)
        self._landed.clear()

    def _spans(
        self, visits: Sequence[Visit], clock: float, seconds: float
    ) -> tuple[StageSpan, ...]:
        # Nodes' clocks differ, so the time between stages is shared out evenly.
        hop = (seconds - sum(visit.waited + visit.busy for visit in visits)) / len(visits)
        spans = []
        for stage, (name, visit) in enumerate(zip(self._names, visits, strict=True)):
            if visit.tokens:
                spans.append(StageSpan(name, clock + visit.waited, visit.busy, stage))
            clock += visit.waited + visit.busy + hop
        return tuple(spans)
