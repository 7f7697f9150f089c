"""Streams a chat completion from any OpenAI-compatible server, and times it."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import httpx
import msgspec
from msgspec import Struct

from stagemesh import MeshError

Messages = Sequence[Mapping[str, Any]]


class Drafts(Struct, frozen=True):
    """The part of `timings` that only the server can know."""

    draft_n: int = 0
    draft_n_accepted: int = 0
    speculative_strategy: str = ""


class Answer(Struct, frozen=True):
    text: str
    tokens: int
    first_token_seconds: float
    seconds: float
    timings: Drafts
    first_share: float = 0.0
    """How much of all the text was in the first chunk, which may hold a whole accepted draft."""

    @property
    def decode_speed(self) -> float:
        """Tokens a second after the first chunk, which comes from the prompt's own pass."""
        later = self.seconds - self.first_token_seconds
        tokens = self.tokens - max(self.first_share * self.tokens, 1)
        return tokens / later if tokens > 0 and later else 0.0


class _Delta(Struct):
    content: str | None = None
    reasoning_content: str | None = None


class _Choice(Struct):
    delta: _Delta
    finish_reason: str | None = None
    drafted: int = 0


class _Usage(Struct):
    completion_tokens: int


class _Progress(Struct):
    processed: int
    total: int


class _Error(Struct):
    message: str


class _Chunk(Struct):
    choices: list[_Choice] = []
    usage: _Usage | None = None
    timings: Drafts | None = None
    prompt_progress: _Progress | None = None
    error: _Error | None = None


def complete(
    client: httpx.Client,
    model: str | None,
    messages: Messages,
    on_text: Callable[[str, int], object] = lambda text, drafted: None,
    on_progress: Callable[[int, int], object] | None = None,
    **fields: object,
) -> Answer:
    """`on_text` gets each piece, and how many of its first characters came from drafts.

    `on_progress` gets how many of the prompt's tokens have been read, and how many there are.
    """
    body = {"messages": messages, "stream": True, "stream_options": {"include_usage": True}}
    body |= {"model": model, **fields} if model else fields
    body |= {"return_progress": True} if on_progress else {}
    pieces, tokens, timings, finished = [], 0, Drafts(), False
    start, first, lengths = time.perf_counter(), None, []
    with client.stream("POST", "/v1/chat/completions", json=body) as response:
        for data in _events(response):
            try:
                chunk = msgspec.json.decode(data, type=_Chunk)
            except msgspec.DecodeError as error:
                raise MeshError(f"{response.url} sent a malformed chunk: {error}") from error
            if chunk.error:
                raise MeshError(chunk.error.message)
            if on_progress and (progress := chunk.prompt_progress):
                on_progress(progress.processed, progress.total)
            tokens = chunk.usage.completion_tokens if chunk.usage else tokens
            timings = chunk.timings or timings
            for choice in chunk.choices:
                finished |= choice.finish_reason is not None
                if text := choice.delta.content or choice.delta.reasoning_content:
                    first = first or time.perf_counter()
                    lengths.append(len(text))
                if choice.delta.content:
                    pieces.append(choice.delta.content)
                    on_text(choice.delta.content, choice.drafted)
    if not finished:
        raise MeshError(f"The answer from {response.url} broke off before its end.")
    end = time.perf_counter()
    share = lengths[0] / sum(lengths) if lengths else 0.0
    return Answer("".join(pieces), tokens, (first or end) - start, end - start, timings, share)


def _events(response: httpx.Response) -> Iterator[bytes]:
    # Split as bytes: as text, a U+2028 in the answer would end its line.
    rest = b""
    for data in response.iter_bytes():
        *lines, rest = (rest + data).split(b"\n")
        for line in lines:
            if line.startswith(b"data:") and line[5:].strip() != b"[DONE]":
                yield line[5:]
