"""The head's record of what every stage's cache holds: the prefix cache."""

import math
from collections.abc import Sequence

from stagemesh.backend import Traits
from stagemesh.windows import CHECKPOINTS, Window

HALF_LIFE = 8
"""What a slot holds is worth half as much after this many requests have gone to others."""


class Slot:
    def __init__(self, number: int, traits: Traits) -> None:
        self.number = number
        self.epoch = 0
        self.busy = False
        self.caller: str | None = None
        self.tokens: Sequence[int] = ()
        self.confirmed = 0
        """How many of `tokens` the last stage is known to hold."""
        self.prompt_length = 0
        self.last_used = 0
        self._traits = traits
        self._floor: float = 0
        """The earliest position that a window may start at without a checkpoint."""
        self._end = 0
        """Of the last window sent."""
        self._checkpoints: dict[int, int] = {}

    def shared(self, caller: str, tokens: Sequence[int]) -> int:
        """The length of the prefix that it holds. The last token is left, to give an output."""
        if caller != self.caller:
            return 0
        low, high = 0, min(self.confirmed, len(tokens) - 1)
        while low < high:
            middle = (low + high + 1) // 2
            same = self.tokens[low:middle] == tokens[low:middle]
            low, high = (middle, high) if same else (low, middle - 1)
        return low

    def start_for(self, shared: int) -> int:
        """The latest position, up to `shared`, that every stage can go back to."""
        if shared >= self._floor:
            return shared
        return max((at for at in self._checkpoints.values() if at <= shared), default=0)

    def spare_checkpoint(self) -> int:
        return min(range(CHECKPOINTS), key=lambda number: self._checkpoints.get(number, -1))

    def sent(self, window: Window) -> None:
        self.confirmed = min(self.confirmed, window.position)
        end, rewind = window.position + len(window.tokens), self._traits.rewind
        short = len(window.tokens) <= rewind + 1
        if not self._traits.pipelined:
            self._floor = window.position + 1 if short else end
        elif self._traits.drafts_only and not (short and window.outputs):
            self._floor = end
        else:
            final = self._traits.drafts_only and window.position < self._end
            self._floor = max(min(self._floor, window.position), end - rewind)
            self._floor = max(self._floor, window.position if final else 0)
        self._end = end
        if self._checkpoints:
            self._checkpoints = {
                number: at
                for number, at in self._checkpoints.items()
                if at <= window.position and number != window.checkpoint
            }

    def confirm(self, window: Window, held: int) -> None:
        self.confirmed = held
        if window.checkpoint is not None:
            self._checkpoints[window.checkpoint] = window.position + len(window.tokens)

    def lose_track(self) -> None:
        """Some stages may have computed windows that others skipped."""
        if self._floor > 0:
            self._floor = math.inf


class Slots:
    def __init__(self, count: int, traits: Traits) -> None:
        self.all = [Slot(number, traits) for number in range(count)]
        self._requests = 0

    def take(
        self, caller: str | None, tokens: Sequence[int], prompt_length: int
    ) -> tuple[Slot, int]:
        """A free slot for these tokens, and where to start in it. No caller means no reuse.

        It is the one that saves the most, less what it would cost to lose the prompt that it
        holds. So a short request does not cut down a long conversation that begins as it does.
        """
        self._requests += 1

        def worth(slot: Slot) -> tuple[float, int, Slot]:
            shared = 0 if caller is None else slot.shared(caller, tokens)
            start = slot.start_for(shared)
            lost = max(min(slot.prompt_length, slot.confirmed) - shared, 0)
            age = self._requests - slot.last_used
            return start - lost * 0.5 ** (age / HALF_LIFE), start, slot

        _, start, slot = max((worth(s) for s in self.all if not s.busy), key=lambda w: w[0])
        slot.busy, slot.caller, slot.last_used = True, caller, self._requests
        slot.tokens, slot.confirmed = tokens, start
        slot.prompt_length = 0 if caller is None else prompt_length
        slot.epoch += 1
        return slot, start
