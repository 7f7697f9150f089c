"""Runs a proposer that may be slow on a thread, beside the frames and not between them."""

import threading
from collections.abc import Callable
from functools import partial

import anyio
from anyio import to_thread

from stagemesh.decoding.scheduler import Scheduler
from stagemesh.proposer import Draft
from stagemesh.runtime.serving.drafter import NOTHING, SequenceDrafter
from stagemesh.runtime.wakeup import Wakeup

GRACE, MOST_PATIENCE = 0.02, 3.0
"""In plain tokens' time, how long a lone stream waits for a draft: at least and at most. Between
the two, it waits for half of what drafts have been saving, if they have been coming by then."""

BACKLOG = 256
"""Sequences that have ended, and that a proposer which is stuck will still be told of."""


class ThreadedProposer:
    def __init__(self) -> None:
        self._waiting: dict[SequenceDrafter, bool] = {}
        """Whether each one's sequence has ended."""
        self._work, self._done = Wakeup(), Wakeup()
        self._running = threading.Lock()
        self._busy = False
        self._seconds = 0.0
        self._accepted = 0.0
        """Both are of a recent draft."""

    def want(self, drafter: SequenceDrafter, ended: bool = False) -> None:
        self._waiting[drafter] = ended
        if len(self._waiting) > BACKLOG:
            del self._waiting[next(iter(self._waiting))]
        self._work.notify()

    async def wait_if_worthwhile(self, token_seconds: float) -> None:
        patience = token_seconds * min(GRACE + self._accepted / 2, MOST_PATIENCE)
        if not self._busy and self._seconds < patience:
            with anyio.move_on_after(patience):
                while self._waiting or self._busy:
                    await self._done.wait()

    async def serve(self, scheduler: Scheduler, drafted: Callable[[], None]) -> None:
        while True:
            while not self._waiting:
                await self._work.wait()
            drafter = next(iter(self._waiting))
            self._busy = True
            try:
                if await self._turn(scheduler, drafter, self._waiting.pop(drafter)):
                    drafted()
            finally:
                self._busy = False
                self._done.notify()

    async def _turn(self, scheduler: Scheduler, drafter: SequenceDrafter, ended: bool) -> bool:
        sequence, source = drafter.sequence, drafter.hired.source
        committed, verdict, start = len(sequence.tokens), drafter.verdict(), anyio.current_time()
        lookup = scheduler.lookup(sequence, source) if sequence in scheduler.active else None
        call = partial(self._call, drafter, committed, verdict, lookup, ended)
        draft = await to_thread.run_sync(call, abandon_on_cancel=True)
        if lookup:
            seconds = anyio.current_time() - start
            scheduler.counters.lookups += 1
            scheduler.counters.lookup_seconds += seconds
            self._seconds += (seconds - self._seconds) / 4
            self._accepted += ((verdict or (0, 0))[0] - self._accepted) / 8
            sequence.draft.add(source, lookup[0], draft, sequence.tokens[committed:])
        return bool(draft.tokens)

    def _call(
        self,
        drafter: SequenceDrafter,
        committed: int,
        verdict: tuple[int, int] | None,
        lookup: tuple[list[int], int] | None,
        ended: bool,
    ) -> Draft:
        with self._running:  # a call that was abandoned with its topology may still be running
            drafter.tell(committed, verdict)
            if ended:
                drafter.end()
            return drafter.propose(*lookup) if lookup else NOTHING
