"""Runs a proposer so that, whatever it does, it loses its own drafts and nothing else."""

import threading
from array import array
from collections.abc import Callable
from functools import partial

import anyio
import structlog
from anyio import lowlevel, to_thread

from stagemesh.decoding.sequence import Sequence
from stagemesh.proposer import Draft, Drafter, Proposer

log = structlog.get_logger()

PIECE = 256
"""Tokens that are indexed between two turns of the event loop."""

DEADLINE = 3.0
"""A draft from a thread is waited for this many plain tokens' time."""

TOLERANCE = 0.02
"""The share of the time that a proposer on a thread may waste, to show that it has got better."""

_NOTHING = Draft()


class SequenceDrafter:
    """One sequence's drafter, and how much it has been told."""

    def __init__(self, name: str, proposer: Proposer, sequence: Sequence, vocabulary: int) -> None:
        self.told = 0
        self.sequence = sequence
        self._name = name
        self._proposer = proposer
        self._vocabulary = vocabulary
        self._drafter: Drafter | None = None
        self._broken = False

    def advance(self, committed: int, guessed: list[int], limit: int) -> Draft:
        """Bring the drafter up to `committed` tokens, and then ask it for up to `limit`."""
        start, self.told = self.told, max(self.told, committed)
        if self._broken:
            return _NOTHING
        try:
            if self._drafter is None:
                self._drafter = self._proposer.open(self.sequence.job.caller)
            if start < committed:
                self._drafter.extend(self.sequence.tokens[start:committed])
            return (
                self._checked(self._drafter.propose(guessed, limit), limit) if limit else _NOTHING
            )
        except Exception as error:
            self._broken = True
            # Only the error's type: its text might quote the prompt.
            about = {"proposer": self._name, "request": self.sequence.job.request}
            log.warning("no more drafts for this request", error=type(error).__name__, **about)
            return _NOTHING

    def _checked(self, draft: Draft, limit: int) -> Draft:
        tokens = array("I", list(draft.tokens[:limit])).tolist()
        if not tokens:
            return _NOTHING
        if max(tokens) >= self._vocabulary:
            raise IndexError
        if draft.chances is None:
            return Draft(tokens)
        return Draft(tokens, [float(draft.chances[i]) for i in range(len(tokens))])


class Drafting:
    def __init__(self, name: str, proposer: Proposer, inline: bool, vocabulary: int) -> None:
        self.open = partial(SequenceDrafter, name, proposer, vocabulary=vocabulary)
        self._inline = inline
        self._running = threading.Lock()
        self._credit = 10 * DEADLINE
        """Plain tokens' time that drafts from a thread have saved, less what they have cost."""

    async def catch_up(self, drafter: SequenceDrafter) -> None:
        """Tell the drafter all that is committed: the prompt first, and the whole answer last."""
        tokens = drafter.sequence.tokens
        while self._inline and drafter.told < len(tokens):
            drafter.advance(min(drafter.told + PIECE, len(tokens)), [], 0)
            await lowlevel.checkpoint()
        if drafter.told < len(tokens):
            await self._on_thread(partial(drafter.advance, len(tokens), [], 0), 0.005)

    async def propose(self, drafter: SequenceDrafter, limit: int, token_seconds: float) -> Draft:
        sequence = drafter.sequence
        committed, guessed = len(sequence.tokens), [*sequence.draft.guessed, *sequence.draft.mtp]
        if self._inline:
            ready = committed - drafter.told <= PIECE
            return drafter.advance(committed, guessed, limit) if ready else _NOTHING
        self._credit += TOLERANCE
        if self._credit < 0:
            return _NOTHING
        start = anyio.current_time()
        call = partial(drafter.advance, committed, guessed, limit)
        draft = await self._on_thread(call, max(DEADLINE * token_seconds, 0.02))
        self._credit -= (anyio.current_time() - start) / max(token_seconds, 0.005)
        return draft

    def reward(self, accepted: int) -> None:
        self._credit = min(self._credit + accepted, 30 * DEADLINE)

    async def _on_thread(self, call: Callable[[], Draft], seconds: float) -> Draft:
        def alone() -> Draft:
            if not self._running.acquire(blocking=False):
                return _NOTHING
            try:
                return call()
            finally:
                self._running.release()

        if not self._running.locked():
            with anyio.move_on_after(seconds):
                return await to_thread.run_sync(alone, abandon_on_cancel=True)
        return _NOTHING
