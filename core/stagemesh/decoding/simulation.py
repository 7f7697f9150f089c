"""Runs the real scheduler round an imaginary ring, whose model gives answers known beforehand."""

import heapq
from collections.abc import Sequence as Tokens
from itertools import count

from stagemesh.backend import StageOptions, StageOutput, Traits
from stagemesh.decoding.controller import Bounds
from stagemesh.decoding.costs import WIDTHS, Costs, Curve
from stagemesh.decoding.frames import Frame, Inbox, Visit
from stagemesh.decoding.scheduler import Scheduler
from stagemesh.decoding.sequence import Sequence
from stagemesh.decoding.steps import Job
from stagemesh.proposer import Drafter
from stagemesh.windows import Outcome, Window

EXTRA_TOKEN = 1 / 12
"""What each further token in a window costs, as a share of a plain step."""

_ENDLESS = 1 << 30


class SimulatedRing:
    """Equal stages and equal links, on a clock of its own."""

    def __init__(
        self, bounds: Bounds, vocabulary: int, stages: int, step_seconds: float, rtt: float
    ) -> None:
        self._stage_seconds = step_seconds / stages
        self._hop = rtt / 2 if stages > 1 else 0.0
        options = StageOptions(context=_ENDLESS, slots=1, width=WIDTHS[-1])
        traits = Traits(cache_bytes=(), work_bytes=(), scratch_bytes=0, rewind=_ENDLESS)
        self._scheduler = Scheduler(options, traits, bounds, parallel=1, reuse=True)
        curves = [Curve({w: self._busy(w) for w in WIDTHS}) for _ in range(stages)]
        self._scheduler.connect(Costs(curves, Curve(dict.fromkeys(WIDTHS, self._hop * stages))))
        self._inboxes = [Inbox(options, vocabulary, 0, n == stages - 1) for n in range(stages)]
        self._computing = [False] * stages
        self._events: list[tuple[float, int, int, bool, Frame]] = []
        """When, in what order, at which stage, whether it leaves or arrives, and the frame."""
        self._order = count()
        self._now = 0.0
        self._text: list[int] = []
        self.counters = self._scheduler.counters
        self.round_trips = 0
        """Windows that had to wait for the outcome of the one before."""
        self.seconds = 0.0
        """From each answer's first token to its last."""
        self.plain_seconds = 0.0
        """The same, with no drafts."""

    def run(self, job: Job, answer: Tokens[int], drafter: Drafter) -> None:
        """`answer` ends with an end token, or is `job.max_tokens` long."""
        scheduler, self._text = self._scheduler, [*job.prompt, *answer]
        sequence = scheduler.add(job)
        drafter.extend(job.prompt)
        first: float | None = None
        while scheduler.active or self._events:
            if not self._computing[0]:
                self._send(sequence, drafter)
            self._now, _, stage, leaves, frame = heapq.heappop(self._events)
            if stage < len(self._inboxes):
                self._move(stage, leaves, frame)
                continue
            told = len(sequence.tokens)
            if scheduler.settle(frame, self._now):
                drafter.extend(sequence.tokens[told:])
                first = self._now if first is None else first
                if not scheduler.active:
                    self.seconds += self._now - first
        self.plain_seconds += (len(answer) - 1) * len(self._inboxes) * (self._busy(1) + self._hop)

    def _send(self, sequence: Sequence, drafter: Drafter) -> None:
        scheduler = self._scheduler
        if scheduler.active and (limit := scheduler.draft_limit(sequence)):
            scheduler.offer(sequence, drafter.propose(list(sequence.draft.guessed), limit))
        behind = sequence.behind
        if frame := scheduler.next_frame(self._now):
            self.round_trips += behind > 0 and not sequence.behind
            self._move(0, False, frame)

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
            outcomes = [self._verify(window) for window in frame.windows if window.tokens]
            inbox.finish(frame, StageOutput(outcomes=outcomes))
            frame.visits = [*frame.visits, Visit(width, self._now - arrived, self._busy(width))]
            self._schedule(self._busy(width), stage, True, frame)

    def _verify(self, window: Window) -> Outcome:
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
