"""Text to tokens and back. It runs at the head, and needs no weights."""

from collections.abc import Mapping, Sequence, Set
from contextlib import closing
from typing import Protocol

import anyio.from_thread

from stagemesh.errors import RequestError
from stagemesh.requests import Chat, Delta, Infill, Sampling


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

    async def read(self, pieces: Sequence[tuple[int, bytes]], *, final: bool) -> Delta:
        """Sort more of the answer into text, reasoning and tool calls.

        `pieces` pairs tokens with their bytes, and together they end on a whole character.
        """

    def close(self) -> None:
        """Its request has ended, however it did."""
        return


class Tokenizer(Protocol):
    """Inherit from it to get the members that have a body."""

    sampling: Mapping[str, float] = {}
    """The fields of `Sampling` that the model recommends."""
    abilities: tuple[str, ...] = ()
    """For `ModelStatus`."""
    template: str = ""
    bos: str = ""
    eos: str = ""
    """For `Description`: the chat template, and the tokens that start and end a text."""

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

    async def render(self, chat: Chat) -> str:
        """The prompt of a chat with no images, as text."""
        with closing(await self.prepare(chat, Sampling())) as prompt:
            return b"".join(map(self.piece, prompt.tokens)).decode(errors="replace")

    def encode_now(self, text: str) -> Sequence[int]:
        """`encode` for a short text, from plain code on any thread. It blocks."""
        with anyio.from_thread.start_blocking_portal() as portal:  # the caller's loop may wait
            return portal.call(self.encode, text)

    async def encode_inputs(
        self, texts: Sequence[str], query: str | None
    ) -> Sequence[Sequence[int]]:
        """All of an `Embed`'s tokens. For a reranker, each text is paired with `query`."""
        if query is not None:
            raise RequestError("This model cannot rerank.", code="model_not_supported")
        return [await self.encode(text, add_special=True) for text in texts]

    async def infill(self, prefix: str, infill: Infill) -> Sequence[int]:
        """The tokens that ask for what lies between `prefix` and the suffix."""
        message = "A suffix needs a model that can fill in the middle."
        raise RequestError(message, code="unsupported_parameter", param="suffix")

    def close(self) -> None:
        """Its model's head has ended, though calls may still be under way."""
        return
