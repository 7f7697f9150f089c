"""How long a guest, a model that was loaded on request, stays. Events in, no tasks or clocks."""

ARRIVAL_SECONDS = 2.0
"""How long a guest that is ready holds its place for the requests that waited for it."""


class Stay:
    def __init__(self, keep_alive: float, now: float) -> None:
        self.leaving = False
        """Another model needs its memory. It takes no more requests, and ends with the last."""
        self.requests = 0
        self.waiters = 0
        """Requests, anywhere in the mesh, that wait for it to be ready."""
        self._keep_alive = keep_alive
        self._used = now
        self._proven = False
        self._expected = 0
        self._expected_until = now

    def idle(self, now: float) -> float:
        return 0.0 if self.requests else now - self._used

    def left(self, now: float) -> float:
        """Seconds until it expires, if nothing asks for it."""
        return max(self._keep_alive - self.idle(now), 0.0)

    def admitted(self, now: float) -> None:
        """A waiter has been told that it is ready."""
        self._expected = self._expected * (now < self._expected_until) + 1
        self._used, self._expected_until = now, now + ARRIVAL_SECONDS

    def began(self, keep_alive: float | None = None) -> None:
        if keep_alive is not None:
            self._keep_alive = keep_alive
        self.requests += 1
        self._expected = max(self._expected - 1, 0)

    def ended(self, now: float) -> None:
        self.requests -= 1
        self._used = now

    def is_over(self, now: float, *, ready: bool, proven: bool, wanted_away: bool) -> bool:
        """Those who waited for a load are served before it gives way, so each load is progress."""
        if not self._proven:  # its time starts once it is ready
            self._proven, self._used = proven, now
        owed = bool(self._expected) and now < self._expected_until
        owed |= bool(self.waiters) and not self.leaving
        self.leaving = wanted_away and proven and not owed
        if self.requests or owed:
            return False
        return proven and (self.leaving or not ready or not self.left(now))
