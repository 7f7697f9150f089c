"""A job's steps, between the pipeline and the request that reads them."""

from stagemesh.decoding.steps import Step
from stagemesh.runtime.mailbox import Mailbox


class Outbox(Mailbox[Step]):
    queue_seconds = 0.0
    """How long the job waited for its first frame. It is set as the job ends."""
    _tokens = 0
    _first = _last = 0.0

    @property
    def speed(self) -> float:
        """Tokens a second, as `Timings` has it: the first token came with the prompt."""
        return (self._tokens - 1) / (self._last - self._first) if self._last > self._first else 0.0

    def add(self, step: Step, now: float) -> None:
        if step.tokens:
            self._first, self._last = self._first if self._tokens else now, now
            self._tokens += len(step.tokens)
        self.put(step)
        if step.finish:
            self.close()
