"""Log probabilities, as chat completions and responses write them."""

from collections.abc import Iterable
from typing import Any

import msgspec
from msgspec import Raw

from stagemesh import Logprob

_IMPOSSIBLE = -9999.0
"""OpenAI's stand-in for minus infinity, which JSON lacks."""


def spelling(scored: Logprob) -> str:
    """A token that is part of a character is spelt in escapes, such as `\\xf0\\x9f`."""
    return scored.piece.decode(errors="backslashreplace")


def score(scored: Logprob) -> float:
    return max(scored.logprob, _IMPOSSIBLE)


def entries(logprobs: Iterable[Logprob]) -> list[Raw]:
    """Encoded at once, so that a long answer's reply has only to copy them."""
    return [encoded({**entry(own), "top_logprobs": [*map(entry, own.top)]}) for own in logprobs]


def encoded(value: object) -> Raw:
    return Raw(msgspec.json.encode(value))


def entry(scored: Logprob) -> dict[str, Any]:
    return {"token": spelling(scored), "logprob": score(scored), "bytes": list(scored.piece)}
