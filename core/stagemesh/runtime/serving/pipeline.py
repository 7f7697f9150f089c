"""The one decode path, for one stage or many: the scheduler, joined to a ring and to requests."""

import math
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

import anyio
from anyio.streams.memory import MemoryObjectReceiveStream, MemoryObjectSendStream
from msgspec.structs import replace

from stagemesh.backend import StageOptions
from stagemesh.decoding.costs import Costs
from stagemesh.decoding.frames import Frame, Visit
from stagemesh.decoding.scheduler import Flight, Scheduler
from stagemesh.decoding.sequence import Sequence
from stagemesh.decoding.steps import Job, Step
from stagemesh.errors import LinkError, RequestError, StageError
from stagemesh.proposer import Draft
from stagemesh.requests import Sampling
from stagemesh.runtime.serving.drafting import Drafting, Follower
from stagemesh.runtime.serving.ring import Ring
from stagemesh.telemetry import FrameTraced, Measurement, StageSpan
from stagemesh.windows import Opening, Window

LINK_PATIENCE = 30.0
"""Seconds that a frame may spend on links, beyond what its stages may spend on it."""


class Pipeline:
    def __init__(
        self,
        model: str,
        scheduler: Scheduler,
        options: StageOptions,
        drafting: Drafting | None,
        record: Callable[[Measurement], None],
    ) -> None:
        self.scheduler = scheduler
        self.busy_seconds: list[float] = []
        """For each stage of this topology."""
        self._model = model
        self._options = options
        self._drafting = drafting
        self._record = record
        self._readers: dict[Sequence, MemoryObjectSendStream[Step | RequestError]] = {}
        self._followers: dict[Sequence, Follower] = {}
        self._wake = anyio.Event()
        self._patience = 0.0

    @asynccontextmanager
    async def run(self, job: Job) -> AsyncIterator[AsyncIterator[Step]]:
        """A job's steps. They are kept until read, so a slow reader holds up nobody."""
        if job.sampling.seed is None:
            job = replace(job, sampling=replace(job.sampling, seed=0))
        sequence = self.scheduler.add(job)
        send, receive = anyio.create_memory_object_stream[Step | RequestError](math.inf)
        self._readers[sequence] = send
        drafting = None if job.embed else self._drafting
        self._wake.set()
        try:
            if drafting:
                self._followers[sequence] = drafting.follow(sequence)
                await drafting.catch_up(self._followers[sequence])
            yield _Steps(receive)
            if drafting:
                self.scheduler.remove(sequence)
                await drafting.catch_up(self._followers[sequence])
        finally:
            self.scheduler.remove(sequence)
            self._followers.pop(sequence, None)
            self._readers.pop(sequence).close()
            receive.close()
            self._wake.set()

    def fail(self, sequence: Sequence, error: RequestError) -> None:
        self.scheduler.remove(sequence)
        self._readers[sequence].send_nowait(error)

    def fail_all(self, error: RequestError) -> None:
        for sequence in [*self.scheduler.queued, *self.scheduler.active]:
            self.fail(sequence, error)

    async def warm_up(self, ring: Ring) -> Costs:
        """Send the widest frame through every stage, and time it and some narrower ones."""
        widest = min(self._options.width, self._options.context)
        trips: dict[int, tuple[list[Visit], float]] = {}
        # The first brings the weights into memory. Of equal widths, the quickest counts.
        for width in (1, widest, 16, 4, 1, 4, 1):
            patience = max(60, 10 * width * ring.token_seconds)
            opening = Opening(Sampling(temperature=0, seed=0), b"", ())
            window = Window(0, 0, 0, [0] * min(width, widest), min(width, widest), opening)
            start = anyio.current_time()
            ring.first.put(Frame(-1, [window], patience))
            frame = await ring.first.compute()
            if ring.send:
                await ring.send(frame)
                frame = await _within(patience * len(ring.names), ring)
            if len(frame.outcomes) != 1 or len(frame.visits) != len(ring.names):
                raise LinkError("the first frame did not come back whole")
            if error := frame.outcomes[0].error:
                raise StageError(error)
            seconds = anyio.current_time() - start
            if width not in trips or seconds < trips[width][1]:
                trips[width] = frame.visits, seconds
        return Costs.measured(list(trips.values()))

    async def drive(self, ring: Ring, costs: Costs) -> None:
        """Decode on this topology until it fails. The caller then calls `disconnect`."""
        self.busy_seconds = [0.0] * len(ring.names)
        self.scheduler.connect(costs)
        async with anyio.create_task_group() as tasks:
            if ring.send:
                tasks.start_soon(self._collect, ring)
                tasks.start_soon(self._watch)
            while True:
                self._wake = anyio.Event()
                await self._draft()
                if frame := self.scheduler.next_frame(anyio.current_time()):
                    self._patience = frame.patience * len(ring.names) + LINK_PATIENCE
                    ring.first.put(frame)
                    frame = await ring.first.compute()
                    if ring.send:
                        await ring.send(frame)
                    else:
                        self._settle(ring, frame)
                else:
                    await self._wake.wait()

    def disconnect(self, crash: str | None) -> None:
        for sequence in self.scheduler.disconnect(crashed=crash is not None):
            message = f"This request has crashed a stage twice: {crash}."
            self.fail(sequence, RequestError(message, status=500, code="stage_crashed"))

    async def _draft(self) -> None:
        if not self._drafting:
            return
        scheduler = self.scheduler
        for sequence in list(scheduler.active):
            follower, revision = self._followers.get(sequence), sequence.revision
            if follower and (limit := scheduler.draft_limit(sequence)):
                start = time.perf_counter()
                draft = await self._drafting.propose(follower, limit, scheduler.costs.trip(1))
                scheduler.counters.lookups += 1
                scheduler.counters.lookup_seconds += time.perf_counter() - start
                if sequence.revision == revision:
                    scheduler.offer(sequence, draft)
            elif sequence.native and sequence.offer is None:
                scheduler.offer(sequence, Draft())

    async def _collect(self, ring: Ring) -> None:
        while True:
            frame = await ring.receive()
            self._wake.set()  # before the readers, so that the next frame starts ahead of them
            self._settle(ring, frame)

    async def _watch(self) -> None:
        """Stages watch themselves, and membership watches nodes. This is for what both miss."""
        flights, oldest, waited = self.scheduler.flights, None, 0
        while True:
            await anyio.sleep(1)  # counted in ticks, so that a head that slept blames nobody
            waited = waited + 1 if flights and flights[0] is oldest else 0
            oldest = flights[0] if flights else None
            if waited > self._patience > 0:
                raise LinkError(f"no frame has come back in {waited} s")

    def _settle(self, ring: Ring, frame: Frame) -> None:
        now = anyio.current_time()
        flight = self.scheduler.flights[0] if self.scheduler.flights else None
        committed = 0
        for sequence, result in self.scheduler.settle(frame, now):
            self._readers[sequence].send_nowait(result)
            if isinstance(result, Step):
                committed += len(result.tokens)
                if self._drafting:
                    self._drafting.reward(result.accepted)
        for index, visit in enumerate(frame.visits):
            self.busy_seconds[index] += visit.busy
        if flight and flight.width:
            self._record(self._trace(ring, flight, frame, now - flight.sent, committed))

    def _trace(
        self, ring: Ring, flight: Flight, frame: Frame, seconds: float, committed: int
    ) -> FrameTraced:
        # Nodes' clocks differ, so the time between stages is shared out evenly.
        hop = (seconds - sum(v.waited + v.busy for v in frame.visits)) / len(frame.visits)
        spans, clock = [], time.time() - seconds
        for name, visit in zip(ring.names, frame.visits, strict=True):
            if visit.tokens:
                spans.append(StageSpan(name, clock + visit.waited, visit.busy))
            clock += visit.waited + visit.busy + hop
        prompt = any(len(w.tokens) > w.outputs for _, w in flight.windows)
        return FrameTraced(
            model=self._model,
            requests=tuple(sequence.job.request for sequence, _ in flight.windows),
            tokens=flight.width,
            committed=committed,
            prompt=prompt,
            wasted=not committed and not prompt,
            spans=tuple(spans),
        )


class _Steps:
    def __init__(self, results: MemoryObjectReceiveStream[Step | RequestError]) -> None:
        self._results = results
        self._finished = False

    def __aiter__(self) -> "_Steps":
        return self

    async def __anext__(self) -> Step:
        if self._finished:
            raise StopAsyncIteration
        result = await self._results.receive()
        if isinstance(result, RequestError):
            raise result
        self._finished = result.finish is not None
        return result


async def _within(seconds: float, ring: Ring) -> Frame:
    with anyio.move_on_after(seconds + LINK_PATIENCE):
        return await ring.receive()
    raise LinkError("the first frame did not come back")
