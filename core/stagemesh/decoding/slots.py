"""The head's record of what every stage's cache holds, and its choice of where a prompt starts.

A prompt starts from the longest prefix that its caller has anywhere: in the slot that it is given,
in another, or saved. The last two take a *move*, which leads the next frame.
Moves are never stale, so the stages make them in the order in which they are recorded here.
"""

import math
from collections.abc import Mapping, Sequence

import msgspec

from stagemesh.backend import StageOptions, Traits
from stagemesh.decoding.ahead import further
from stagemesh.decoding.frames import Frame, Inputs
from stagemesh.decoding.prefixes import (
    CHECKPOINT_MARGIN,
    WORTH_A_COPY,
    Prefix,
    Saved,
    spare_checkpoint,
)
from stagemesh.windows import CHECKPOINTS, AnyWindow, Fork, Load, Move, Save

HALF_LIFE = 8
"""What a slot holds is worth half as much after this many requests have gone to others."""

COPIES_A_TOKEN = 64
"""So many tokens' cache is copied in the time that one is computed."""


class Slot(Prefix):
    def __init__(self, number: int, traits: Traits) -> None:
        super().__init__()
        self.number = number
        self.epoch = 0
        self.busy = False
        self.last_used = 0
        self.unsaved = False
        self.loaded: str | None = None
        """The key of the saved prefix that its sequence started from."""
        self.planned: set[int] = set()
        """Positions of its prompt that are to have a checkpoint."""
        self._traits = traits
        self._end = 0
        """Of the last window sent, if it goes as far ahead as it may."""
        self._next = 0
        """Where its sequence's next window starts."""

    def cut(self, position: int, length: int) -> tuple[int, int | None]:
        """How many of so many tokens a window may have, and the checkpoint to save after them."""
        if due := [at for at in self.planned if position < at <= position + length]:
            return min(due) - position, spare_checkpoint(self, CHECKPOINTS)
        return length, None

    def branch_at(self, position: int) -> None:
        """Have a checkpoint here, or just before, if that can still be done."""
        known = (*self.planned, *self.checkpoints.values())
        if near := [at for at in known if position - WORTH_A_COPY < at <= position]:
            self.branches.add(max(near))
        elif position > self._next and position >= WORTH_A_COPY:
            self.planned.add(position)
            self.branches.add(position)

    def sent(self, window: AnyWindow) -> None:
        self.confirmed = min(self.confirmed, window.position)
        self.unsaved = True
        end, rewind = window.position + len(window.tokens) + further(window), self._traits.rewind
        short = len(window.tokens) <= rewind + 1
        if not self._traits.pipelined:
            self.floor = window.position + 1 if short else end
        elif self._traits.drafts_only and not (short and window.outputs):
            self.floor = end
        else:
            final = self._traits.drafts_only and window.position < self._end
            self.floor = max(min(self.floor, window.position), end - rewind)
            self.floor = max(self.floor, window.position if final else 0)
        self._end = self._next = end
        if self.checkpoints:
            self._drop_after(window.position)
        if window.checkpoint is not None:  # it is of no use until `confirmed` has reached it
            self.checkpoints[window.checkpoint] = end - further(window)

    def _drop_after(self, position: int) -> None:
        self.checkpoints = {n: at for n, at in self.checkpoints.items() if at <= position}

    def lose_track(self) -> None:
        """Some stages may have computed windows that others skipped."""
        if self.floor > 0:
            self.floor = math.inf

    def go_back(self, position: int) -> None:
        """Record a move that drops all from here on."""
        final = self._traits.drafts_only or not self._traits.pipelined
        if position < self.floor or (final and position < self._end):
            self.floor = position
        self.confirmed = self._end = position
        self._drop_after(position)

    def become(self, copy: Prefix) -> None:
        """Record a move from a source. Nothing is confirmed until a window has followed it."""
        self.floor, self.checkpoints, self.branches = copy.floor, copy.checkpoints, copy.branches
        self.confirmed, self._end = 0, copy.confirmed

    def open(self, caller: str | None, tokens: Sequence[int], start: int, messages: int) -> None:
        self.busy, self.caller, self.tokens, self.messages = True, caller, tokens, messages
        self.confirmed = min(self.confirmed, start)
        self._drop_after(start)
        self.branches = {at for at in self.branches if at <= start}
        self.planned, self._next = set(), start


class Slots:
    def __init__(
        self, options: StageOptions, traits: Traits, notes: Mapping[str, bytes] | None = None
    ) -> None:
        """`notes` are those of the prefixes that were saved earlier. None: none can be saved."""
        self.all = [Slot(number, traits) for number in range(options.slots)]
        self.saves = traits.copies and notes is not None
        self.saved = Saved(notes or {})
        self.moves: list[Move] = []
        """For the next frame."""
        self._copies = traits.copies
        self._rewinds_freely = traits.rewind >= options.context
        self._requests = 0

    def is_coming(self, caller: str | None, tokens: Sequence[int]) -> bool:
        """Whether to wait for a running request to compute more of these tokens than any has."""
        if not self._copies:
            return False
        coming = 0
        for slot in self.all:
            most = min(len(tokens), len(slot.tokens)) - 1
            common = slot.common(caller, tokens, most) if slot.busy else 0
            if not self._rewinds_freely and common:
                slot.branch_at(common)
                common = max((at for at in slot.planned if at <= common), default=0)
            coming = max(coming, common if common > slot.confirmed else 0)
        return coming > 0 and coming >= self._best_source(caller, tokens, True)[1] + WORTH_A_COPY

    def take(
        self,
        caller: str | None,
        tokens: Sequence[int],
        prompt_length: int,
        message_ends: Sequence[int] = (),
        from_saved: bool = True,
    ) -> tuple[Slot, int]:
        """A free slot for these tokens, and where to start in it. No caller means no reuse.

        It is the one that saves the most, less what it would cost to lose the prompt that it
        holds. So a short request does not cut down a long conversation that begins as it does.
        """
        self._requests += 1
        gain, position, source = self._best_source(caller, tokens, from_saved)
        parted = self._parted(caller, tokens)

        def worth(slot: Slot) -> float:
            shared = slot.shared(caller, tokens)
            lost = max(min(slot.messages, slot.confirmed) - shared, 0)
            age = self._requests - slot.last_used
            return max(slot.start_for(shared), gain) - lost * math.pow(0.5, age / HALF_LIFE)

        slot = max((slot for slot in self.all if not slot.busy), key=worth)
        shared = slot.shared(caller, tokens)
        origin = self.all[source] if isinstance(source, int) else self.saved.prefixes.get(source)
        if shared < slot.messages and slot.confirmed - shared >= WORTH_A_COPY:
            self.save(slot)
        slot.epoch += 1
        slot.loaded, start = None, slot.start_for(slot.shared(caller, tokens))
        if origin and origin is not slot and gain > start:
            start, slot.loaded = position, source if isinstance(source, str) else None
            slot.become(self._copy(origin, start))
            place = slot.number, slot.epoch, start
            self.moves.append(
                Load(*place, source) if isinstance(source, str) else Fork(*place, source)
            )
            self.saved.use(slot.loaded)
        messages = message_ends[-1] if message_ends else prompt_length - 1
        slot.open(caller, tokens, start, 0 if caller is None else messages)
        slot.last_used = self._requests
        if caller is not None and not self._rewinds_freely:
            self._plan(slot, start, prompt_length, message_ends, parted)
        return slot, start

    def _best_source(
        self, caller: str | None, tokens: Sequence[int], from_saved: bool
    ) -> tuple[float, int, int | str]:
        """What a copy would gain in tokens, where the prompt would then start, and its source."""
        if not self._copies:
            return 0, 0, ""
        found: list[tuple[float, int, int | str]] = [(0, 0, "")]
        for slot in self.all:  # which must not be changed, so its own way back is of no use
            shared = slot.shared(caller, tokens)
            start = shared if self._rewinds_freely else slot.checkpoint_for(shared)
            found.append((_gain(slot, start), start, slot.number))
        for key, prefix in reversed(self.saved.prefixes.items()) if from_saved else ():
            start = prefix.start_for(prefix.shared(caller, tokens))
            found.append((_gain(prefix, start) - 1, start, key))
        return max(found, key=lambda each: each[0])

    def _parted(self, caller: str | None, tokens: Sequence[int]) -> int:
        """The furthest point at which an earlier prompt's messages differ from these tokens."""
        if self._rewinds_freely:
            return 0
        others = (*self.all, *self.saved.prefixes.values())
        common = ((other.common(caller, tokens, other.messages), other) for other in others)
        return max((at for at, other in common if at < other.messages), default=0)

    def _plan(self, slot: Slot, start: int, prompt: int, ends: Sequence[int], parted: int) -> None:
        """Checkpoints after the first message, before the last, and near the prompt's end."""
        marks = (*ends[:1], parted, *ends[-2:-1], prompt - CHECKPOINT_MARGIN)
        taken = [start]
        for at in marks:
            if start < at < prompt and not any(0 <= at - other < WORTH_A_COPY for other in taken):
                taken.append(at)
        slot.planned = set(taken[1:])
        slot.branches |= {*ends[:1], parted} & {*taken, *slot.checkpoints.values()} - {0}

    def _copy(self, prefix: Prefix, end: int) -> Prefix:
        """A copy has the state at its end, and none of what takes a slot back from there."""
        return prefix.copy(end, 0 if self._rewinds_freely else end)

    def save(self, slot: Slot) -> None:
        end, unsaved = slot.start_for(slot.confirmed), slot.unsaved
        slot.unsaved = False
        if not (self.saves and unsaved) or slot.caller is None or end < WORTH_A_COPY:
            return
        if key := self.saved.add(self._copy(slot, end)):
            slot.go_back(end)
            self.moves.append(Save(slot.number, slot.epoch, end, key))

    def set_aside(self, slot: Slot) -> None:
        """Its sequence will go on later, so its answer is worth as much as its prompt."""
        slot.messages, slot.last_used = slot.confirmed, self._requests

    def save_one(self) -> bool:
        """Save a slot that has changed, if there is one. For when the model is idle."""
        if slot := next((s for s in self.all if s.unsaved and not s.busy), None):
            self.save(slot)
        return slot is not None

    def missed(self, slot: Slot) -> None:
        """A stage could not make the slot's move, so the stages now differ in what it holds."""
        self.saved.forget(slot.loaded)
        slot.become(Prefix())
        slot.busy = False
        slot.epoch += 1

    def lead(self, frame: Frame) -> None:
        """Put the moves that have been decided on at the start of this frame."""
        if self.saves and not isinstance(frame.work, Inputs):
            frame.keep = [window.slot for window in frame.windows]
        if self.moves:
            saved, frame.moves = self.saved, [*self.moves, *frame.moves]
            frame.notes, frame.dropped = saved.notes, saved.dropped
            self.moves, saved.notes, saved.dropped = [], {}, []

    def notes(self) -> dict[int, bytes]:
        """For what the stages keep of each slot when their topology fails, wherever they were."""
        return {
            slot.number: msgspec.msgpack.encode(
                slot.copy(slot.confirmed, 0 if self._rewinds_freely else math.inf)
            )
            for slot in self.all
            if self.saves and slot.caller is not None and slot.confirmed
        }


def _gain(source: Prefix, start: int) -> float:
    return start - WORTH_A_COPY - (source.confirmed - start) / COPIES_A_TOKEN
