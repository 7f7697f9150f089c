"""What the scheduler is asked to generate, and what it hands back."""

from collections.abc import Sequence, Set
from typing import Literal

from msgspec import Struct

from stagemesh.decoding.tiles import Placed
from stagemesh.proposer import Brief
from stagemesh.requests import Sampling
from stagemesh.windows import Mix


class Job(Struct, frozen=True, kw_only=True):
    prompt: Sequence[int]
    max_tokens: int
    """With the prompt, it fits the context."""
    answered: Sequence[int] = ()
    """The start of the answer, from an earlier head. It counts towards `max_tokens`."""
    admitted: bool = False
    """An owner vouches that the earlier head had let it in, so no full queue refuses it."""
    sampling: Sampling = Sampling()
    constraint: bytes = b""
    adapters: Mix = ()
    ends: Set[int] = frozenset()
    caller: str = ""
    reuse: bool = True
    """Whether it takes part in its caller's prefix cache."""
    alias: str = ""
    """If set, proposers take this for its caller, so that it shares no text through them."""
    request: str = ""
    progress: bool = False
    """Each chunk of the prompt gives a step too."""
    embed: bool = False
    lengths: Sequence[int] = ()
    """To embed: the prompt is whole inputs of these lengths, for a `Pack`."""
    brief: Brief = Brief()
    tiles: Sequence[Placed] = ()
    """Those of its images. The prompt does not end in one."""


class Step(Struct, frozen=True, kw_only=True):
    """Tokens that one window committed. An end token, if there is one, is the last."""

    tokens: Sequence[int]
    accepted: int = 0
    """How many of them, from the first, had been drafted."""
    drafted: int = 0
    """How many drafted tokens were put to the test."""
    cached: int = 0
    """Prompt tokens that the prefix cache spared. The same in every step."""
    logprobs: Sequence[Sequence[tuple[int, float]]] = ()
    read: int = 0
    """A step with no tokens says only that this many of the prompt's have been computed."""
    embedding: Sequence[float] = ()
    finish: Literal["stop", "length"] | None = None
