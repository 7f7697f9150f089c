"""Frames, and the rules by which a stage takes them: check, skip the stale, compute the rest."""

from collections import deque
from collections.abc import Sequence

from msgspec import Struct

from stagemesh.backend import StageOptions, StageOutput
from stagemesh.decoding import onward
from stagemesh.errors import LinkError
from stagemesh.windows import CHECKPOINTS, Opening, Outcome, Window

MAX_FRAMES = 64
"""In flight on one ring. Receivers always read, so this bounds their queues and nothing jams."""


class Visit(Struct, frozen=True, array_like=True):
    """What a frame cost at one stage."""

    tokens: int
    waited: float
    busy: float


class Frame(Struct, tag=True):
    """One message round the ring. It always comes back, even if every window was dropped."""

    number: int
    windows: Sequence[Window]
    """Of different slots."""
    patience: float
    """A stage that spends this many seconds on it has failed."""
    activations: bytes = b""
    outcomes: Sequence[Outcome] = ()
    visits: list[Visit] = []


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
        return frame, arrived

    def finish(self, frame: Frame, output: StageOutput) -> None:
        """Turn a frame that was taken into the one to pass on."""
        frame.activations = output.activations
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
        frame.windows, frame.outcomes = (), output.outcomes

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
        if width > self._options.width or len(frame.activations) != width * self._row_bytes:
            return f"it has {width} tokens and {len(frame.activations)} bytes of activations"
        if len({window.slot for window in windows}) < len(windows):
            return "a slot has two windows"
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
        if not self._are_tokens(window.tokens):
            return "a token id is out of range"
        return self._opening_problem(window.opening) if window.opening else ""

    def _opening_problem(self, opening: Opening) -> str:
        named = [*opening.answer, *(token for token, _ in opening.sampling.logit_bias)]
        if opening.sampling.seed is None or len(opening.answer) > self._options.context:
            return "its opening has no seed, or too long an answer"
        return "" if self._are_tokens(named) else "a token id in its opening is out of range"

    def _are_tokens(self, tokens: Sequence[int]) -> bool:
        return not tokens or (min(tokens) >= 0 and max(tokens) < self._vocabulary)
