"""Which sequences have a slot and which wait, and how one passes from either to the other."""

from collections import deque
from collections.abc import Mapping

from stagemesh.backend import StageOptions, Traits
from stagemesh.decoding.controller import chunk_length
from stagemesh.decoding.costs import Costs
from stagemesh.decoding.packing import sequence_of
from stagemesh.decoding.prefixes import key_of
from stagemesh.decoding.sequence import Sequence
from stagemesh.decoding.slots import COPIES_A_TOKEN, Slots
from stagemesh.decoding.steps import Job
from stagemesh.decoding.turns import Turns
from stagemesh.errors import RequestError
from stagemesh.fairness import has_room
from stagemesh.status import Counters
from stagemesh.windows import Close

MAX_QUEUE = 64
"""Requests that may wait behind those being served. As many again are kept for other callers."""

MOST_MISSES = 3
"""After so many saved prefixes have turned out to be lost, a sequence tries no more."""


class Admission:
    _costs: Costs

    def __init__(
        self, options: StageOptions, traits: Traits, parallel: int, reuse: bool, counters: Counters
    ) -> None:
        self.queued: deque[Sequence] = deque()
        """Each caller's are in the order in which they will start."""
        self.active: list[Sequence] = []
        """The one that has waited longest for a frame comes first."""
        self.turns = Turns()
        self.slots: Slots | None = None
        self.closing: dict[int, Close] = {}
        """For the next frame, by slot."""
        self._options = options
        self._traits = traits
        self._parallel = parallel
        self._reuse = reuse
        self._counters = counters

    def add(self, job: Job) -> Sequence:
        """An answer that another head began has had its turn to wait, and goes first."""
        own, total = self.turns.requests_of(job.caller), len(self.queued) + len(self.active)
        limit = self._parallel + MAX_QUEUE
        if not (job.admitted or has_room(own + 1, total + 1, limit, MAX_QUEUE)):
            raise RequestError(
                f"The model's queue is full: it has {total} requests, and {own} are yours.",
                status=429,
                code="rate_limit_exceeded",
                retry_after=1,
            )
        sequence = sequence_of(job)
        (self.queued.appendleft if job.answered else self.queued.append)(sequence)
        self.turns.join(job.caller)
        self._counters.requests += 1
        self._counters.prompt_tokens += len(job.prompt)
        self.fill()
        return sequence

    def remove(self, sequence: Sequence) -> None:
        if sequence in self.queued:
            self.queued.remove(sequence)
        elif sequence in self.active:
            self._vacate(sequence)
        else:
            return
        self.turns.leave(sequence)
        self.fill()

    def connect(self, costs: Costs, notes: Mapping[str, bytes] | None) -> None:
        self._costs = costs
        self.slots = Slots(self._options, self._traits, notes if self._reuse else None)
        self.fill()

    def disconnect(self) -> None:
        self.queued.extendleft(reversed(self.active))
        self.active.clear()
        self.closing.clear()
        self.slots = None

    def fill(self) -> None:
        """One that waits for another to compute what they share keeps its place."""
        if self.slots and self.queued and (free := self._parallel - len(self.active)):
            for sequence in self.turns.line(self.queued, self.active, free):
                if not self.slots.is_coming(self._owner(sequence), sequence.marks):
                    self._start(self.slots, sequence)

    def share_out(self, now: float) -> str | None:
        """Pause answers for callers that are owed a slot.

        One with windows in flight would lose them and, if its cache cannot go back freely, its
        place. So this may return a caller that is to send no more until one of its own has none.
        """
        self.turns.catch_up(self.active, now)
        while self.slots and (due := self._next_due(self.slots)):
            sequence, holders = due
            holder = min(holders, key=lambda each: (bool(each.returns), each.sent))
            if holder.returns:
                return holder.job.caller
            self._vacate(holder)
            self.slots.set_aside(holder.slot)
            self.queued.appendleft(holder)
            self._counters.pauses += 1
            self._start(self.slots, sequence)
        return None

    def _next_due(self, slots: Slots) -> tuple[Sequence, list[Sequence]] | None:
        """A sequence that is owed a slot, and those of which one must give it."""
        firsts = {sequence.job.caller: sequence for sequence in reversed(self.queued)}
        for sequence in self.turns.line(firsts.values(), self.active):
            holders = self.turns.giving_way(sequence.job.caller, self.active)
            if holders and not slots.is_coming(self._owner(sequence), sequence.marks):
                return sequence, holders
        return None

    def start_again(self, sequence: Sequence) -> None:
        """A stage did not have the prefix that it was to start from."""
        assert self.slots
        self.slots.missed(sequence.slot)
        self.active.remove(sequence)
        self.queued.appendleft(sequence)
        sequence.misses += 1
        if len(sequence.tokens) == len(sequence.job.prompt) + len(sequence.job.answered):
            self._counters.cached_tokens -= sequence.cached or 0
            sequence.cached = None

    def _owner(self, sequence: Sequence) -> str | None:
        """Whose prefixes it may use, and adds to. Other adapters would have left another cache."""
        job = sequence.job
        if not (self._reuse and job.reuse):
            return None
        return f"{key_of(job.adapters)} {job.caller}" if job.adapters else job.caller

    def _start(self, slots: Slots, sequence: Sequence) -> None:
        job, costs = sequence.job, self._costs
        reached = sequence.sent
        self.queued.remove(sequence)
        slot, start = slots.take(
            self._owner(sequence),
            sequence.marks,
            len(job.prompt),
            sequence.message_ends,
            sequence.misses < MOST_MISSES,
        )
        self.closing.pop(slot.number, None)
        self._counters.cached_tokens += start if sequence.cached is None else 0
        sequence.start(slot, start)
        # Chunks that are long enough for experts would stall other streams.
        experts = bool(self._traits.expert_blobs) and not self.active
        sequence.chunk = chunk_length(costs, sequence.behind, self._options.width, experts)
        self.active.append(sequence)
        if not reached:
            self.turns.started(job.caller, self._seconds(sequence.behind, sequence.chunk))
            return
        copied = 2 * start / COPIES_A_TOKEN if slot.loaded else 0  # out, and in again
        lost = self._seconds(max(reached - start, 0), sequence.chunk)
        self.turns.resumed(job.caller, lost, self._seconds(copied, self._options.width))

    def _seconds(self, tokens: float, chunk: int) -> float:
        return tokens * self._costs.trip(chunk) / chunk

    def _vacate(self, sequence: Sequence) -> None:
        self.active.remove(sequence)
        slot = sequence.slot
        if sequence.returns:
            slot.lose_track()
        slot.busy = False
        slot.epoch += 1
        self.closing[slot.number] = Close(slot.number, slot.epoch)
