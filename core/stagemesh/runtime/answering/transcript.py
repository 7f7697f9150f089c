"""What the node that a client called keeps of an answer, so that another head can go on with it."""

from collections import Counter

from msgspec import Struct
from msgspec.structs import replace

from stagemesh.decoding.steps import Step
from stagemesh.requests import (
    CallDelta,
    Delta,
    Embedding,
    Event,
    Reading,
    Sampling,
    Started,
    Tokens,
)
from stagemesh.runtime.faults import unavailable
from stagemesh.runtime.peers.adverts import Identity
from stagemesh.windows import Mix


class Beginning(Struct, frozen=True):
    """What the first head made of the request. Another might have another date, or defaults."""

    prompt: tuple[int, ...]
    sampling: Sampling
    """With its seed."""
    tiles: tuple[int, ...] = ()
    """Where each of its images' tiles starts."""
    dropped: int = 0
    """How many of the chat's messages it leaves out."""
    adapters: Mix = ()


class Transcript(Struct):
    """A head adds to it as it answers. One that is given some takes up the answer from there."""

    weights: Identity | None = None
    """Set once a head has taken the request. No others will do after that."""
    beginning: Beginning | None = None
    steps: list[Step] = []

    def after(self, steps: int, begun: bool) -> "Transcript":
        """What someone lacks who has so many of the steps, and perhaps the beginning."""
        return Transcript(beginning=None if begun else self.beginning, steps=self.steps[steps:])

    def extend(self, more: "Transcript") -> None:
        self.beginning = self.beginning or more.beginning
        self.steps += more.steps


class Delivered:
    """What the client has been given. A later head tells the answer from its start again."""

    def __init__(self) -> None:
        self.embeddings = 0
        self.tokens = 0
        """Events of that kind."""
        self._started = False
        self._given: dict[str | int, list[str]] = {}
        """The pieces of the text, the reasoning, and each call's arguments, by its index."""
        self._logprobs = 0
        self._repeats: dict[str | int, str] = {}
        """What `_given` held when the head changed. That much is not news."""
        self._repeated: Counter[str | int] = Counter()

    def start_over(self) -> None:
        self._repeats = {part: "".join(pieces) for part, pieces in self._given.items()}
        self._repeated.clear()

    def news(self, event: Event) -> Event | None:
        """The part of an event that the client has not had, which it is now taken to have."""
        if isinstance(event, Started):
            again, self._started = self._started, True
            return None if again else event
        if isinstance(event, Reading) and self._given:
            return None
        if isinstance(event, Tokens):
            self._repeated["tokens"] += 1
            if self._repeated["tokens"] <= self.tokens:
                return None
            self.tokens += 1
        self.embeddings += isinstance(event, Embedding)
        if not isinstance(event, Delta):
            return event
        text = self._new("text", event.text)
        reasoning = self._new("reasoning", event.reasoning)
        calls = tuple(filter(None, map(self._new_of_call, event.calls)))
        self._repeated["logprobs"] += len(event.logprobs)
        count = max(self._repeated["logprobs"] - self._logprobs, 0)
        self._logprobs += count
        if not (text or reasoning or calls or count):
            return None
        return replace(
            event,
            text=text,
            reasoning=reasoning,
            calls=calls,
            logprobs=event.logprobs[len(event.logprobs) - count :],
            drafted=max(event.drafted - (len(event.text) - len(text)), 0),
        )

    def _new_of_call(self, call: CallDelta) -> CallDelta | None:
        """A call keeps the id that it was first given."""
        known = call.index in self._repeats
        self._given.setdefault(call.index, [])
        arguments = self._new(call.index, call.arguments)
        if not known:
            return call
        return CallDelta(call.index, arguments) if arguments else None

    def _new(self, part: str | int, piece: str) -> str:
        if repeats := self._repeats.get(part):
            start = self._repeated[part]
            self._repeated[part] += len(piece)
            old = repeats[start : start + len(piece)]
            if not piece.startswith(old):
                raise unavailable(
                    "The model's head was lost, and the next one reads the answer differently. "
                    "Give every node the same chat template."
                )
            piece = piece[len(old) :]
        if piece:
            self._given.setdefault(part, []).append(piece)
        return piece
