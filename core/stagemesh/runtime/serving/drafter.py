"""Calls one sequence's drafter so that, whatever it does, it loses its own drafts and no more."""

from collections.abc import Iterator
from contextlib import contextmanager
from operator import index
from typing import cast

import structlog
from msgspec import Struct, field

from stagemesh.decoding.acceptance import Source
from stagemesh.decoding.sequence import Sequence
from stagemesh.errors import StageError
from stagemesh.proposer import (
    BatchProposer,
    Begins,
    Draft,
    Drafter,
    Ends,
    Follower,
    Learns,
    Proposer,
)

log = structlog.get_logger()

NOTHING = Draft()


class BadDraftError(Exception):
    """What a proposer did against its contract."""


class Inline(Struct, frozen=True):
    """A proposer that serves one model, with the record of its drafts. It is asked at once."""

    name: str
    proposer: Proposer
    source: Source = field(default_factory=Source)


class Threaded(Struct, frozen=True):
    """The same, asked on a thread."""

    name: str
    proposer: Proposer
    source: Source = field(default_factory=Source)


class Batched(Struct, frozen=True):
    """The same, asked in turns with the head's stage."""

    name: str
    proposer: BatchProposer
    source: Source = field(default_factory=Source)


Hired = Inline | Threaded | Batched


class SequenceDrafter:
    """One sequence's drafter, and how much it has been told."""

    drafter: Follower

    def __init__(self, hired: Hired, sequence: Sequence, vocabulary: int) -> None:
        self.hired = hired
        self.sequence = sequence
        self.told = 0
        self.broken = False
        self._vocabulary = vocabulary
        self._opened = False
        self._learner: Learns | None = None

    def tell(self, committed: int, verdict: tuple[int, int] | None = None) -> None:
        """Bring the drafter up to so many committed tokens."""
        start, self.told = self.told, max(self.told, committed)
        if self.broken:
            return
        with self.guarded():
            if not self._opened:
                job = self.sequence.job
                self.drafter = self.hired.proposer.open(job.alias or job.caller)
                self._opened = True
                if isinstance(self.drafter, Begins):
                    self.drafter.begin(self.sequence.job.brief)
                self._learner = self.drafter if isinstance(self.drafter, Learns) else None
            if start < committed:
                self.drafter.extend(self.sequence.tokens[start:committed])
            if verdict and self._learner:
                self._learner.verified(*verdict)

    def verdict(self) -> tuple[int, int] | None:
        return self.sequence.draft.verdicts.pop(self.hired.source, None)

    def propose(self, guessed: list[int], limit: int) -> Draft:
        if not self.broken:
            with self.guarded():
                return self.checked(
                    cast(Drafter, self.drafter).propose(list(guessed), limit), limit
                )
        return NOTHING

    def end(self) -> None:
        if self._opened and isinstance(self.drafter, Ends):
            with self.guarded():
                self.drafter.end()
        self._opened, self.broken = False, True

    def checked(self, draft: Draft, limit: int) -> Draft:
        tokens = list(map(index, draft.tokens[:limit]))
        if not tokens:
            return NOTHING
        if min(tokens) < 0 or max(tokens) >= self._vocabulary:
            raise BadDraftError("drafted an id that is not a token's")
        if draft.chances is None:
            return Draft(tokens)
        if len(draft.chances) < len(tokens):
            raise BadDraftError("gave fewer chances than tokens")
        return Draft(tokens, [float(chance) for chance in draft.chances[: len(tokens)]])

    @contextmanager
    def guarded(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.give_up(error)

    def give_up(self, error: Exception) -> None:
        self.broken = True
        # Only a plugin's error's type: its text might quote the prompt.
        cause = (
            str(error) if isinstance(error, StageError | BadDraftError) else type(error).__name__
        )
        about = {"proposer": self.hired.name, "request": self.sequence.job.request}
        log.warning("no more drafts for this request", error=cause, **about)
