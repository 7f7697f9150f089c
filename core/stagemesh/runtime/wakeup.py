"""An event that can happen again and again."""

import anyio


class Wakeup:
    """Wakes the tasks that wait for it. While none does, `notify` only counts."""

    def __init__(self) -> None:
        self.count = 0
        """A task that awaits something else between two waits compares this, to miss nothing."""
        self._event: anyio.Event | None = None

    def notify(self) -> None:
        self.count += 1
        if event := self._event:
            self._event = None
            event.set()

    async def wait(self) -> None:
        if self._event is None:
            self._event = anyio.Event()
        await self._event.wait()
