"""The latest frames of each model that this node heads."""

from collections.abc import Sequence

from msgspec.structs import replace

from stagemesh import FrameTraced, Measurement

KEPT = 120
MODELS = 16
"""Only those that computed last are kept, since no measurement says that a model has gone."""


class Timeline:
    def __init__(self) -> None:
        self.frames: dict[str, list[FrameTraced]] = {}
        """Replaced whole, since it is written on a thread and read on the event loop."""

    def record(self, measurements: Sequence[Measurement]) -> None:
        frames = {model: list(kept) for model, kept in self.frames.items()}
        for each in measurements:
            if isinstance(each, FrameTraced):
                kept = frames[each.model] = frames.pop(each.model, [])
                kept.append(replace(each, requests=()))
        self.frames = {model: kept[-KEPT:] for model, kept in list(frames.items())[-MODELS:]}
