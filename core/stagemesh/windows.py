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
    before: Sequence[int] = ()
    """The end of the prompt, as far back as `repeat_penalty` looks."""
    skipped: int = 0
    """Tokens that a draft model's text leaves out. Each draw is that of so many positions on."""


class Ahead(Struct, frozen=True):
    """A draft model may sample on by itself, each window of a frame for as long as it is sure."""

    tokens: int
    """The most in the outcome."""
    floor: float
    """It stops once their `Outcome.chances`, multiplied, are below this."""


class Tile(Struct, frozen=True):
    """Rows that a projector makes at one go, of an image or a part of one. Each has a position."""

    rows: int
    span: int
    """How far it moves the rotary position on, which with several axes is less than `rows`."""
    offsets: Sequence[int] = ()
    """With several axes: four rotary positions for each row, counted from the tile's start."""
    two_way: bool = False
    """Whether its rows attend to later ones too, so that all must be in one window."""


class Window(Struct, frozen=True, array_like=True):
    """Tokens of one sequence at an absolute position.

    A stage first drops the slot's cache from `position` on, then computes. That one rule is the
    rollback of a rejected draft, the reuse of a prefix and the start of a request. A window with
    no tokens ends the slot's sequence, and leaves its cache unless it is a *move*: one with a
    `source` or a `save`. Only a backend with `Traits.copies` is given moves, one in a call.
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
    ahead: Ahead | None = None
    """Only a draft model, which is always whole, gets it. A stage may ignore it."""
    undrafted: bool = False
    """The attached drafter has not been paying, so the last stage need not run it after this."""
    source: int | str | None = None
    """First make the slot a copy of this other slot, or of what was saved in this file.

    That includes its checkpoints. Unless the model rewinds freely, `position` is that of one of
    them, or the end of what was saved. A file may have more bytes than were written to it.
    """
    save: str | None = None
    """Go back to `position`, if the slot is past it. Then save all of the slot in this file.

    The file's size is the room that there is, and it is to be cut to what was used. Between nodes,
    this and `source` are keys, for which each node has a file of its own.
    """
    lengths: Sequence[int] = ()
    """For an encoder: the tokens are whole inputs of these lengths, each at position 0.

    The outcome has their embeddings one after another, and the slot keeps nothing.
    """
    tile: Tile | None = None
    """The tokens only stand in for these rows of an image, which are the first stage's
    activations. It has no outputs, and no other window of its frame has tokens."""
    lag: int = 0
    """How far the rotary position is behind `position`, because of tiles with several axes."""

    @property
    def is_move(self) -> bool:
        return self.source is not None or self.save is not None


class Outcome(Struct, frozen=True, omit_defaults=True):
    """The last stage's answer to one window."""

    slot: int
    tokens: Sequence[int] = ()
    """Sampled tokens, up to and including the first that differs from the draft, and any onward."""
    logprobs: Sequence[Sequence[tuple[int, float]]] = ()
    """If asked for: for each token its own (id, log probability), then the likeliest tokens'."""
    draft: Sequence[int] = ()
    """What the model's attached drafter expects after `tokens`."""
    embedding: Sequence[float] = ()
    error: str = ""
    """Why this sequence, and no other, has failed."""
    forced: Sequence[int] = ()
    """What the grammar leaves as the one way on after `tokens`."""
    chances: Sequence[float] = ()
    """With `Window.ahead`: for each token, the chance that a larger model would draw it too."""
