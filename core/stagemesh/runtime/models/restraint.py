"""Keeps a model from going back and forth between plans."""

import math
from dataclasses import dataclass

from stagemesh.placement.plans import Plan

FIRST_SECONDS, LONGEST_SECONDS = 30.0, 3600.0


@dataclass
class _Backoff:
    """Something that waits four times as long each time, until it has long been left alone."""

    count: int = 0
    until: float = -math.inf

    def happened(self, now: float) -> None:
        self.count = 1 if now > self.until + LONGEST_SECONDS else self.count + 1
        self.until = now + min(FIRST_SECONDS * 4 ** min(self.count - 1, 9), LONGEST_SECONDS)


class Restraint:
    def __init__(self) -> None:
        self._moves: dict[frozenset[str], _Backoff] = {}
        self._failures = _Backoff()

    def moves_to(self, plan: Plan, now: float) -> bool:
        """Whether a model that is ready may move there, which it is then taken to do."""
        earlier = self._moves.setdefault(plan.nodes, _Backoff())
        if allowed := now >= earlier.until:
            earlier.happened(now)
        return allowed

    def never_loaded(self, plan: Plan, now: float) -> None:
        if plan.shares:
            self._failures.happened(now)

    def is_wary(self, now: float) -> bool:
        """Whether to do without shares, as when a firewall or a full disk is in their way."""
        return self._failures.count > 1 and now < self._failures.until
