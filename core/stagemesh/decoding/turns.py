"""Whose turn it is: at a slot, in the queue, and in a frame. A caller who is alone has them all."""

import math
from collections import Counter, abc
from dataclasses import dataclass
from itertools import count, islice

from stagemesh.decoding.controller import CHUNK_SECONDS
from stagemesh.decoding.sequence import Sequence
from stagemesh.fairness import HALF_LIFE, RecentWork

TURN_SECONDS = 1.0
"""Where callers outnumber slots, the least work that one has in a slot before it goes round."""

TURN_PER_RETURN = 40
"""A turn is also this many times as long as it took to bring its answer back."""


@dataclass
class _Caller:
    """One that has requests here."""

    ticket: int
    """From when it came, or was last given a slot."""
    requests: int = 0
    new: bool = True
    """It has had no slot since it came."""
    began: float = math.inf
    """When the first frame was sent for any of its requests that have ended."""
    run: float = 0.0
    """Seconds of work since it was last given one."""
    safe: float = 0.0
    """Until it has run for so long, not even a newcomer takes its last slot."""
    turn: float = 0.0
    """Likewise for any other caller."""


class Turns:
    def __init__(self) -> None:
        self.shared = False
        """Whether several callers are here, or were just now. If not, no work is counted."""
        self._callers: dict[str, _Caller] = {}
        self._work = RecentWork()
        self._tickets = count()
        self._uncounted: str | None = None
        """The caller that was alone until just now."""

    def requests_of(self, caller: str) -> int:
        return self._callers[caller].requests if caller in self._callers else 0

    def join(self, caller: str) -> None:
        if caller not in self._callers:
            if self._callers and not self.shared:
                self.shared, (self._uncounted,) = True, self._callers
            self._callers[caller] = _Caller(next(self._tickets))
        self._callers[caller].requests += 1

    def leave(self, sequence: Sequence) -> None:
        own = self._callers[sequence.job.caller]
        own.requests, own.began = own.requests - 1, min(own.began, sequence.began)
        if not own.requests:
            del self._callers[sequence.job.caller]
        if not self._callers:
            self.shared, self._work = False, RecentWork()

    def catch_up(self, active: list[Sequence], now: float) -> None:
        """A caller that was alone has had all the time since its first frame."""
        alone, self._uncounted = self._uncounted, None
        if alone in self._callers:
            starts = [sequence.began for sequence in active if sequence.job.caller == alone]
            self.worked(alone, min(now - min(now, self._callers[alone].began, *starts), HALF_LIFE))

    def worked(self, caller: str, seconds: float) -> None:
        self._work.add(caller, seconds)
        self._callers[caller].run += seconds
        self.shared = len(self._callers) > 1 or len(self._work.seconds) > 1

    def started(self, caller: str, prompt_seconds: float) -> None:
        """Of several newcomers, each has time for its first token before the next takes over."""
        first = self.shared and self._callers[caller].new
        self._seat(caller, min(2 * prompt_seconds, TURN_SECONDS) if first else 0, TURN_SECONDS)

    def resumed(self, caller: str, lost_seconds: float, copy_seconds: float) -> None:
        """An answer that has to compute some tokens again is given time to get further."""
        turn = max(TURN_SECONDS, TURN_PER_RETURN * (lost_seconds + copy_seconds))
        self._seat(caller, 2 * lost_seconds, turn)

    def _seat(self, caller: str, safe: float, turn: float) -> None:
        own = self._callers[caller]
        own.ticket, own.new, own.run, own.safe, own.turn = next(self._tickets), False, 0, safe, turn

    def line(
        self, queued: abc.Iterable[Sequence], active: list[Sequence], most: int | None = None
    ) -> list[Sequence]:
        """Who gets the next slots: the caller that would hold the fewest, then that had least."""
        if not self.shared:
            return list(islice(queued, most))
        held, ranks = _held(active), {}
        for sequence in queued:
            caller = sequence.job.caller
            ranks[sequence] = held[caller], self._work[caller], self._callers[caller].ticket
            held[caller] += 1
        return sorted(ranks, key=ranks.__getitem__)[:most]

    def giving_way(self, caller: str, active: list[Sequence]) -> list[Sequence]:
        """The sequences of the caller, if there is one, that owes this one a slot."""
        held = _held(active)
        answers = [sequence for sequence in active if not sequence.job.embed]
        owing = [
            other
            for other in _held(answers)
            if held[other] > held[caller] + 1 or (not held[caller] and self._is_due(caller, other))
        ]
        most = max(owing, key=lambda other: (held[other], self._work[other]), default=None)
        return [sequence for sequence in answers if sequence.job.caller == most]

    def _is_due(self, caller: str, holder: str) -> bool:
        """Whether one who has no slot may have the other's only one."""
        other = self._callers[holder]
        least = other.safe if self._callers[caller].new else other.turn
        return other.run >= least and self._work[caller] <= self._work[holder]

    def in_order(self, sequences: list[Sequence]) -> list[Sequence]:
        return sorted(sequences, key=lambda sequence: self._work[sequence.job.caller])

    def for_frame(self, ready: list[Sequence]) -> list[Sequence]:
        """Of sequences in order. A token costs a frame little, but a prompt waits for its turn."""
        most = self._work[ready[0].job.caller] + CHUNK_SECONDS
        return [s for s in ready if s.behind == 1 or self._work[s.job.caller] <= most]


def _held(active: list[Sequence]) -> Counter[str]:
    return Counter(sequence.job.caller for sequence in active)
