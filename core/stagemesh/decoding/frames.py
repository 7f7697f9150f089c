"""Frames, and the rules by which a stage takes them: check, skip the stale, compute the rest."""

import re
from collections import deque
from collections.abc import Mapping, Sequence

from msgspec import Struct

from stagemesh.backend import StageOptions, StageOutput
from stagemesh.decoding import onward
from stagemesh.errors import LinkError
from stagemesh.windows import CHECKPOINTS, Opening, Outcome, Window

MAX_FRAMES = 64
"""In flight on one ring. Receivers always read, so this bounds their queues and nothing jams."""

_KEY = re.compile("[0-9a-f]{32}")


class Visit(Struct, frozen=True, array_like=True):
    """What a frame cost at one stage."""

    tokens: int
    waited: float
    busy: float


class Frame(Struct, tag=True):
    """One message round the ring. It always comes back, even if every window was dropped."""

    number: int
    windows: Sequence[Window]
    """Moves, and then windows of different slots."""
    patience: float
    """A stage that spends this many seconds on it has failed."""
    activations: bytes = b""
    outcomes: Sequence[Outcome] = ()
    visits: list[Visit] = []
    notes: Mapping[str, bytes] = {}
    """For the first stage to keep with the prefixes that the moves save, by key."""
    dropped: Sequence[str] = ()
    """The keys of saved prefixes that are not wanted once the moves have been made."""
    missed: Sequence[tuple[int, int]] = ()
    """The slot and epoch of each move whose source a stage did not have."""
    keep: bool = False
    """Whether stages should keep these slots if the topology fails."""


class Inbox:
    """The frames that wait at one stage."""

    def __init__(self, options: StageOptions, vocabulary: int, row_bytes: int, last: bool) -> None:
        self._options = options
        self._vocabulary = vocabulary
        self._row_bytes = row_bytes
        self._last = last
        self._frames: deque[tuple[Frame, float]] = deque()
        self._epochs = [0] * options.slots
        self._next: dict[int, tuple[int, int] | None] = {}
        """At the last stage: the position and token that must come next, in each open slot."""

    def __len__(self) -> int:
        return len(self._frames)

    def put(self, frame: Frame, now: float) -> None:
        """Raises `LinkError` for a frame that native code must not see."""
        if problem := self._problem(frame):
            raise LinkError(f"frame {frame.number} is malformed: {problem}")
        for window in frame.windows:
            self._epochs[window.slot] = max(self._epochs[window.slot], window.epoch)
        self._frames.append((frame, now))

    def take(self) -> tuple[Frame, float]:
        """The oldest frame, less the windows that are not worth computing, and when it came."""
        frame, arrived = self._frames.popleft()
        self._sift(frame)
        return frame, arrived

    def miss(self, frame: Frame, move: Window) -> None:
        """The windows that count on this move are stale, here and at every later stage."""
        self._epochs[move.slot] = max(self._epochs[move.slot], move.epoch + 1)
        frame.missed = [*frame.missed, (move.slot, move.epoch)]
        frame.windows = [window for window in frame.windows if window is not move]
        self._sift(frame)

    def _sift(self, frame: Frame) -> None:
        wanted = [self._wanted(window) for window in frame.windows]
        if not all(wanted):
            rows, kept, start = [], [], 0
            for window, keep in zip(frame.windows, wanted, strict=True):
                end = start + len(window.tokens) * self._row_bytes
                if keep:
                    kept.append(window)
                    rows.append(frame.activations[start:end])
                start = end
            frame.windows, frame.activations = kept, b"".join(rows)

    def finish(self, frame: Frame, output: StageOutput) -> None:
        """Turn a frame that was taken into the one to pass on."""
        frame.activations, frame.notes = output.activations, {}
        if not self._last:
            return
        windows = {window.slot: window for window in frame.windows}
        for outcome in output.outcomes:
            window = windows[outcome.slot]
            if outcome.error:
                self._next[window.slot] = None
            elif outcome.tokens:
                first = window.position + len(window.tokens) - window.outputs
                self._next[window.slot] = first + len(outcome.tokens), outcome.tokens[-1]
        frame.windows, frame.dropped, frame.outcomes = (), (), output.outcomes

    def _wanted(self, window: Window) -> bool:
        if not window.tokens:
            self._next.pop(window.slot, None)
            return True
        if window.epoch < self._epochs[window.slot]:
            return False
        if not self._last or not window.outputs or window.opening or window.embed:
            return True
        return self._next.get(window.slot) == (window.position, window.tokens[0])

    def _problem(self, frame: Frame) -> str:
        windows = frame.windows
        width = sum(len(window.tokens) for window in windows)
        if len(self._frames) >= MAX_FRAMES:
            return "too many are in flight"
        tiles = [window for window in windows if window.tile]
        if any(len(w.tokens) != width or w.outputs or w.embed or w.onward for w in tiles):
            return "a tile shares it, or has outputs"
        # The first stage alone knows how long a tile's rows are.
        fits = len(frame.activations) == width * self._row_bytes or (tiles and not self._row_bytes)
        if width > self._options.width or not fits:
            return f"it has {width} tokens and {len(frame.activations)} bytes of activations"
        if len(set(slots := [w.slot for w in windows if not w.is_move])) < len(slots):
            return "a slot has two windows"
        if not all(map(_KEY.fullmatch, frame.dropped)):
            return "it drops a prefix by something other than a key"
        if len({window.embed for window in windows if window.tokens}) > 1:
            return "it mixes embeddings with generation"
        if not frame.patience > 0:
            return "it allows no time"
        whole, context = self._last and not self._row_bytes, self._options.context
        problems = (
            self._window_problem(window) or onward.problem(window, width, whole, context)
            for window in windows
        )
        return next(filter(None, problems), "")

    def _window_problem(self, window: Window) -> str:
        size = len(window.tokens)
        if not 0 <= window.slot < self._options.slots:
            return f"there is no slot {window.slot}"
        if not 0 <= window.position <= self._options.context - size:
            return f"{size} tokens at position {window.position} do not fit the context"
        if not 0 <= window.outputs <= size:
            return f"{size} tokens cannot have {window.outputs} outputs"
        if window.checkpoint is not None and not (size and 0 <= window.checkpoint < CHECKPOINTS):
            return f"there is no checkpoint {window.checkpoint}"
        if (lengths := window.lengths) and not (
            window.embed and not window.position and min(lengths) > 0 and sum(lengths) == size
        ):
            return "its lengths are not those of whole inputs to embed"
        if window.is_move:
            return self._move_problem(window)
        if not self._are_tokens(window.tokens):
            return "a token id is out of range"
        return self._opening_problem(window.opening) if window.opening else ""

    def _move_problem(self, move: Window) -> str:
        if move.tokens or (move.source is not None and move.save is not None):
            return "a move has tokens, or both a source and a key to save under"
        if isinstance(move.source, int):
            known = 0 <= move.source < self._options.slots and move.source != move.slot
            return "" if known else f"slot {move.slot} cannot start from slot {move.source}"
        return "" if _KEY.fullmatch(move.source or move.save or "") else "a move has no key"

    def _opening_problem(self, opening: Opening) -> str:
        named = [*opening.answer, *(token for token, _ in opening.sampling.logit_bias)]
        if opening.sampling.seed is None or len(opening.answer) > self._options.context:
            return "its opening has no seed, or too long an answer"
        return "" if self._are_tokens(named) else "a token id in its opening is out of range"

    def _are_tokens(self, tokens: Sequence[int]) -> bool:
        return not tokens or (min(tokens) >= 0 and max(tokens) < self._vocabulary)
