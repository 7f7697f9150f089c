"""Text to tokens and back. It runs at the head, and needs no weights."""

from collections.abc import Sequence, Set
from typing import Protocol

from stagemesh.requests import Chat, Delta, Sampling


class Prompt(Protocol):
    """One request's prompt, and the reader of its answer."""

    @property
    def tokens(self) -> Sequence[int]:
        """Where a chat's image number n goes, counted from 0, it holds -1 - n. Only the tokenizer
        of a model with a projector is given images."""

    @property
    def constraint(self) -> bytes:
        """The grammar and its triggers, in a form that the backend's last stage reads."""

    @property
    def stops(self) -> Sequence[str]:
        """Stop strings that the template adds."""

    def piece(self, token: int) -> bytes:
        """What a generated token adds to the answer. It may be part of a character."""

    def read(self, pieces: Sequence[tuple[int, bytes]], *, final: bool) -> Delta:
        """Sort more of the answer into text, reasoning and tool calls.

        `pieces` pairs tokens with their bytes, and together they end on a whole character.
        If it would block, also give it as `async def aread`, which a node then calls instead.
        """


class Tokenizer(Protocol):
    """It may also have `sampling`, a mapping of the fields of `Sampling` that the model recommends,
    `async infill(prefix, infill)`, which gives the tokens that ask for an `Infill`, and
    `abilities` for `ModelStatus`. If it has `close()`, that is called when its model's head ends,
    though calls may still be under way.

    With `async encode_inputs(texts, query)` it gives all of an `Embed`'s tokens in one call. A
    reranker's must have that: each text is then paired with `query`, which is None otherwise."""

    @property
    def size(self) -> int:
        """Token ids run from 0 to one less than this."""

    @property
    def ends(self) -> Set[int]:
        """The tokens that end an answer."""

    async def encode(
        self, text: str, *, add_special: bool = False, parse_special: bool = False
    ) -> Sequence[int]: ...

    def piece(self, token: int) -> bytes:
        """A token's bytes, with control tokens spelt out."""

    async def prepare(self, prompt: Chat | str | Sequence[int], sampling: Sampling) -> Prompt:
        """Apply the template and compile the grammar, or raise `RequestError`."""
