"""What a stage is given: windows to compute, and moves. And what the last stage makes of them.

A stage first drops a slot's cache from a window's `position` on, then computes. That one rule is
the rollback of a rejected draft, the reuse of a prefix and the start of a request.
"""

from collections.abc import Sequence
from itertools import chain
from typing import ClassVar, Literal

from msgspec import Struct

from stagemesh.requests import Sampling

CHECKPOINTS = 3
"""Saved states that a slot has room for, on a model that cannot rewind freely."""

MOST_ADAPTERS = 8
"""That one sequence may take at once. A model may have any number."""

Mix = tuple[tuple[str, float], ...]
"""Some of `Manifest.adapters`, each with its scale, in the order in which they are summed."""


class Opening(Struct, frozen=True):
    """All that the last stage needs to build a sequence's sampler, or to build it again."""

    sampling: Sampling
    """Its seed is always set."""
    constraint: bytes
    """`Prompt.constraint`, which only the backend reads."""
    answer: Sequence[int]
    """Tokens already generated, before a failover."""
    before: Sequence[int] = ()
    """What `Sampling.looked_at` gives of the prompt."""
    skipped: int = 0
    """Tokens that a draft model's text leaves out. Each draw is that of so many positions on."""


class Ahead(Struct, frozen=True):
    """A stage that is the whole model may decode on by itself, as plain decoding would."""

    tokens: int
    """The most in the outcome."""
    floor: float | None = None
    """For a draft model: give `Outcome.chances`, and stop once their product is below this."""


class Tile(Struct, frozen=True):
    """Rows that a projector makes at one go, of an image or a part of one. Each has a position."""

    rows: int
    span: int
    """How far it moves the rotary position on, which with several axes is less than `rows`."""
    offsets: Sequence[int] = ()
    """With several axes: four rotary positions for each row, counted from the tile's start."""
    two_way: bool = False
    """Whether its rows attend to later ones too, so that all must be in one window."""


class _OfSlot(Struct, frozen=True, tag=True, omit_defaults=True):
    slot: int
    epoch: int


class Window(_OfSlot, frozen=True):
    """Tokens of one sequence at an absolute position."""

    position: int
    tokens: Sequence[int]
    outputs: int = 0
    """How many of the last tokens to sample after. Past the first, they are a draft to verify."""
    opening: Opening | None = None
    """Comes with a sequence's first window that has outputs."""
    checkpoint: int | None = None
    """Save the state after this window under this number, so that a later one may start there."""
    ahead: Ahead | None = None
    """A stage may ignore it."""
    attached: bool = True
    """False if the attached drafter has not been paying, and need not run after this."""
    lag: int = 0
    """How far the rotary position is behind `position`, because of tiles with several axes."""
    adapters: Mix = ()


class TileWindow(_OfSlot, frozen=True):
    """Rows of an image, which are the first stage's activations. The tokens only stand in."""

    position: int
    tokens: Sequence[int]
    tile: Tile
    checkpoint: int | None = None
    lag: int = 0
    adapters: Mix = ()
    outputs: ClassVar[int] = 0


class Pool(_OfSlot, frozen=True):
    """A part of an input to embed. The outcome of the last, which has an output, has the vector."""

    position: int
    tokens: Sequence[int]
    outputs: Literal[0, 1] = 0
    adapters: Mix = ()
    checkpoint: ClassVar[None] = None


class Pack(_OfSlot, frozen=True):
    """For an encoder: whole inputs. The outcome has their vectors in turn, and the slot nothing."""

    inputs: Sequence[Sequence[int]]
    adapters: Mix = ()
    position: ClassVar[int] = 0
    outputs: ClassVar[int] = 1
    checkpoint: ClassVar[None] = None

    @property
    def tokens(self) -> Sequence[int]:
        return list(chain.from_iterable(self.inputs))


AnyWindow = Window | TileWindow | Pool | Pack


class Close(_OfSlot, frozen=True):
    """The slot's sequence has ended. Its cache stays."""


class Fork(_OfSlot, frozen=True):
    """Make the slot a copy of another, with its checkpoints.

    Unless the model rewinds freely, `position` is that of one of them.
    """

    position: int
    source: int


class Load(_OfSlot, frozen=True):
    """Likewise from a file, which may have more bytes than were saved. Their end will do too.

    Between nodes `file` is a key, for which each node has a file of its own.
    """

    position: int
    file: str


class Save(_OfSlot, frozen=True):
    """Go back to `position`, if the slot is past it. Then save all of the slot.

    The file's size is the room that there is, and it is to be cut to what was used.
    """

    position: int
    file: str


Move = Close | Fork | Load | Save
"""Only a backend with `Traits.copies` is given any but the first."""


class Outcome(Struct, frozen=True, omit_defaults=True):
    """The last stage's answer to one window."""

    slot: int
    tokens: Sequence[int] = ()
    """Sampled tokens, up to and including the first that differs from the draft, and any ahead."""
    logprobs: Sequence[Sequence[tuple[int, float]]] = ()
    """If asked for: for each token its own (id, log probability), then the likeliest tokens'."""
    draft: Sequence[int] = ()
    """What the model's attached drafter expects after `tokens`."""
    embedding: Sequence[float] = ()
    error: str = ""
    """Why this sequence, and no other, has failed."""
    not_finite: bool = False
    """With `error`: its logits or vector were not finite, so the weights should be checked."""
    forced: Sequence[int] = ()
    """What the grammar leaves as the one way on after `tokens`."""
    chances: Sequence[float] = ()
    """With `Ahead.floor`: for each token, the chance that a larger model would draw it too."""
