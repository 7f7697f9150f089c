"""A proposer guesses the next tokens. A wrong guess costs time, and never changes the answer."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, Protocol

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


class Drafter(Protocol):
    """Follows one sequence. Calls to a proposer and its drafters never overlap."""

    def extend(self, tokens: Sequence[int]) -> None:
        """Take more committed tokens: the prompt, in pieces, then the answer."""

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


class InformedDrafter(Drafter, Protocol):
    """A drafter may have any of these methods too."""

    def begin(self, brief: Brief) -> None:
        """Called before `extend`."""

    def verified(self, accepted: int, rejected: int) -> None:
        """So many more of its drafted tokens have proved right and wrong, sent or not."""

    def end(self) -> None:
        """The sequence is over, however it ended. No call follows."""


class Proposer(Protocol):
    """Serves one model."""

    def open(self, caller: str) -> Drafter:
        """Start a sequence. What one caller's sequences held must never reach another's."""


class Ask(Struct, frozen=True):
    """One sequence's share of a batch."""

    drafter: Drafter
    guessed: Sequence[int]
    limit: int
    """0 asks for no draft, but for a short turn at reading what is `unread`."""
    floor: float = 0.0
    """Stop once the draft's chances, multiplied, are below this."""
    hint: Sequence[int] = ()
    """What another proposer expects after `guessed`. It may be quicker to check than to draft."""


class BatchProposer(Proposer, Protocol):
    """A proposer whose drafts take real compute. It takes turns with the head's stage, and is
    asked only where the time that it was measured to take should be won back."""

    def unread(self, drafter: Drafter, guessed: Sequence[int]) -> int:
        """How many tokens it must compute before it can draft after these."""

    async def propose_all(self, asks: Sequence[Ask]) -> Sequence[Draft]:
        """A draft for each. It must not block the event loop, and may be cancelled."""


class LocalModel(Protocol):
    """A model that runs whole on this node, for a proposer."""

    @property
    def tokenizer(self) -> Tokenizer: ...

    def predict(self, tokens: Sequence[int], limit: int, caller: str) -> Draft:
        """Its greedy continuation, with its own probabilities. Blocks, so not for `inline`."""


class DraftStage(LocalModel, Protocol):
    """A node's `LocalModel` is also a stage, for a `BatchProposer`. Use `predict` or `run`."""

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
    draft_model: LocalModel | None = None
    encode: Callable[[str], Sequence[int]] = _no_encoder
    """Tokenizes a short text in plain code, on any thread. Special tokens are not parsed."""


class NgramBounds(Struct, frozen=True):
    """The match lengths that a proposer allows, and those it uses unless told."""

    lowest: int
    highest: int
    default_min: int
    default_max: int


class ProposerSpec(Struct, frozen=True):
    """What a plugin registers. `name` is its `strategy` in the config."""

    name: str
    create: Callable[[ProposerContext], Proposer]
    """May raise `UsageError`."""
    aliases: tuple[str, ...] = ()
    ngram: NgramBounds | None = None
    needs_draft_model: bool = False
    native: bool = False
    """Ask the last stage for the draft of a drafter that reads the model's hidden states, and so
    is attached to it. This proposer's own tokens then follow it."""
    inline: bool = False
    """A promise that every call takes microseconds for each token, so that it may run on the
    event loop. Other proposers get a thread, and what is left of a late draft is used."""
    batched: bool = False
    """It creates a `BatchProposer`, and its drafters' other methods are as quick as `inline`'s."""
    native_kind: str = "mtp"
    native_tokens: int = 3
    """With `native`: the `Manifest.drafter` that it needs, and how long a draft to ask of it."""
    automatic: int = 0
    """Above 0, it offers itself to `auto`. That takes the highest of those that need nothing, of
    those that need a draft model, and of each `native_kind`."""
