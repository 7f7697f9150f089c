"""The fake model's language: every token depends on the whole history, yet most repeat it."""

import base64
import hashlib
import math
from collections.abc import Sequence
from itertools import count

from stagemesh.requests import Chat, Delta, Sampling
from stagemesh.tokenizer import Prompt, Tokenizer

END = 256
"""The token that ends an answer. Those below it are bytes."""

_LETTERS = b"abcdefghijklmnopqrstuvwxyz "
_NOVELTY = 12
"""One token in this many is not a copy."""


def mix(a: int, b: int) -> int:
    value = (a * 0x9E3779B97F4A7C15 + b + 1) * 0xBF58476D1CE4E5B9 % 2**64
    return value ^ value >> 29


def weight(layer: bytes) -> int:
    return int.from_bytes(hashlib.sha256(layer).digest()[:8])


def adapted(weights: Sequence[int], adapter: bytes, scale: float) -> list[int]:
    """Each layer takes an equal part of the adapter."""
    size, factor = len(adapter) // len(weights), round(1000 * scale)
    parts = (adapter[at : at + size] for at in range(0, len(adapter), size))
    return [own + factor * weight(part) for own, part in zip(weights, parts, strict=True)]


def rows_of(image: bytes) -> list[int]:
    return [mix(byte, END) for byte in image]


def advance(weights: Sequence[int], before: Sequence[int], value: int) -> list[int]:
    """Each layer's state at one position, from its state at the last and the layer's input."""
    states = []
    for weight, state in zip(weights, before, strict=True):
        value = mix(state ^ weight, value)
        states.append(value)
    return states


def copy(history: str) -> int | None:
    """What followed the history's end when it was last seen. A history has a character a token."""
    for length in (4, 2, 1):
        if (at := history.rfind(history[-length:], 0, -1)) >= 0:
            return ord(history[at + length])
    return None


def pick(history: str, state: int, sampling: Sampling, answered: int, mean_length: int) -> int:
    """The next token. With a penalty it depends on the answer so far, as a real sampler's does."""
    if sampling.temperature > 0:
        state = mix(state, mix(sampling.seed or 0, len(history)))
    if sampling.frequency_penalty or sampling.presence_penalty:
        state = mix(state, answered)
    if mix(state, 1) % mean_length == 0:
        return END
    copied = copy(history) if mix(state, 2) % _NOVELTY else None
    return _LETTERS[state % len(_LETTERS)] if copied in (None, END) else copied or 0


def embedding(state: int) -> list[float]:
    values = [mix(state, n) % 2001 - 1000 for n in range(8)]
    return [value / math.hypot(*values) for value in values]


class FakePrompt(Prompt):
    constraint = b""
    stops = ()
    tokens: Sequence[int] = ()

    def __init__(self, tokens: Sequence[int]) -> None:
        self.tokens = tokens

    def piece(self, token: int) -> bytes:
        return b"" if token == END else bytes([token])

    async def read(self, pieces: Sequence[tuple[int, bytes]], *, final: bool) -> Delta:
        return Delta(text=b"".join(piece for _, piece in pieces).decode(errors="replace"))


class FakeTokenizer(Tokenizer):
    """One token for each byte of UTF-8."""

    size = END + 1
    ends = frozenset({END})

    async def encode(
        self, text: str, *, add_special: bool = False, parse_special: bool = False
    ) -> Sequence[int]:
        return tokens_of(text)

    def piece(self, token: int) -> bytes:
        return b"<end>" if token == END else bytes([token])

    async def prepare(self, prompt: Chat | str | Sequence[int], sampling: Sampling) -> FakePrompt:
        return FakePrompt(tokens_of(prompt))


def tokens_of(prompt: Chat | str | Sequence[int]) -> list[int]:
    if not isinstance(prompt, Chat):
        return list(prompt.encode() if isinstance(prompt, str) else prompt)
    tokens: list[int] = []
    images = count(-1, -1)
    for message in prompt.messages:
        for part in (f"{message.role}: ", *message.parts, "\n"):
            tokens += part.encode() if isinstance(part, str) else [next(images)]
    return [*tokens, *b"assistant: "]


def inputs_of(prompt: Chat | str | Sequence[int]) -> list[tuple[int, int]]:
    """For each position, its token and what the first layer is given."""
    images = [i for m in prompt.messages for i in m.images] if isinstance(prompt, Chat) else []
    inputs = []
    for token in tokens_of(prompt):
        if token < 0:
            inputs += [(ord(" "), row) for row in rows_of(base64.b64decode(images[~token].source))]
        else:
            inputs.append((token, token))
    return inputs
