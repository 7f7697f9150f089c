"""A proposer guesses the next tokens. A wrong guess costs time, and never changes the answer."""

from collections.abc import Callable, Sequence
from typing import Literal, Protocol

from msgspec import Struct

from stagemesh.tokenizer import Tokenizer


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


class Proposer(Protocol):
    """Serves one model."""

    def open(self, caller: str) -> Drafter:
        """Start a sequence. What one caller's sequences held must never reach another's."""


class LocalModel(Protocol):
    """A model that runs whole on this node, for a proposer."""

    @property
    def tokenizer(self) -> Tokenizer: ...

    def predict(self, tokens: Sequence[int], limit: int, caller: str) -> Draft:
        """Its greedy continuation, with its own probabilities. Blocks, so not for `inline`."""


class ProposerContext(Struct, frozen=True, kw_only=True):
    """What a proposer is built from. The bounds have been checked against its `ProposerSpec`."""

    tokenizer: Tokenizer
    ngram_min: int = 0
    ngram_max: int = 0
    history_scope: Literal["caller", "request"] = "caller"
    draft_model: LocalModel | None = None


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
    """Ask the last stage for the MTP head's draft. This proposer's own tokens then follow it."""
    inline: bool = False
    """A promise that every call takes microseconds for each token, so that it may run on the
    event loop. Other proposers get a thread, and a draft that comes late is dropped."""
