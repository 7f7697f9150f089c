"""One request's tokens: those committed, those guessed, and how far they have been sent."""

import math
from collections import deque

from msgspec.structs import replace

from stagemesh.decoding.ahead import further
from stagemesh.decoding.draft import DraftState
from stagemesh.decoding.prefixes import message_ends
from stagemesh.decoding.slots import Slot
from stagemesh.decoding.steps import Job, Step
from stagemesh.decoding.tiles import Placed, Tiles
from stagemesh.windows import Ahead, AnyWindow, Opening, Outcome, TileWindow, Window


class Sequence:
    """A window closes the gap between `sent` and the end of `tokens + draft.guessed`.

    That one rule is a prompt's chunks, a plain token, a draft, and the replay after a failover.
    """

    slot: Slot

    def __init__(self, job: Job) -> None:
        self.job = job
        self.tokens = [*job.prompt, *job.answered]
        self.tiles = Tiles(job.tiles)
        self.marks = self.tiles.marked(self.tokens) if job.tiles else self.tokens
        """The tokens as the prefix cache compares them, in which one image differs from another."""
        self.draft = DraftState()
        self.sent = 0
        self.returns: deque[float] = deque()
        """When each of its windows in flight should be back."""
        self.cached: int | None = None
        self.began = math.inf
        """When its first window was sent."""
        self.chunk = 0
        self.strikes = 0
        """Stages that have crashed under it since it last made progress."""
        self.excused = False
        """Whether, in that time, a node has gone silent under it."""
        self.misses = 0
        """Saved prefixes that it was to start from, and that a stage did not have."""
        self._opened = False

    def start(self, slot: Slot, position: int) -> None:
        self.slot, self.sent, self._opened = slot, position, False
        if self.cached is None:
            self.cached = position
        self.returns.clear()
        self.draft.withdraw()

    @property
    def message_ends(self) -> list[int]:
        return message_ends(self.job.prompt, self.job.ends)

    @property
    def behind(self) -> int:
        """Committed tokens that have not been sent."""
        return max(len(self.tokens) - self.sent, 0)

    @property
    def ready(self) -> int:
        """How many of those could share the next window. None can while it waits for a tile."""
        return self.tiles.stretch(self.sent, self.behind) if self.job.tiles else self.behind

    @property
    def placed(self) -> Placed | None:
        """The tile that its next window is of."""
        return self.tiles.at(self.sent) if self.job.tiles else None

    @property
    def room(self) -> int:
        """How many more guesses could still be part of the answer."""
        end = len(self.job.prompt) + self.job.max_tokens
        return end - 1 - len(self.tokens) - len(self.draft.guessed)

    def goes_with(self, other: "Sequence") -> bool:
        """Whether one pass through the weights can compute windows of both."""
        return type(other) is type(self) and other.job.adapters == self.job.adapters

    def group(self, waiting: list["Sequence"], width: int, share: int) -> list["Sequence"]:
        """Who goes in a frame that it leads: up to `share` answers and a prompt, or one tile."""
        if self.placed:
            return [self]
        alike = [other for other in waiting if self.goes_with(other) and not other.placed]
        answers = [other for other in alike if other.behind == 1][: min(share, width // 2)]
        return answers + [other for other in alike if other.behind > 1][:1]

    def cut(self, room: int) -> tuple[int, int | None]:
        """How many committed tokens to send, and the checkpoint to save after them."""
        ready, placed = self.ready, self.placed
        if placed and placed.tile.two_way:
            return ready, self.slot.cut(self.sent, ready)[1]
        pieces = math.ceil(ready / self.chunk)
        return self.slot.cut(self.sent, min(math.ceil(ready / pieces), room))

    def send(
        self, committed: int, drafted: int = 0, checkpoint: int | None = None, ahead: int = 0
    ) -> AnyWindow:
        """So many of the committed tokens that are next, then so many of the draft on offer."""
        window = self._window(committed, drafted, checkpoint, ahead)
        if self.job.adapters:
            window = replace(window, adapters=self.job.adapters)
        self.sent += len(window.tokens)
        self.slot.sent(window)
        return window

    def _window(
        self, committed: int, drafted: int, checkpoint: int | None, ahead: int
    ) -> AnyWindow:
        place, job = (self.slot.number, self.slot.epoch, self.sent), self.job
        tokens = self.tokens[self.sent : self.sent + committed]
        tile, lag = self.tiles.part(self.sent, committed) if job.tiles else (None, 0)
        if tile:
            return TileWindow(*place, tokens, tile, checkpoint, lag)
        outputs, opening = 0, None
        if committed == self.behind:
            tokens += self.draft.take(drafted)
            outputs = drafted + min(committed, 1)
            if not self._opened:
                answer = self.tokens[len(job.prompt) :]
                opening = Opening(job.sampling, job.constraint, answer, self._penalized())
                self._opened = True
        going = Ahead(outputs + ahead) if ahead else None
        return Window(*place, tokens, outputs, opening, checkpoint, going, lag=lag)

    def fits(self, window: AnyWindow, outcome: Outcome) -> bool:
        most = window.outputs + further(window)
        return min(most, 1) <= len(outcome.tokens) <= most

    def commit(self, window: AnyWindow, outcome: Outcome) -> Step | None:
        """Take the outcome of its oldest window in flight."""
        self.returns.popleft()
        if not window.outputs:
            self.slot.confirmed = window.position + len(window.tokens)
            if self.job.progress and len(self.tokens) == len(self.job.prompt):
                return Step(tokens=(), cached=self.cached or 0, read=self.slot.confirmed)
            return None
        self.strikes, self.excused = 0, False
        return self._step(window, outcome)

    def _step(self, window: AnyWindow, outcome: Outcome) -> Step:
        tokens = outcome.tokens
        drafted = min(len(self.draft.guessed), window.outputs)
        accepted = self.draft.verify(tokens)
        self.tokens += tokens
        if self.marks is not self.tokens:
            self.marks += tokens
        self.slot.confirmed = len(self.tokens) - 1
        if accepted < len(tokens):
            if self.returns:
                self.slot.epoch += 1
                self.returns.clear()
            self.sent = len(self.tokens) - 1

        ended = tokens[-1] in self.job.ends and not self.job.sampling.ignore_eos
        full = len(self.tokens) >= len(self.job.prompt) + self.job.max_tokens
        return Step(
            tokens=tokens,
            accepted=accepted,
            drafted=drafted,
            cached=self.cached or 0,
            logprobs=outcome.logprobs,
            finish="stop" if ended else "length" if full else None,
        )

    def _penalized(self) -> list[int]:
        text = [token for token in self.marks[: len(self.job.prompt)] if token >= 0]
        return list(self.job.sampling.looked_at(text))
