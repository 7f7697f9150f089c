"""What a slot of the draft model holds, and where the next window in it may start."""

from collections.abc import Sequence

from stagemesh import StageOptions, Traits, Window

ENOUGH_REWIND = 32
"""A model that can go back this far needs no checkpoints, and is not asked to run further ahead."""


class Slot:
    """It is brought up to a sequence's committed tokens and guesses, by position alone."""

    def __init__(self, number: int, options: StageOptions, traits: Traits) -> None:
        self.number = number
        self.owner: object = None
        self.caller: str | None = None
        self._width = options.width
        self._rewind = traits.rewind if traits.pipelined and traits.rewind >= ENOUGH_REWIND else 0
        self.rewinds_freely = self._rewind >= options.context
        self.clear()

    def clear(self) -> None:
        self._held: list[int] = []
        self._agreed: int | None = None
        """How much of that is known to be the owner's committed tokens."""
        self._floor = 0
        """The earliest position that it can go back to, but for the start and the checkpoint."""
        self._checkpoint = 0

    def hand_to(self, owner: object, caller: str | None) -> None:
        """It keeps what the same caller left in it."""
        if caller is None or caller != self.caller:
            self.clear()
        self.owner, self.caller, self._agreed = owner, caller, None

    def shared(self, committed: list[int]) -> int:
        low, high = 0, min(len(self._held), len(committed))
        while low < high:
            middle = (low + high + 1) // 2
            same = self._held[low:middle] == committed[low:middle]
            low, high = (middle, high) if same else (low, middle - 1)
        return low

    def room(self, guessed: int) -> int:
        """How many more guesses it could compute, and take back, after so many."""
        return min(self._rewind or self._width, self._width) - 1 - guessed

    def start(self, committed: list[int], guessed: Sequence[int]) -> int:
        """The last token is always left to compute, to give an output."""
        held = self._held
        at = self.shared(committed) if self._agreed is None else self._agreed
        for token in (*committed[at : len(held)], *guessed):
            if at == len(held) or held[at] != token:
                break
            at += 1
        self._agreed = min(at, len(committed))
        at = min(at, len(committed) + len(guessed) - 1)
        if at == len(held) or self.rewinds_freely:
            return at
        # Going back may be final, so it goes to where no later miss can lie behind it.
        at = min(at, len(committed) - 1)
        return at if at >= self._floor else self._checkpoint if self._checkpoint <= at else 0

    def reading(self, committed: list[int], guessed: Sequence[int], room: int) -> Window | None:
        """A window of committed tokens, if one must come before the rest fit so much room."""
        start, settled = self.start(committed, guessed), len(committed) - 1
        if start >= settled or (self._rewind and len(committed) + len(guessed) - start <= room):
            return None
        tokens = committed[start : min(settled, start + self._width)]
        return Window(self.number, 0, start, tokens, checkpoint=None if self._rewind else 0)

    def record(self, window: Window, sampled: Sequence[int], committed: int) -> None:
        """All that was sampled has been computed too, but for the last token."""
        end = window.position + len(window.tokens)
        hinted = max(window.outputs - 1, 0)
        self._held[window.position :] = (
            *window.tokens[: len(window.tokens) - hinted],
            *sampled[:-1],
        )
        self._agreed = min(self._agreed or 0, window.position)
        self._floor = max(len(self._held) - self._rewind, min(end, committed - 1))
        if window.checkpoint is not None or window.position < self._checkpoint:
            self._checkpoint = 0 if window.checkpoint is None else end
