"""Fails a stage that has work and makes no progress."""

import math

import anyio

from stagemesh.errors import StageError

POLL_SECONDS = 5.0


class StuckError(StageError):
    """A stage has spent far more time on its work than that should take."""


class Watchdog:
    """It polls, because setting and clearing a timer for each frame would slow every token."""

    def __init__(self) -> None:
        self.deadline = math.inf
        self._patience = 0.0
        self.feeds = self._seen = 0

    def arm(self, now: float, patience: float) -> None:
        self.deadline, self._patience = now + patience, patience

    def disarm(self) -> None:
        self.deadline = math.inf

    def feed(self) -> None:
        """The work has made progress, so the wait starts again. Any thread may call this."""
        self.feeds += 1

    async def run(self) -> None:
        while (left := self.deadline - anyio.current_time()) > 0:
            await anyio.sleep(min(left, POLL_SECONDS))
            if self._seen != self.feeds:
                self._seen = self.feeds
                self.deadline = max(self.deadline, anyio.current_time() + self._patience)
        raise StuckError(f"it made no progress in {self._patience:.0f} s")
