"""Log probabilities, as chat completions and responses write them."""

from collections.abc import Iterable
from typing import Any

from stagemesh import Logprob

_IMPOSSIBLE = -9999.0
"""OpenAI's stand-in for minus infinity, which JSON lacks."""


def spelling(scored: Logprob) -> str:
    """A token that is part of a character is spelt in escapes, such as `\\xf0\\x9f`."""
    return scored.piece.decode(errors="backslashreplace")


def score(scored: Logprob) -> float:
    return max(scored.logprob, _IMPOSSIBLE)


def entries(logprobs: Iterable[Logprob]) -> list[dict[str, Any]]:
    return [{**_entry(own), "top_logprobs": [_entry(top) for top in own.top]} for own in logprobs]


def _entry(scored: Logprob) -> dict[str, Any]:
    return {"token": spelling(scored), "logprob": score(scored), "bytes": list(scored.piece)}
