"""The fake backend's stage, which refuses all that a real one would get wrong."""

import os
import struct
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import anyio
import msgspec
from msgspec.structs import replace

from stagemesh.backend import Stage, StageOptions, StageOutput
from stagemesh.errors import StageError
from stagemesh.requests import Sampling
from stagemesh.sharing import Share
from stagemesh.testing import language
from stagemesh.windows import (
    CHECKPOINTS,
    Ahead,
    AnyWindow,
    Close,
    Fork,
    Load,
    Move,
    Outcome,
    Save,
    Tile,
    TileWindow,
    Window,
)

if TYPE_CHECKING:
    from stagemesh.testing.backend import FakeBackend

_ROW = struct.Struct("<Q")


@dataclass
class _Slot:
    history: str = ""
    states: list[list[int]] = field(default_factory=list)
    """For each position, the state of each of the stage's layers."""
    floor: int = 0
    """The earliest position that it can rewind to."""
    checkpoints: dict[int, int] = field(default_factory=dict)
    sampling: Sampling | None = None
    answered: int = 0


class FakeProjector:
    """An image is any bytes, with a row for each."""

    async def lay_out(self, image: bytes) -> Sequence[int | Tile]:
        return [Tile(len(image), len(image))]

    async def encode(self, image: bytes, tile: int) -> bytes:
        return b"".join(map(_ROW.pack, language.rows_of(image)))


class FakeStage(Stage):
    row_bytes = 0
    projector: FakeProjector | None = None

    def __init__(
        self,
        backend: "FakeBackend",
        layers: range,
        weights: Sequence[int],
        options: StageOptions,
        files: Sequence[int],
    ) -> None:
        """`files` are the descriptors of those that hold its weights."""
        self._written = {file: os.fstat(file).st_mtime_ns for file in files}
        self.layers = layers
        self.adapters: dict[str, bytes] = {}
        self.row_bytes = _ROW.size if layers.start else 0
        self.projector = FakeProjector() if options.images and not layers.start else None
        self._backend = backend
        self._share = Share()
        self._fraction = len(layers) / backend.layers
        self._weights = weights
        self._options = options
        self._last = layers.stop == backend.layers
        self._slots = [_Slot() for _ in range(options.slots)]
        self._running = False
        self._crashed = False

    @property
    def open_sequences(self) -> int:
        """Sequences that were opened and have not been ended. Only the last stage knows."""
        return sum(slot.sampling is not None for slot in self._slots)

    async def run(self, windows: Sequence[AnyWindow], activations: bytes) -> StageOutput:
        return await self._pass(windows, activations)

    async def _pass(self, windows: Sequence[AnyWindow], activations: bytes) -> StageOutput:
        tokens = [token for window in windows for token in window.tokens]
        self._check(windows, tokens, activations)
        self._running = True
        try:
            await self._spend(windows, activations)
        finally:
            self._running = False
        self._backend.computed += len(tokens)

        inputs = iter([row for (row,) in _ROW.iter_unpack(activations)] or tokens)
        rows, outcomes = [], []
        for window in windows:
            slot = self._slots[window.slot]
            rows += self._compute(slot, window, [next(inputs) for _ in window.tokens])
            if self._last:
                outcomes.append(self._sample(slot, window))
        if self._last:
            await self._go_ahead(windows, outcomes)
        return StageOutput(b"" if self._last else b"".join(map(_ROW.pack, rows)), outcomes)

    async def _spend(self, windows: Sequence[AnyWindow], activations: bytes) -> None:
        """Take the frame's time, and meet whatever fault has been arranged."""
        backend = self._backend
        tokens = [token for window in windows for token in window.tokens]
        cost = backend.frame_seconds + backend.token_seconds * len(tokens)
        await anyio.sleep(cost * self._fraction)
        if backend.hung or (self._last and backend.hang_token in tokens):
            await anyio.sleep_forever()
        if backend.crash_token in tokens and self._last:
            self._crashed = True
            backend.crashes += 1
        if self._crashed or backend.broken:
            raise StageError("The fake stage has crashed.")
        if any(os.fstat(file).st_mtime_ns != then for file, then in self._written.items()):
            raise StageError("its weights were written to while they were in use")

    async def move(self, move: Move) -> str:
        copies = self._backend.copies or isinstance(move, Close)
        self._refuse({"calls overlap": self._running, "it makes no copies": not copies})
        slot = self._slots[move.slot]
        slot.sampling = None
        match move:
            case Close():
                return ""
            case Save():
                self._go_back(slot, min(move.position, len(slot.states)))
                return _save(msgspec.msgpack.encode((self._share, slot)), Path(move.file))
            case Fork():
                state = msgspec.msgpack.encode((self._share, self._slots[move.source]))
            case Load():
                state = _load(Path(move.file))
        share, slot = msgspec.msgpack.decode(state, type=tuple[Share, _Slot])
        self._refuse({"it was given another share's cache": share != self._share})
        self._slots[move.slot], slot.sampling = slot, None
        if self._backend.rewind is not None:  # what takes a slot back is not copied
            slot.floor = len(slot.states) + isinstance(move, Fork)
        self._go_back(slot, move.position)
        return ""

    async def _go_ahead(self, windows: Sequence[AnyWindow], outcomes: list[Outcome]) -> None:
        """One pass decodes the next token of every window that goes on."""
        steps = {
            n: step for n, each in enumerate(windows) if (step := self._step(each, outcomes[n]))
        }
        rests = (await self._pass([*steps.values()], b"")).outcomes if steps else ()
        for n, rest in zip(steps, rests, strict=True):
            first = outcomes[n]
            tokens, logprobs = [*first.tokens, *rest.tokens], [*first.logprobs, *rest.logprobs]
            outcomes[n] = replace(rest, tokens=tokens, logprobs=logprobs)

    def _step(self, window: AnyWindow, first: Outcome) -> Window | None:
        sampling = self._slots[window.slot].sampling
        most = window.ahead.tokens if isinstance(window, Window) and window.ahead else 0
        if not (0 < len(first.tokens) < most and sampling):
            return None
        if first.tokens[-1] == language.END and not sampling.ignore_eos:
            return None
        position = window.position + len(window.tokens) - window.outputs + len(first.tokens)
        left = Ahead(most - len(first.tokens))
        last = first.tokens[-1:]
        return Window(window.slot, 0, position, last, 1, ahead=left, adapters=window.adapters)

    def _check(
        self, windows: Sequence[AnyWindow], tokens: Sequence[int], activations: bytes
    ) -> None:
        options = self._options
        row_bytes = _ROW.size if isinstance(windows[0], TileWindow) else self.row_bytes
        rules = {
            "calls overlap": self._running,
            "a slot has two windows": len({window.slot for window in windows}) < len(windows),
            "the frame is too wide": len(tokens) > options.width,
            "activations have the wrong length": len(activations) != len(tokens) * row_bytes,
            "windows have different adapters": len({window.adapters for window in windows}) > 1,
            "a window is empty": not all(window.tokens for window in windows),
            "no such token": any(not 0 <= token <= language.END for token in tokens),
            "no such slot": any(not 0 <= w.slot < options.slots for w in windows),
            "no such checkpoint": any(not 0 <= (w.checkpoint or 0) < CHECKPOINTS for w in windows),
            "more outputs than tokens": any(not 0 <= w.outputs <= len(w.tokens) for w in windows),
            "outside the context": any(
                not 0 <= w.position <= options.context - len(w.tokens) for w in windows
            ),
        }
        self._refuse(rules)

    def _refuse(self, rules: dict[str, bool]) -> None:
        for rule, broken in rules.items():
            if broken:
                self._backend.misuses.append(rule)
                raise StageError(f"The fake stage was misused: {rule}.")

    def _go_back(self, slot: _Slot, position: int) -> None:
        held = len(slot.states)
        if position > held:
            raise StageError(f"A window starts at {position}, but its slot ends at {held}.")
        if position < slot.floor:
            if position and position not in slot.checkpoints.values():
                raise StageError(f"A window at {position} rewinds past {slot.floor}.")
            slot.floor = position
        if position < held and (self._backend.drafts_only or not self._backend.pipelined):
            slot.floor = position
        slot.checkpoints = {n: at for n, at in slot.checkpoints.items() if at <= position}
        slot.history = slot.history[:position]
        del slot.states[position:]

    def _compute(self, slot: _Slot, window: AnyWindow, inputs: Sequence[int]) -> list[int]:
        self._go_back(slot, position := window.position)
        slot.history += "".join(map(chr, window.tokens))
        weights = self._weights
        for key, scale in window.adapters:
            weights = language.adapted(weights, self.adapters[key], scale)
        for value in inputs:
            before = slot.states[-1] if slot.states else [0] * len(self.layers)
            slot.states.append(language.advance(weights, before, value))
        if self._backend.rewind is not None:
            slot.floor = max(slot.floor, len(slot.states) - self._backend.rewind)
        short = len(window.tokens) <= (self._backend.rewind or 0) + 1
        if not self._backend.pipelined:
            slot.floor = position + 1 if short else len(slot.states)
        elif self._backend.drafts_only and not (short and window.outputs):
            slot.floor = len(slot.states)
        if window.checkpoint is not None:
            slot.checkpoints[window.checkpoint] = len(slot.states)
        return [states[-1] for states in slot.states[position:]]

    def _sample(self, slot: _Slot, window: AnyWindow) -> Outcome:
        if isinstance(window, Window) and window.opening:
            slot.sampling, slot.answered = window.opening.sampling, len(window.opening.answer)
        if self._backend.error_token in set(window.tokens):
            return Outcome(window.slot, error="The logits are not finite.", not_finite=True)
        if not window.outputs:
            return Outcome(window.slot)
        if not isinstance(window, Window):
            return Outcome(window.slot, embedding=language.embedding(slot.states[-1][-1]))
        if (sampling := slot.sampling) is None:
            raise StageError("A window has outputs, but its sequence was never opened.")
        tokens = []
        for at in range(len(slot.states) - window.outputs, len(slot.states)):
            history, state = slot.history[: at + 1], slot.states[at][-1]
            token = language.pick(
                history, state, sampling, slot.answered, self._backend.mean_length
            )
            tokens.append(token)
            slot.answered += 1
            ended = token == language.END and not sampling.ignore_eos
            if ended or slot.history[at + 1 : at + 2] != chr(token):
                break
        draft: list[int] = []
        for _ in range(self._options.attached_tokens * window.attached):
            history += chr((draft or tokens)[-1])
            draft.append(language.copy(history) or tokens[-1])
        logprobs = (
            [] if sampling.logprobs is None else [_odds(t, sampling.logprobs) for t in tokens]
        )
        return Outcome(window.slot, tokens, logprobs, draft)


def _save(state: bytes, file: Path) -> str:
    if len(state) + _ROW.size > file.stat().st_size:
        return "There is no room."
    file.write_bytes(_ROW.pack(len(state)) + state)
    return ""


def _load(file: Path) -> bytes:
    saved = file.read_bytes()
    return saved[_ROW.size :][: _ROW.unpack_from(saved)[0]]


def _odds(token: int, top: int) -> list[tuple[int, float]]:
    likeliest = [((token + n) % language.END if n else token, -1.0 - n) for n in range(top)]
    return [(token, -1.0), *likeliest]
