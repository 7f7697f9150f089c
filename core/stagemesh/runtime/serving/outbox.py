"""A job's steps, between the pipeline and the request that reads them."""

from stagemesh.decoding.steps import Step
from stagemesh.runtime.mailbox import Mailbox


class Outbox(Mailbox[Step]):
    queue_seconds = 0.0
    """How long the job waited for its first frame. It is set as the job ends."""
    _first: float | None = None
    _last = 0.0
    _later = 0

    @property
    def speed(self) -> float:
        """Tokens a second, as `Timings` has it: the first step came with the prompt."""
        seconds = 0.0 if self._first is None else self._last - self._first
        return self._later / seconds if seconds > 0 else 0.0

    def add(self, step: Step, now: float) -> None:
        if step.tokens and self._first is None:
            self._first = now
        elif step.tokens:
            self._last, self._later = now, self._later + len(step.tokens)
        self.put(step)
        if step.finish:
            self.close()
