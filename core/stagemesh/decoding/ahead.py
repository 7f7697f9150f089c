"""Going ahead: a stage that is the whole model decodes several tokens for one frame.

A frame costs the head about a millisecond, which a fast model would otherwise pay at every token.
"""

from stagemesh.backend import StageOptions, Traits
from stagemesh.decoding.draft import DraftState
from stagemesh.windows import AnyWindow, Window

SECONDS, MOST = 0.1, 15
"""How long a stage may decode by itself, and so how long a token may wait to be streamed."""

EARNED_BY = 16
"""A token decoded ahead gets no draft, so each must be earned by this much `drought`."""


def most(options: StageOptions, traits: Traits) -> int:
    """The head does not learn how far a cancelled stage went, so all must be able to go back."""
    return min(traits.rewind, MOST) if traits.pipelined and not options.attached_tokens else 0


def length(token_seconds: float, draft: DraftState) -> int:
    """How many more tokens the only stage may decode, for the only sequence."""
    earned = MOST if draft.drought is None else draft.drought // EARNED_BY
    return max(min(int(SECONDS / token_seconds) - 1, earned), 0)


def further(window: AnyWindow) -> int:
    """How many tokens past its own the stage may compute."""
    return (
        window.ahead.tokens - window.outputs if isinstance(window, Window) and window.ahead else 0
    )
