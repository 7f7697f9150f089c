"""The one decode path, for one stage or many: the scheduler, joined to a ring and to requests."""

from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

import anyio
from msgspec.structs import replace

from stagemesh.decoding.costs import Costs
from stagemesh.decoding.frames import Frame
from stagemesh.decoding.scheduler import Scheduler
from stagemesh.decoding.sequence import Sequence
from stagemesh.decoding.steps import Job, Step
from stagemesh.errors import LinkError, RequestError
from stagemesh.runtime.serving.drafting import Drafting
from stagemesh.runtime.serving.messages import Cause
from stagemesh.runtime.serving.moves import MOVE_PATIENCE
from stagemesh.runtime.serving.outbox import Outbox
from stagemesh.runtime.serving.projecting import Projecting
from stagemesh.runtime.serving.ring import LINK_PATIENCE, Ring
from stagemesh.runtime.serving.tracer import Tracer
from stagemesh.runtime.wakeup import Wakeup
from stagemesh.telemetry import Measurement

IDLE_SECONDS = 2.0
"""Slots that have changed are saved once no frame has been sent for this long, or twice that."""


class Pipeline:
    def __init__(
        self,
        model: str,
        scheduler: Scheduler,
        drafting: Drafting | None,
        record: Callable[[Measurement], None],
        projecting: Projecting | None = None,
    ) -> None:
        self.scheduler = scheduler
        self.projecting = projecting
        self.busy_seconds: list[float] = []
        """For each stage of this topology."""
        self.computing_seconds = defaultdict[tuple[int, int], float](float)
        """By the stage, and the rank of its node."""
        self.latest_speed = 0.0
        self.costs: Costs | None = None
        """Of this topology, once it has been timed."""
        self.not_finite = Wakeup()
        """A sequence has failed in the way that damaged weights make it fail."""
        self._drafting = drafting
        self._tracer = Tracer(model, record)
        self._outboxes: dict[Sequence, Outbox] = {}
        self._wake = Wakeup()
        self._kept_as: Callable[[int], str] = str

    @property
    def requests(self) -> int:
        laying_out = len(self.projecting.asked) if self.projecting else 0
        return len(self.scheduler.active) + len(self.scheduler.queued) + laying_out

    @asynccontextmanager
    async def run(self, job: Job) -> AsyncIterator[Outbox]:
        if job.sampling.seed is None:
            job = replace(job, sampling=replace(job.sampling, seed=0))
        sequence, queued = self.scheduler.add(job), anyio.current_time()
        self._outboxes[sequence] = Outbox()
        drafting = None if job.embed else self._drafting
        self._wake.notify()
        try:
            if drafting:
                await drafting.open(sequence)
            yield self._outboxes[sequence]
        finally:
            self.scheduler.remove(sequence)
            if drafting:
                drafting.close(sequence)
            (outbox := self._outboxes.pop(sequence)).clear()
            outbox.queue_seconds = min(sequence.began, anyio.current_time()) - queued
            self.latest_speed = outbox.speed or self.latest_speed
            self._tracer.flush()  # sinks hear of a request's frames before its end
            self._wake.notify()

    def speeds(self) -> tuple[float, ...]:
        return tuple(filter(None, (self._outboxes[each].speed for each in self.scheduler.active)))

    def fail(self, sequence: Sequence, error: RequestError) -> None:
        self.scheduler.remove(sequence)
        self._outboxes[sequence].close(error)

    def fail_all(self, error: RequestError) -> None:
        for sequence in [*self.scheduler.queued, *self.scheduler.active]:
            self.fail(sequence, error)
        if self.projecting:
            self.projecting.fail_all(error)

    async def drive(self, ring: Ring, costs: Costs) -> None:
        """Decode on this topology until it fails. The caller then calls `disconnect`."""
        self.busy_seconds, self.costs = [0.0] * len(ring.names), costs
        self.computing_seconds.clear()
        mover = ring.first.mover
        if (notes := await mover.notes()) is not None:
            left = self.scheduler.left_behind(self._kept_as)
            notes = {key: left.get(key, note) for key, note in notes.items()}
        self._kept_as = mover.kept_as
        self.scheduler.connect(costs, notes)
        self._tracer.use(ring.names)
        async with anyio.create_task_group() as tasks:
            # A worker may have a disk, even if the head has none.
            if ring.send or ring.first.followers or mover.lasting:
                tasks.start_soon(self._save_when_idle)
            if ring.send:
                tasks.start_soon(self._collect, ring)
                tasks.start_soon(self._watch, ring.pulse)
            if drafting := self._drafting:
                tasks.start_soon(drafting.serve, self._wake.notify)
            if (projecting := self.projecting) and (projector := ring.first.projector):
                tasks.start_soon(projecting.serve, projector, self._wake.notify, self.fail)
            while True:
                woken = self._wake.count
                if drafting:
                    await drafting.before_frame(anyio.current_time)
                frame = self.scheduler.next_frame(anyio.current_time())
                if projecting:
                    projecting.look()
                if frame:
                    ring.first.put(frame)
                    frame = await ring.first.compute()
                    if ring.send:
                        await ring.send(frame)
                    else:
                        self._settle(frame)
                elif drafting and await drafting.when_idle(anyio.current_time()):
                    continue
                elif self._wake.count == woken:
                    await self._wake.wait()

    def disconnect(self, cause: Cause | None, reason: str) -> None:
        self.costs = None
        crashed, excusable = cause in ("crash", "stuck"), cause in ("silence", "memory")
        for sequence in self.scheduler.disconnect(crashed, excusable):
            message = f"This request has crashed a stage twice: {reason}."
            self.fail(sequence, RequestError(message, status=500, code="stage_crashed"))

    async def _save_when_idle(self) -> None:
        scheduler = self.scheduler
        while True:
            before = scheduler.counters.windows
            await anyio.sleep(IDLE_SECONDS)
            while scheduler.counters.windows == before and scheduler.save_a_slot():
                self._wake.notify()
                await anyio.sleep(IDLE_SECONDS / 10)  # so that a request waits for one at most

    async def _collect(self, ring: Ring) -> None:
        while True:
            frame = await ring.receive()
            self._wake.notify()  # before the readers, so that the next frame starts ahead of them
            self._settle(frame)

    async def _watch(self, pulse: Callable[[], int]) -> None:
        """Stages watch themselves, and membership watches nodes. This is for what both miss."""
        flights, oldest, waited, beats = self.scheduler.flights, None, 0, 0
        while True:
            await anyio.sleep(1)  # counted in ticks, so that a head that slept blames nobody
            waited = waited + 1 if flights and flights[0] is oldest else 0
            oldest = flights[0] if flights else None
            if waited and pulse() != beats:
                waited, beats = 0, pulse()
            each = oldest.patience + MOVE_PATIENCE * oldest.moves if oldest else 0
            if waited > each * len(self.busy_seconds) + LINK_PATIENCE:
                raise LinkError(f"no frame has come back in {waited} s")

    def _settle(self, frame: Frame) -> None:
        now = anyio.current_time()
        flight = self.scheduler.flights[0] if self.scheduler.flights else None
        committed = 0
        for sequence, result in self.scheduler.settle(frame, now):
            if isinstance(result, Step):
                self._outboxes[sequence].add(result, now)
                committed += len(result.tokens)
            else:
                self._outboxes[sequence].close(result)
        if any(outcome.not_finite for outcome in frame.outcomes):
            self.not_finite.notify()
        for index, visit in enumerate(frame.visits):
            self.busy_seconds[index] += visit.busy
            for rank, seconds in enumerate(visit.computing):
                self.computing_seconds[index, rank] += seconds
        if flight and flight.width:
            self._tracer.add(flight, frame.visits, now, committed)
        if not self.scheduler.active:
            self._tracer.flush()
