"""Asks proposers for drafts: quick ones at once, slow ones aside, costly ones in turns."""

import time
from collections.abc import Callable, Iterable
from typing import cast

import anyio
from anyio import lowlevel

from stagemesh.decoding.acceptance import Source
from stagemesh.decoding.lookahead import Lookahead, Wish
from stagemesh.decoding.prediction import Predictions
from stagemesh.decoding.scheduler import Scheduler
from stagemesh.decoding.sequence import Sequence
from stagemesh.proposer import Ask
from stagemesh.runtime.serving.drafter import (
    NOTHING,
    BadDraftError,
    Batched,
    Hired,
    Inline,
    SequenceDrafter,
    Threaded,
)
from stagemesh.runtime.serving.threaded import ThreadedProposer

PIECE = 256
"""Tokens that are indexed between two turns of the event loop."""

STUCK_SECONDS, STUCK_TOKENS = 60.0, 100
"""A batch that takes this long, and this many plain tokens' time too, has failed."""


class Drafting:
    def __init__(
        self,
        scheduler: Scheduler,
        proposers: Iterable[Hired],
        vocabulary: int,
        kind: type[SequenceDrafter] = SequenceDrafter,
    ) -> None:
        """At most one of the proposers is batched."""
        self.turn_seconds = 0.0
        """In all, that the batched proposer has taken."""
        self._scheduler = scheduler
        self._hired = list(proposers)
        self._predictions = Inline("prediction", Predictions())
        self._vocabulary = vocabulary
        self._kind = kind
        self._drafters: dict[Sequence, list[SequenceDrafter]] = {}
        slow = (h for h in self._hired if isinstance(h, Threaded))
        self._threads = {hired.source: ThreadedProposer() for hired in slow}
        self._batched = next((hired for hired in self._hired if isinstance(hired, Batched)), None)
        self._lookahead = self._batched and Lookahead(scheduler, self._batched.source, self._unread)

    async def open(self, sequence: Sequence) -> None:
        serving = [*[self._predictions] * bool(sequence.job.brief.prediction), *self._hired]
        drafters = [self._kind(hired, sequence, self._vocabulary) for hired in serving]
        self._drafters[sequence] = drafters
        for drafter in drafters:
            if thread := self._threads.get(drafter.hired.source):
                thread.want(drafter)
                continue
            while drafter.told < len(sequence.tokens):
                drafter.tell(min(drafter.told + PIECE, len(sequence.tokens)))
                await lowlevel.checkpoint()

    def close(self, sequence: Sequence) -> None:
        for drafter in self._drafters.pop(sequence, ()):
            if thread := self._threads.get(drafter.hired.source):
                thread.want(drafter, ended=True)
                continue
            if drafter.told >= len(sequence.job.prompt):
                drafter.tell(len(sequence.tokens), drafter.verdict())
            drafter.end()

    async def serve(self, drafted: Callable[[], None]) -> None:
        """Run the proposers that need a thread, and call back whenever one has a draft."""
        async with anyio.create_task_group() as tasks:
            for thread in self._threads.values():
                tasks.start_soon(thread.serve, self._scheduler, drafted)

    async def before_frame(self, now: Callable[[], float]) -> None:
        """Each source may continue another's draft, for as long as that is worth the wait."""
        scheduler = self._scheduler
        self._look_up()
        while self._lookahead and (wishes := self._lookahead.before_frame(now())):
            await self._take_turn(self._lookahead, wishes)
            self._look_up()
        for source, thread in self._threads.items():
            drafters = [d for s in scheduler.active if (d := self._drafter(s, source))]
            for drafter in drafters:
                thread.want(drafter)
            if len(scheduler.active) == 1 and scheduler.active[0].behind == 1:
                await thread.wait_if_worthwhile(scheduler.costs.trip(1))

    async def when_idle(self, now: float) -> bool:
        """False if there was nothing to do."""
        if self._lookahead and (wishes := self._lookahead.when_idle(now)):
            await self._take_turn(self._lookahead, wishes)
            return True
        return False

    def _look_up(self) -> None:
        scheduler, counters = self._scheduler, self._scheduler.counters
        for sequence in scheduler.active:
            quick = [d for d in self._drafters.get(sequence, ()) if isinstance(d.hired, Inline)]
            for _ in range(2):  # and again, for one that was overruled to follow the other
                for drafter in quick:
                    source = drafter.hired.source
                    if self._ready(drafter) and (lookup := scheduler.lookup(sequence, source)):
                        start = time.perf_counter()
                        drafter.tell(len(sequence.tokens), drafter.verdict())
                        sequence.draft.add(source, lookup[0], drafter.propose(*lookup))
                        counters.lookups += 1
                        counters.lookup_seconds += time.perf_counter() - start

    def _ready(self, drafter: SequenceDrafter) -> bool:
        return not drafter.broken and len(drafter.sequence.tokens) - drafter.told <= PIECE

    def _drafter(self, sequence: Sequence, source: Source) -> SequenceDrafter | None:
        drafters = self._drafters.get(sequence, ())
        return next((d for d in drafters if d.hired.source is source and not d.broken), None)

    def _unread(self, sequence: Sequence, guessed: list[int]) -> int | None:
        assert self._batched
        drafter = self._drafter(sequence, self._batched.source)
        # While `open` is telling it the prompt, it is behind by more than it has been asked.
        if drafter and (drafter.told >= len(sequence.job.prompt) or self._ready(drafter)):
            drafter.tell(len(sequence.tokens), drafter.verdict())
            with drafter.guarded():
                proposer = self._batched.proposer
                return None if drafter.broken else int(proposer.unread(drafter.drafter, guessed))
        return None

    async def _take_turn(self, lookahead: Lookahead, wishes: list[Wish]) -> None:
        assert self._batched
        source, proposer = self._batched.source, self._batched.proposer
        drafters = [cast(SequenceDrafter, self._drafter(wish.sequence, source)) for wish in wishes]
        turn = list(zip(drafters, wishes, strict=True))
        asks = [Ask(d.drafter, list(w.guessed), w.limit, w.floor, list(w.hint)) for d, w in turn]
        committed = [drafter.told for drafter in drafters]
        start = anyio.current_time()
        try:
            with anyio.fail_after(max(STUCK_SECONDS, STUCK_TOKENS * self._scheduler.costs.trip(1))):
                answers = zip(turn, await proposer.propose_all(asks), strict=True)
            drafts = [
                d.checked(draft, w.limit) if w.limit else NOTHING for (d, w), draft in answers
            ]
        except Exception as error:
            for drafter in drafters:
                drafter.give_up(error)
            return
        seconds = anyio.current_time() - start
        self.turn_seconds += seconds
        self._scheduler.counters.lookups += len(asks)
        self._scheduler.counters.lookup_seconds += seconds
        for wish, draft, told in zip(wishes, drafts, committed, strict=True):
            wish.sequence.draft.add(source, wish.guessed, draft, wish.sequence.tokens[told:])
        lookahead.observe(wishes, drafts, seconds)
        for drafter, wish in turn:
            if not wish.limit and self._unread(wish.sequence, wish.guessed) == wish.unread:
                drafter.give_up(BadDraftError("reads nothing when it is asked to"))
