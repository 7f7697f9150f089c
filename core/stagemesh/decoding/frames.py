"""Frames, and the rules by which a stage takes them: check, skip the stale, compute the rest."""

import math
import re
from collections import deque
from collections.abc import Collection, Mapping, Sequence
from typing import Annotated, Any

from msgspec import Meta, Struct

from stagemesh.backend import StageOptions, StageOutput
from stagemesh.errors import LinkError
from stagemesh.sharing import MAX_SHARES
from stagemesh.windows import (
    CHECKPOINTS,
    MOST_ADAPTERS,
    AnyWindow,
    Fork,
    Load,
    Move,
    Opening,
    Outcome,
    Pack,
    Pool,
    Save,
    TileWindow,
    Window,
)

MAX_FRAMES = 64
"""In flight on one ring. Receivers always read, so this bounds their queues and nothing jams."""

_KEY = re.compile("[0-9a-f]{32}")


class Text(Struct, frozen=True, tag=True):
    windows: Sequence[Window] = ()


class Image(Struct, frozen=True, tag=True):
    windows: tuple[TileWindow]


class Inputs(Struct, frozen=True, tag=True):
    windows: Sequence[Pool | Pack]


Work = Text | Image | Inputs
"""Windows of different slots that one pass through the weights can compute."""


def work_of(windows: Sequence[Any]) -> Work:
    """Of windows that belong together."""
    if windows and isinstance(windows[0], TileWindow):
        return Image((windows[0],))
    return Inputs(windows) if windows and not isinstance(windows[0], Window) else Text(windows)


class Visit(Struct, frozen=True, array_like=True):
    """What a frame cost at one stage."""

    tokens: int
    waited: float
    busy: float
    computing: Annotated[Sequence[float], Meta(max_length=MAX_SHARES)] = ()
    """For each of its nodes, the part of `busy` that was not spent waiting for another."""


class Frame(Struct, tag=True, omit_defaults=True):
    """One message round the ring. It always comes back, even if every window was dropped."""

    number: int
    work: Work
    patience: float
    """A stage that spends this many seconds on it has failed."""
    activations: bytes = b""
    moves: Sequence[Move] = ()
    """They come before the work, and are never stale."""
    outcomes: Sequence[Outcome] = ()
    visits: list[Visit] = []
    notes: Mapping[str, bytes] = {}
    """For the first stage to keep with the prefixes that the moves save, by key."""
    dropped: Sequence[str] = ()
    """The keys of saved prefixes that are not wanted once the moves have been made."""
    missed: Sequence[tuple[int, int]] = ()
    """The slot and epoch of each move whose source a stage did not have."""
    keep: Sequence[int] = ()
    """Slots that it writes to, and that stages should keep if the topology fails."""

    @property
    def windows(self) -> Sequence[AnyWindow]:
        return self.work.windows


class Inbox:
    """The frames that wait at one stage."""

    def __init__(
        self,
        options: StageOptions,
        vocabulary: int,
        row_bytes: int,
        last: bool,
        adapters: Collection[str] = (),
    ) -> None:
        self._adapters = frozenset(adapters)
        self._options = options
        self._vocabulary = vocabulary
        self._row_bytes = row_bytes
        self._last = last
        self._frames: deque[tuple[Frame, float]] = deque()
        self._epochs = [0] * options.slots
        self._next: dict[int, tuple[int, int]] = {}
        """At the last stage: the position and token that must come next, in each open slot."""

    def __len__(self) -> int:
        return len(self._frames)

    def put(self, frame: Frame, now: float) -> None:
        """Raises `LinkError` for a frame that native code must not see."""
        if problem := self._problem(frame):
            raise LinkError(f"frame {frame.number} is malformed: {problem}")
        for each in (*frame.moves, *frame.windows):
            self._epochs[each.slot] = max(self._epochs[each.slot], each.epoch)
        self._frames.append((frame, now))

    def take(self) -> tuple[Frame, float]:
        """The oldest frame, less the windows that are not worth computing, and when it came."""
        frame, arrived = self._frames.popleft()
        for move in frame.moves:
            self._next.pop(move.slot, None)
        self._sift(frame)
        return frame, arrived

    def miss(self, frame: Frame, move: Move) -> None:
        """The windows that count on this move are stale, here and at every later stage."""
        self._epochs[move.slot] = max(self._epochs[move.slot], move.epoch + 1)
        frame.missed = [*frame.missed, (move.slot, move.epoch)]
        frame.moves = [other for other in frame.moves if other is not move]
        self._sift(frame)

    def _sift(self, frame: Frame) -> None:
        if all(map(self._wanted, frame.windows)):
            return
        rows, kept, start = [], [], 0
        for window in frame.windows:
            end = start + len(window.tokens) * self._row_bytes
            if self._wanted(window):
                kept.append(window)
                rows.append(frame.activations[start:end])
            start = end
        frame.work, frame.activations = work_of(kept), b"".join(rows)

    def finish(self, frame: Frame, output: StageOutput) -> None:
        """Turn a frame that was taken into the one to pass on."""
        frame.activations, frame.notes = output.activations, {}
        if not self._last:
            return
        for window, outcome in zip(frame.windows, output.outcomes, strict=True):
            if outcome.error:
                self._next.pop(window.slot, None)
            elif outcome.tokens:
                first = window.position + len(window.tokens) - window.outputs
                self._next[window.slot] = first + len(outcome.tokens), outcome.tokens[-1]
        frame.work, frame.moves, frame.dropped, frame.outcomes = Text(), (), (), output.outcomes

    def _wanted(self, window: AnyWindow) -> bool:
        if window.epoch < self._epochs[window.slot]:
            return False
        if self._last and isinstance(window, Window) and window.outputs and not window.opening:
            return self._next.get(window.slot) == (window.position, window.tokens[0])
        return True

    def _problem(self, frame: Frame) -> str:
        windows = frame.windows
        width = sum(len(window.tokens) for window in windows)
        if len(self._frames) >= MAX_FRAMES:
            return "too many are in flight"
        # The first stage alone knows how long a tile's rows are.
        unknown = isinstance(frame.work, Image) and not self._row_bytes
        fits = unknown or len(frame.activations) == width * self._row_bytes
        if width > self._options.width or not fits:
            return f"it has {width} tokens and {len(frame.activations)} bytes of activations"
        if len({window.slot for window in windows}) < len(windows):
            return "a slot has two windows"
        if len({window.adapters for window in windows}) > 1:
            return "its windows have different adapters"
        if windows and (mix := windows[0].adapters):
            known = {key for key, scale in mix if key in self._adapters and math.isfinite(scale)}
            if not len(known) == len(mix) <= MOST_ADAPTERS:
                return "it has an unknown adapter, too many, or a scale that is no number"
        slots = *frame.keep, *(each.slot for each in (*frame.moves, *windows))
        if not all(0 <= slot < self._options.slots for slot in slots):
            return "there is no such slot"
        if not all(map(_KEY.fullmatch, frame.dropped)):
            return "it drops a prefix by something other than a key"
        if not frame.patience > 0:
            return "it allows no time"
        problems = *map(self._move_problem, frame.moves), *map(self._window_problem, windows)
        return next(filter(None, problems), "")

    def _move_problem(self, move: Move) -> str:
        if isinstance(move, Fork) and move.source not in {*range(self._options.slots)} - {
            move.slot
        }:
            return f"slot {move.slot} cannot start from slot {move.source}"
        if isinstance(move, Load | Save) and not _KEY.fullmatch(move.file):
            return "a move has no key"
        if isinstance(move, Fork | Load | Save) and not 0 <= move.position <= self._options.context:
            return f"there is no position {move.position}"
        return ""

    def _window_problem(self, window: AnyWindow) -> str:
        size, context = len(window.tokens), self._options.context
        if not size or (isinstance(window, Pack) and not all(window.inputs)):
            return "a window or an input is empty"
        if not 0 <= window.position <= context - size:
            return f"{size} tokens at position {window.position} do not fit the context"
        if not 0 <= window.outputs <= size:
            return f"{size} tokens cannot have {window.outputs} outputs"
        if not 0 <= (window.checkpoint or 0) < CHECKPOINTS:
            return f"there is no checkpoint {window.checkpoint}"
        if not self._are_tokens(window.tokens):
            return "a token id is out of range"
        if not isinstance(window, Window):
            return ""
        if ahead := window.ahead:
            if self._row_bytes or not (self._last and window.outputs):
                return "only a whole model goes ahead, and only from a token that it has sampled"
            if not 0 <= ahead.tokens - window.outputs <= context - window.position - size:
                return f"{ahead.tokens} tokens ahead do not fit the context"
        return self._opening_problem(window.opening) if window.opening else ""

    def _opening_problem(self, opening: Opening) -> str:
        biased = (token for token, _ in opening.sampling.logit_bias)
        named = [*opening.before, *opening.answer, *biased]
        if opening.sampling.seed is None or len(opening.answer) > self._options.context:
            return "its opening has no seed, or too long an answer"
        return "" if self._are_tokens(named) else "a token id in its opening is out of range"

    def _are_tokens(self, tokens: Sequence[int]) -> bool:
        return not tokens or (min(tokens) >= 0 and max(tokens) < self._vocabulary)
