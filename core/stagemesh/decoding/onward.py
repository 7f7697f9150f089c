"""Going onward: a stage that is the whole model decodes several tokens for one frame.

A frame costs the head about a millisecond, which a fast model would otherwise pay at every token.
"""

from collections.abc import Sequence

from stagemesh.backend import StageOptions, Traits
from stagemesh.decoding.draft import DraftState
from stagemesh.windows import Outcome, Window

SECONDS, MOST = 0.1, 15
"""How long a stage may decode by itself, and so how long a token may wait to be streamed."""

EARNED_BY = 16
"""A token decoded onward gets no draft, so each must be earned by this much `drought`."""


def most(options: StageOptions, traits: Traits) -> int:
    """The head does not learn how far a cancelled stage went, so all must be able to go back."""
    return min(traits.rewind, MOST) if traits.pipelined and not options.mtp_tokens else 0


def length(token_seconds: float, draft: DraftState) -> int:
    """How many more tokens the only stage may decode, for the only sequence."""
    earned = MOST if draft.drought is None else draft.drought // EARNED_BY
    return max(min(int(SECONDS / token_seconds) - 1, earned), 0)


def passes(windows: Sequence[Window], outcomes: Sequence[Outcome]) -> int:
    """How many times a frame went through the weights."""
    went = outcomes and any(window.onward for window in windows)
    return len(outcomes[0].tokens) or 1 if went else 1


def problem(window: Window, width: int, whole: bool, context: int) -> str:
    """Why a stage must not go as far onward as this window asks, in a frame of this width."""
    if window.onward and not (whole and width == window.outputs == 1):
        return "only a whole model goes onward, and only from a lone token"
    if not 0 <= window.onward <= context - len(window.tokens) - window.position:
        return f"{window.onward} tokens onward do not fit the context"
    if window.ahead and not (whole and window.outputs and not (window.onward or window.embed)):
        return "only a whole model runs ahead, and only from a token that it has sampled"
    end = window.position + len(window.tokens) - window.outputs
    if window.ahead and not window.outputs <= window.ahead.tokens <= context - end:
        return f"{window.ahead.tokens} tokens ahead do not fit the context"
    return ""
