"""Going ahead: a stage that is the whole model decodes several tokens for one frame.

A frame costs the head about a millisecond, which a fast model would otherwise pay at every token.
"""

from collections.abc import Sequence

from stagemesh.backend import StageOptions, Traits
from stagemesh.decoding.draft import DraftState
from stagemesh.windows import AnyWindow, Window

SECONDS, MOST = 0.1, 15
"""How long a stage may decode by itself, and so how long a token may wait to be streamed."""

SHARED_SECONDS = 0.02
"""The same for several sequences. Another is then likely to come, and would wait as long."""

EARNED_BY = 16
"""A token decoded ahead gets no draft, so each must be earned by this much `drought`."""


def most(options: StageOptions, traits: Traits) -> int:
    """The head does not learn how far a cancelled stage went, so all must be able to go back."""
    return min(traits.rewind, MOST) if traits.pipelined and not options.attached_tokens else 0


def length(pass_seconds: float, drafts: Sequence[DraftState]) -> int:
    """How many more tokens the only stage may decode, for each of these sequences."""
    earned = min(MOST if each.drought is None else each.drought // EARNED_BY for each in drafts)
    seconds = SHARED_SECONDS if drafts[1:] else SECONDS
    return max(min(int(seconds / pass_seconds) - 1, earned), 0)


def further(window: AnyWindow) -> int:
    """How many tokens past its own the stage may compute."""
    return (
        window.ahead.tokens - window.outputs if isinstance(window, Window) and window.ahead else 0
    )
