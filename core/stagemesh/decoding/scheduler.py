"""Decides what goes in each frame, and what each returning frame means."""

import math
from collections import deque
from collections.abc import Callable, Mapping
from itertools import count

from msgspec import Struct
from msgspec.structs import replace

from stagemesh.backend import StageOptions, Traits
from stagemesh.decoding import ahead
from stagemesh.decoding.acceptance import FORCED, LEARNED, Source
from stagemesh.decoding.admission import Admission
from stagemesh.decoding.controller import Bounds, attached_pays, draft_length, refill_pays
from stagemesh.decoding.costs import Costs
from stagemesh.decoding.frames import Frame, work_of
from stagemesh.decoding.sequence import Sequence
from stagemesh.decoding.steps import Job, Step
from stagemesh.errors import LinkError, RequestError
from stagemesh.proposer import Draft
from stagemesh.status import Counters
from stagemesh.windows import AnyWindow, TileWindow, Window

LEAST_PATIENCE = 10.0


class Flight(Struct, frozen=True):
    """A frame in flight."""

    number: int
    sent: float
    width: int
    windows: list[tuple[Sequence, AnyWindow]]
    patience: float
    """For each stage."""
    moves: bool = False


class Scheduler:
    """It outlives topologies: `connect` starts one, and `disconnect` ends it."""

    costs: Costs

    def __init__(
        self, options: StageOptions, traits: Traits, bounds: Bounds, parallel: int, reuse: bool
    ) -> None:
        self.counters = Counters()
        self._admission = admission = Admission(options, traits, parallel, reuse, self.counters)
        self.queued, self.active, self._turns = admission.queued, admission.active, admission.turns
        self.flights: deque[Flight] = deque()
        self._options = options
        self._traits = traits
        self._bounds = bounds
        self._attached, self._grammar = Source(LEARNED), Source(FORCED)
        self._numbers = count()
        self._giving_way: str | None = None
        """A caller that sends nothing until one of its answers has been paused."""
        self._left: dict[int, bytes] = {}
        """Notes of what the slots held when the last topology ended."""

    def add(self, job: Job) -> Sequence:
        """Raises a 429 if its caller has filled the queue."""
        return self._admission.add(job)

    def remove(self, sequence: Sequence) -> None:
        self._admission.remove(sequence)

    def connect(self, costs: Costs, notes: Mapping[str, bytes] | None = None) -> None:
        """`notes` are those of the prefixes that the first stage has saved. None: it saves none."""
        self.costs = costs
        self._admission.connect(costs, notes)

    def left_behind(self, key: Callable[[int], str]) -> dict[str, bytes]:
        """Notes for what stages have kept of each slot since `disconnect`, by its key."""
        return {key(slot): note for slot, note in self._left.items()}

    def save_a_slot(self) -> bool:
        """While there are no requests, have the next frame save one. False if none is left."""
        slots = self._admission.slots
        return bool(slots and not self.active and slots.save_one())

    def disconnect(self, crashed: bool, excusable: bool) -> list[Sequence]:
        """Queue every sequence to be replayed, but those that have crashed a stage twice.

        An `excusable` loss, such as a node's silence, counts only if it recurs at the same token.
        """
        for sequence in (each for each in self.active if each.returns):
            sequence.strikes += crashed or (excusable and sequence.excused)
            sequence.excused |= excusable
        culprits = [sequence for sequence in self.active if sequence.strikes > 1]
        if slots := self._admission.slots:
            self._left = slots.notes()
        self._admission.disconnect()
        for sequence in culprits:
            self.remove(sequence)
        self.flights.clear()
        return culprits

    def lookup(self, sequence: Sequence, source: Source) -> tuple[list[int], int] | None:
        """The guesses after which to ask a source for a draft now, and for how many tokens.

        It is asked after those in flight and then, if others have taken over, after the offer.
        """
        draft = sequence.draft
        at = len(draft.offer) if draft.has_asked(source, 0) else 0
        if draft.has_asked(source, at) or draft.covered.get(source) == at > 0:
            return None
        attached = draft.covered.get(self._attached)
        longest = attached + self._bounds.extension if attached else self._bounds.proposal
        limit = min(longest, self.draft_room(sequence)) - at
        return (
            (draft.ask(source, at), limit)
            if limit > 0 and sequence.behind <= sequence.chunk
            else None
        )

    def draft_room(self, sequence: Sequence) -> int:
        """How many more guesses it could have in flight."""
        depth = self._bounds.depth if self._traits.pipelined else 1
        full = not sequence.behind and len(sequence.returns) >= depth
        if full or sequence.strikes:
            return 0
        before = len(sequence.draft.guessed) + max(sequence.behind - 1, 0)
        return max(min(sequence.room, self._traits.rewind - before), 0)

    def next_frame(self, now: float) -> Frame | None:
        """Call it when the first stage is free, so that each choice is made as late as can be."""
        if self.ring_is_full:
            return None
        admission, shared = self._admission, self._turns.shared
        if shared:
            self._giving_way = admission.share_out(now)
        if not (windows := self._committed_windows()):
            windows = self._refill(self._runnable(), now)
            self.counters.windows_refilled += len(windows)
        moves = bool(admission.slots and admission.slots.moves)
        if not (windows or admission.closing or moves):
            return None

        width = sum(len(window.tokens) for _, window in windows)
        due = now + self.costs.trip(width)
        if shared and windows:
            self._count_work(windows, width)
        for sequence, _ in windows:
            self.counters.windows += 1
            sequence.began = min(sequence.began, now)
            earlier = sequence.returns[-1] + self.costs.pace(width) if sequence.returns else due
            sequence.returns.append(max(due, earlier))
            if not sequence.strikes:
                self.active.remove(sequence)
                self.active.append(sequence)
        closing = [admission.closing.pop(slot) for slot in list(admission.closing)]
        # Attention makes a token dearer further on, by more than the widths measured may show.
        depth = max((window.position for _, window in windows), default=0)
        patience = max(LEAST_PATIENCE, 10 * (due - now) * (1 + depth / 4096))
        flight = Flight(next(self._numbers), now, width, windows, patience, moves)
        self.flights.append(flight)
        sent = [window for _, window in windows]
        if not attached_pays(self._attached.overall.chance, flight.number):
            sent = [replace(w, attached=False) if isinstance(w, Window) else w for w in sent]
        tiles = ((s, w) for s, w in windows if isinstance(w, TileWindow))
        rows = b"".join(s.tiles.take(w.position, len(w.tokens)) for s, w in tiles)
        frame = Frame(flight.number, work_of(sent), patience, rows, closing)
        if admission.slots:
            admission.slots.lead(frame)
        return frame

    def _count_work(self, windows: list[tuple[Sequence, AnyWindow]], width: int) -> None:
        """A frame is sent for its prompt, or else its first window. Others pay what they add."""
        prompts = (each for each in windows if each[1].outputs < len(each[1].tokens))
        fixed, (first, window) = self.costs.trip(1), next(prompts, windows[0])
        each = max(self.costs.trip(width) - fixed, 0) / width
        seconds = {first.job.caller: fixed * (1 + ahead.further(window))}
        for sequence, window in windows:
            caller = sequence.job.caller
            tokens = len(window.tokens) + ahead.further(window)
            seconds[caller] = seconds.get(caller, 0) + each * tokens
        for caller, spent in seconds.items():
            self._turns.worked(caller, spent)

    @property
    def ring_is_full(self) -> bool:
        flights = self.flights
        return bool(flights) and len(flights) >= self.costs.depth(flights[-1].width)

    def _runnable(self) -> list[Sequence]:
        """After a crash, the suspects go one at a time, so that the next crash names its cause."""
        sequences = [s for s in self.active if s.strikes][:1] or self.active
        if not self._turns.shared:
            return sequences
        return self._turns.in_order([s for s in sequences if s.job.caller != self._giving_way])

    def next_group(self) -> list[Sequence]:
        """Those whose committed tokens go next. The groups are in different stages at any time."""
        sequences = self._runnable()
        waiting = [sequence for sequence in sequences if sequence.ready]
        share = math.ceil(len(sequences) / len(self.costs.stages))
        if not (waiting and self._turns.shared):
            return waiting[0].group(waiting, self._options.width, share) if waiting else []
        waiting = self._turns.for_frame(waiting)
        return self._turns.in_order(waiting[0].group(waiting, self._options.width, share))

    def _committed_windows(self) -> list[tuple[Sequence, AnyWindow]]:
        group, parts, width = self.next_group(), [], 0
        reader = None  # a caller whose prompt is in the frame, which others' drafts would hold up
        for index, sequence in enumerate(group):
            later = len(group) - index - 1
            room = self._options.width - width - later
            committed, checkpoint = sequence.cut(room)
            drafted = 0
            may_draft = sequence.draft.offer and reader in (None, sequence.job.caller)
            if committed == sequence.behind and may_draft:
                chances = sequence.draft.chances[: min(room - committed, self.draft_room(sequence))]
                drafted = draft_length(self.costs, self._bounds, chances, sharing=width + later)
            if committed > 1:
                reader = sequence.job.caller
            parts.append((sequence, (committed, drafted, checkpoint)))
            width += committed + drafted
        further = self._ahead(group) if group and width == len(group) else 0
        return [(s, s.send(*part, min(further, s.room))) for s, part in parts]

    def _ahead(self, group: list[Sequence]) -> int:
        """For plain tokens, if no other sequence would be kept waiting."""
        if len(self.costs.stages) > 1 or len(group) < len(self.active):
            return 0
        if any(sequence.behind != 1 for sequence in group):
            return 0
        length = ahead.length(self.costs.trip(len(group)), [sequence.draft for sequence in group])
        return min(length, ahead.most(self._options, self._traits))

    def _refill(self, sequences: list[Sequence], now: float) -> list[tuple[Sequence, AnyWindow]]:
        """A window sent on the guess that all of its sequence's windows in flight are right."""
        if len(sequences) > len(self.costs.stages):  # it would leave its group, and share no more
            return []
        for sequence in sequences:
            room = 0 if sequence.behind or not sequence.draft.offer else self.draft_room(sequence)
            if not room:
                continue
            chances = sequence.draft.chances[: min(self._options.width, room)]
            drafted = draft_length(self.costs, self._bounds, chances, committed=0)
            chance = sequence.draft.chance_of_guesses() * chances[0]
            returns = [due - now for due in sequence.returns]
            if drafted and refill_pays(self.costs, drafted, chance, returns, len(sequences) == 1):
                return [(sequence, sequence.send(0, drafted))]
        return []

    def settle(self, frame: Frame, now: float) -> list[tuple[Sequence, Step | RequestError]]:
        """Commit what the oldest frame in flight has brought back."""
        expected = self.flights[0].number if self.flights else None
        if frame.number != expected or len(frame.visits) != len(self.costs.stages):
            raise LinkError(f"frame {frame.number} came back out of turn")
        flight = self.flights.popleft()
        visits = frame.visits
        if any(ahead.further(window) for _, window in flight.windows):
            passes = max([1, *(len(outcome.tokens) for outcome in frame.outcomes)])
            visits = [replace(visit, busy=visit.busy / passes) for visit in visits]
        self.costs.observe(visits, now - flight.sent)

        for sequence in [s for s in self.active if (s.slot.number, s.slot.epoch) in frame.missed]:
            self._admission.start_again(sequence)
        outcomes = {outcome.slot: outcome for outcome in frame.outcomes}
        results: list[tuple[Sequence, Step | RequestError]] = []
        for sequence, window in flight.windows:
            if (window.slot, window.epoch) != (sequence.slot.number, sequence.slot.epoch):
                self.counters.windows_wasted += 1
                continue
            outcome = outcomes.get(window.slot)
            if outcome and outcome.error:
                error = RequestError(outcome.error, status=500, code="generation_failed")
                results.append((sequence, error))
                sequence.slot.confirmed = 0
                self.remove(sequence)
                continue
            if not (outcome and sequence.fits(window, outcome)):
                raise LinkError(f"frame {frame.number} came back without a fitting outcome")
            if step := sequence.commit(window, outcome):
                if step.tokens:
                    sequence.draft.add(self._attached, (), Draft(outcome.draft))
                    sequence.draft.add(self._grammar, (), Draft(outcome.forced))
                results.append((sequence, step))
                self.counters.generated_tokens += len(step.tokens)
                self.counters.drafted_tokens += step.drafted
                self.counters.accepted_tokens += step.accepted
                if step.finish:
                    self.remove(sequence)
        self._admission.fill()
        return results
