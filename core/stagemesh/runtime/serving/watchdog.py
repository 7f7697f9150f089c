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

    def arm(self, now: float, patience: float) -> None:
        self.deadline, self._patience = now + patience, patience

    def disarm(self) -> None:
        self.deadline = math.inf

    async def run(self) -> None:
        while (left := self.deadline - anyio.current_time()) > 0:  # noqa: ASYNC110
            await anyio.sleep(min(left, POLL_SECONDS))
        raise StuckError(f"it made no progress in {self._patience:.0f} s")
