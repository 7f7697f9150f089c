"""One request's tokens: those committed, those guessed, and how far they have been sent."""

from collections import deque

from msgspec.structs import replace

from stagemesh.decoding.draft import DraftState
from stagemesh.decoding.prefixes import message_ends
from stagemesh.decoding.slots import Slot
from stagemesh.decoding.steps import Job, Step
from stagemesh.decoding.tiles import Placed, Tiles
from stagemesh.windows import Opening, Outcome, Window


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
        self.chunk = 0
        self.strikes = 0
        """Stages that have crashed under it since it last made progress."""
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
    def kind(self) -> tuple[bool, bool]:
        """Only sequences of one kind share a frame."""
        return self.job.embed, bool(self.job.lengths)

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

    def window(
        self, committed: int, drafted: int = 0, checkpoint: int | None = None, onward: int = 0
    ) -> Window:
        """So many of the committed tokens that are next, then so many of the draft on offer."""
        tokens = self.tokens[self.sent : self.sent + committed]
        outputs, opening = 0, None
        if committed == self.behind:
            tokens += self.draft.take(drafted)
            outputs = drafted + min(committed, 1)
            if not self._opened and not self.job.embed:
                answer = self.tokens[len(self.job.prompt) :]
                opening = Opening(self.job.sampling, self.job.constraint, answer, self._penalized())
                self._opened = True
        slot, embed = self.slot, self.job.embed
        window = Window(
            slot.number, slot.epoch, self.sent, tokens, outputs, opening, checkpoint, embed, onward
        )
        if self.job.lengths:
            window = replace(window, lengths=self.job.lengths)
        if self.job.tiles:
            tile, lag = self.tiles.part(self.sent, len(tokens))
            window = replace(window, tile=tile, lag=lag)
        self.sent += len(tokens)
        slot.sent(window)
        return window

    def commit(self, window: Window, outcome: Outcome) -> Step | None:
        """Take the outcome of its oldest window in flight."""
        self.returns.popleft()
        if not window.outputs:
            self.slot.confirmed = window.position + len(window.tokens)
            if self.job.progress and len(self.tokens) == len(self.job.prompt):
                return Step(tokens=(), cached=self.cached or 0, read=self.slot.confirmed)
            return None
        self.strikes = 0
        if self.job.embed:
            return Step(tokens=(), embedding=outcome.embedding, finish="stop")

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
        sampling = self.job.sampling
        if sampling.repeat_penalty == 1:
            return []
        text = [token for token in self.marks[: len(self.job.prompt)] if token >= 0]
        count = sampling.repeat_last_n
        return text if count < 0 else text[max(len(text) - count, 0) :]
