"""A proposer guesses the next tokens. A wrong guess costs time, and never changes the answer."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, Protocol, runtime_checkable

from msgspec import Struct

from stagemesh.backend import StageOptions, Traits
from stagemesh.errors import UsageError
from stagemesh.requests import Sampling, Tool
from stagemesh.tokenizer import Tokenizer
from stagemesh.windows import Outcome, Window


class Draft(Struct, frozen=True):
    tokens: Sequence[int] = ()
    chances: Sequence[float] | None = None
    """For each token, the chance that it is right if those before it are. Rough will do: the
    controller learns what each value has been worth."""


class Follower(Protocol):
    """Follows one sequence. Calls to a proposer and its followers never overlap."""

    def extend(self, tokens: Sequence[int]) -> None:
        """Take more committed tokens: the prompt, in pieces, then the answer."""


class Drafter(Follower, Protocol):
    def propose(self, guessed: Sequence[int], limit: int) -> Draft:
        """Up to `limit` tokens to follow the committed ones and then `guessed`.

        `guessed` is in flight and may be wrong, so it must not be remembered.
        """


class Brief(Struct, frozen=True, kw_only=True):
    """What a drafter may know of its request."""

    prompt_length: int = 0
    sampling: Sampling = Sampling()
    """With the seed that the draws will use. In a replay, the trace may have none."""
    tools: tuple[Tool, ...] = ()
    schema: dict[str, Any] | None = None
    prediction: Sequence[int] = ()


# A follower may be any of these three too.


@runtime_checkable
class Begins(Protocol):
    def begin(self, brief: Brief) -> None:
        """Called before `extend`."""


@runtime_checkable
class Learns(Protocol):
    def verified(self, accepted: int, rejected: int) -> None:
        """So many more of its drafted tokens have proved right and wrong, sent or not."""


@runtime_checkable
class Ends(Protocol):
    def end(self) -> None:
        """The sequence is over, however it ended. No call follows."""


class InformedDrafter(Drafter, Begins, Learns, Ends, Protocol):
    pass


class Proposer(Protocol):
    """Serves one model."""

    def open(self, caller: str) -> Drafter:
        """Start a sequence. What one caller's sequences held must never reach another's."""


class Ask(Struct, frozen=True):
    """One sequence's share of a batch."""

    drafter: Follower
    guessed: Sequence[int]
    limit: int
    """0 asks for no draft, but for a short turn at reading what is `unread`."""
    floor: float = 0.0
    """Stop once the draft's chances, multiplied, are below this."""
    hint: Sequence[int] = ()
    """What another proposer expects after `guessed`. It may be quicker to check than to draft."""


class BatchProposer(Protocol):
    """A proposer whose drafts take real compute. It takes turns with the head's stage, and is
    asked only where the time that it was measured to take should be won back."""

    def open(self, caller: str) -> Follower:
        """As `Proposer.open`. A follower's calls must take microseconds for each token."""

    def unread(self, drafter: Follower, guessed: Sequence[int]) -> int:
        """How many tokens it must compute before it can draft after these."""

    async def propose_all(self, asks: Sequence[Ask]) -> Sequence[Draft]:
        """A draft for each. It must not block the event loop, and may be cancelled."""


class DraftStage(Protocol):
    """A small model that runs whole on this node, for a `BatchProposer`."""

    @property
    def tokenizer(self) -> Tokenizer: ...

    @property
    def options(self) -> StageOptions:
        """Settled only once the proposer has been created, as are `traits`."""

    @property
    def traits(self) -> Traits: ...

    async def run(self, windows: Sequence[Window]) -> Sequence[Outcome]:
        """As `Stage.run`. After a `StageError`, every slot is empty."""


def _no_encoder(text: str) -> Sequence[int]:
    raise UsageError("This ProposerContext was built without `encode`.")


class ProposerContext(Struct, frozen=True, kw_only=True):
    """What a proposer is built from. The bounds have been checked against its `ProposerSpec`."""

    tokenizer: Tokenizer
    ngram_min: int = 0
    ngram_max: int = 0
    history_scope: Literal["caller", "request"] = "caller"
    draft_model: DraftStage | None = None
    encode: Callable[[str], Sequence[int]] = _no_encoder
    """Tokenizes a short text in plain code, on any thread. Special tokens are not parsed."""


class NgramBounds(Struct, frozen=True):
    """The match lengths that a proposer allows, and those it uses unless told."""

    lowest: int
    highest: int
    default_min: int
    default_max: int


# A plugin registers a source of drafts as one of these three. Its `name` and `aliases` are its
# `strategy` in the config. With `automatic` above 0 it offers itself to `auto`, which takes the
# highest of each of the three that the model can use.


class ProposerSpec(Struct, frozen=True):
    name: str
    create: Callable[[ProposerContext], Proposer]
    """May raise `UsageError`."""
    aliases: tuple[str, ...] = ()
    ngram: NgramBounds | None = None
    inline: bool = False
    """A promise that every call takes microseconds for each token, so that it may run on the
    event loop. Other proposers get a thread, and what is left of a late draft is used."""
    automatic: int = 0


class BatchSpec(Struct, frozen=True):
    """Its context has a `draft_model`."""

    name: str
    create: Callable[[ProposerContext], BatchProposer]
    aliases: tuple[str, ...] = ()
    automatic: int = 0


class AttachedSpec(Struct, frozen=True):
    """A drafter that reads the model's hidden states, and so runs at the last stage.

    `name` is the `Manifest.attached` that it needs.
    """

    name: str
    tokens: int
    """How long a draft to ask of it."""
    aliases: tuple[str, ...] = ()
    automatic: int = 0


SourceSpec = ProposerSpec | BatchSpec | AttachedSpec
