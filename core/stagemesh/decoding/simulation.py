"""Runs the real scheduler round an imaginary ring, whose model gives answers known beforehand."""

import heapq
from collections.abc import Callable
from collections.abc import Sequence as Tokens
from itertools import count
from typing import Protocol

from stagemesh.backend import StageOptions, StageOutput, Traits
from stagemesh.decoding.controller import Bounds
from stagemesh.decoding.costs import WIDTHS, Costs, Curve
from stagemesh.decoding.frames import Frame, Inbox, Visit
from stagemesh.decoding.scheduler import Scheduler
from stagemesh.decoding.sequence import Sequence
from stagemesh.decoding.steps import Job
from stagemesh.windows import AnyWindow, Outcome

EXTRA_TOKEN = 1 / 12
"""What each further token in a window costs, as a share of a plain step."""

_ENDLESS = 1 << 30


class Drafts(Protocol):
    """The part of the runtime that asks proposers."""

    turn_seconds: float

    async def open(self, sequence: Sequence) -> None: ...

    def close(self, sequence: Sequence) -> None: ...

    async def before_frame(self, now: Callable[[], float]) -> None: ...

    async def when_idle(self, now: float) -> bool: ...


class SimulatedRing:
    """Equal stages and equal links, on a clock of its own."""

    def __init__(
        self, bounds: Bounds, vocabulary: int, stages: int, step_seconds: float, rtt: float
    ) -> None:
        self._stage_seconds = step_seconds / stages
        self._hop = rtt / 2 if stages > 1 else 0.0
        options = StageOptions(context=_ENDLESS, slots=1, width=WIDTHS[-1])
        traits = Traits(cache_bytes=(), work_bytes=(), scratch_bytes=0, rewind=_ENDLESS)
        self.scheduler = Scheduler(options, traits, bounds, parallel=1, reuse=True)
        curves = [Curve({w: self._busy(w) for w in WIDTHS}) for _ in range(stages)]
        self.scheduler.connect(Costs(curves, Curve(dict.fromkeys(WIDTHS, self._hop * stages))))
        self._inboxes = [Inbox(options, vocabulary, 0, n == stages - 1) for n in range(stages)]
        self._computing = [False] * stages
        self._events: list[tuple[float, int, int, bool, Frame]] = []
        """When, in what order, at which stage, whether it leaves or arrives, and the frame."""
        self._order = count()
        self._now = 0.0
        self._text: list[int] = []
        self._first: float | None = None
        self.counters = self.scheduler.counters
        self.round_trips = 0
        """Windows that had to wait for the outcome of the one before."""
        self.seconds = 0.0
        """From each answer's first token to its last."""
        self.plain_seconds = 0.0
        """The same, with no drafts."""

    async def run(self, job: Job, answer: Tokens[int], drafts: Drafts) -> None:
        """`answer` ends with an end token, or is `job.max_tokens` long."""
        self._text, self._first = [*job.prompt, *answer], None
        sequence = self.scheduler.add(job)
        await drafts.open(sequence)
        while self.scheduler.active or self._events:
            pending = self._events and self._events[0][0] <= self._now
            if self._computing[0] or pending or not await self._use_the_head(sequence, drafts):
                self._happen()
        drafts.close(sequence)
        self.plain_seconds += (len(answer) - 1) * len(self._inboxes) * (self._busy(1) + self._hop)

    async def _use_the_head(self, sequence: Sequence, drafts: Drafts) -> bool:
        """Send a frame, or let a proposer take its time. False if there is nothing to do."""
        before = drafts.turn_seconds

        def now() -> float:
            return self._now + drafts.turn_seconds - before

        await drafts.before_frame(now)
        if drafts.turn_seconds == before:
            behind = sequence.behind
            if frame := self.scheduler.next_frame(self._now):
                self.round_trips += behind > 0 and not sequence.behind
                self._move(0, False, frame)
                return True
            if not await drafts.when_idle(self._now):
                return False
        until = now()
        while self._events and self._events[0][0] <= until:
            self._happen()
        self._now = until
        return True

    def _happen(self) -> None:
        self._now, _, stage, leaves, frame = heapq.heappop(self._events)
        if stage < len(self._inboxes):
            self._move(stage, leaves, frame)
        elif self.scheduler.settle(frame, self._now):
            self._first = self._now if self._first is None else self._first
            if not self.scheduler.active:
                self.seconds += self._now - self._first

    def _move(self, stage: int, leaves: bool, frame: Frame) -> None:
        inbox = self._inboxes[stage]
        if leaves:
            self._computing[stage] = False
            self._schedule(self._hop, stage + 1, False, frame)
        else:
            inbox.put(frame, self._now)
        if inbox and not self._computing[stage]:
            self._computing[stage] = True
            frame, arrived = inbox.take()
            width = sum(len(window.tokens) for window in frame.windows)
            outcomes = [self._verify(window) for window in frame.windows]
            inbox.finish(frame, StageOutput(outcomes=outcomes))
            frame.visits = [*frame.visits, Visit(width, self._now - arrived, self._busy(width))]
            self._schedule(self._busy(width), stage, True, frame)

    def _verify(self, window: AnyWindow) -> Outcome:
        start = len(window.tokens) - window.outputs + 1
        position = window.position + start
        right = self._text[position : position + window.outputs]
        pairs = enumerate(zip(window.tokens[start:], right, strict=False), 1)
        sampled = next((n for n, (guess, token) in pairs if guess != token), len(right))
        return Outcome(window.slot, right[:sampled])

    def _busy(self, width: int) -> float:
        return self._stage_seconds * (1 + (width - 1) * EXTRA_TOKEN) if width else 0.0

    def _schedule(self, delay: float, stage: int, leaves: bool, frame: Frame) -> None:
        heapq.heappush(self._events, (self._now + delay, next(self._order), stage, leaves, frame))
