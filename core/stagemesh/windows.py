"""The unit of work that a stage is given, and what the last stage makes of it."""

from collections.abc import Sequence

from msgspec import Struct

from stagemesh.requests import Sampling

CHECKPOINTS = 3
"""Saved states that a slot has room for, on a model that cannot rewind freely."""


class Opening(Struct, frozen=True):
    """All that the last stage needs to build a sequence's sampler, or to build it again."""

    sampling: Sampling
    """Its seed is always set."""
    constraint: bytes
    """`Prompt.constraint`, which only the backend reads."""
    answer: Sequence[int]
    """Tokens already generated, before a failover."""


class Window(Struct, frozen=True, array_like=True):
    """Tokens of one sequence at an absolute position.

    A stage first drops the slot's cache from `position` on, then computes. That one rule is the
    rollback of a rejected draft, the reuse of a prefix and the start of a request. A window with
    no tokens only ends the slot's sequence, and leaves its cache.
    """

    slot: int
    epoch: int
    position: int
    tokens: Sequence[int]
    outputs: int = 0
    """How many of the last tokens to sample after. Past the first, they are a draft to verify."""
    opening: Opening | None = None
    """Comes with a sequence's first window that has outputs."""
    checkpoint: int | None = None
    """Save the state after this window under this number, so that a later one may start there."""
    embed: bool = False
    """Pool an embedding instead of sampling. It is returned by the window that has an output."""
    onward: int = 0
    """The stage may go on by itself for up to this many more tokens, as plain decoding would.

    It is set only on a single token that is alone in its frame, when one stage is the whole model.
    """


class Outcome(Struct, frozen=True, omit_defaults=True):
    """The last stage's answer to one window."""

    slot: int
    tokens: Sequence[int] = ()
    """Sampled tokens, up to and including the first that differs from the draft, and any onward."""
    logprobs: Sequence[Sequence[tuple[int, float]]] = ()
    """If asked for: for each token its own (id, log probability), then the likeliest tokens'."""
    draft: Sequence[int] = ()
    """What the model's own MTP head expects after `tokens`."""
    embedding: Sequence[float] = ()
    error: str = ""
    """Why this sequence, and no other, has failed."""
