"""How many of a thing a request may have. A frontend checks these before it translates a body."""

from collections.abc import Sequence
from typing import Literal

from stagemesh.errors import RequestError

MAX_MESSAGES = 20_000
MAX_PARTS = 50_000
MAX_TOOLS = 256
MAX_INPUTS = 2048
MAX_BIASES = 100_000
MAX_STOPS = 64
MAX_STOP_CHARACTERS = 256

_LIMITS = {
    "messages": MAX_MESSAGES,
    "parts": MAX_PARTS,
    "tools": MAX_TOOLS,
    "inputs": MAX_INPUTS,
    "biases": MAX_BIASES,
}


def check_count(
    what: Literal["messages", "parts", "tools", "inputs", "biases"], count: int, param: str
) -> None:
    """`parts` are those of all messages together, with their calls."""
    at_most(count, _LIMITS[what], what, param)


def check_stops(stops: Sequence[str]) -> None:
    at_most(len(stops), MAX_STOPS, "stop strings", "stop")
    longest = max(map(len, stops), default=0)
    at_most(longest, MAX_STOP_CHARACTERS, "characters in a stop string", "stop")


def at_most(count: int, limit: int, what: str, param: str) -> None:
    if count > limit:
        message = f"The request has {count} {what}, and the limit is {limit}."
        raise RequestError(message, code="limit_exceeded", param=param)
