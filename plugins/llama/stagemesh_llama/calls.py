"""What a node may ask of `child.py`."""

import signal

import msgspec
from msgspec import Struct

from stagemesh import Device, Hardware, Model, Outcome, StageOptions

ABANDON = signal.SIGUSR1
"""Has a child that has opened a projector stop decoding an image."""

decode_outcomes = msgspec.json.Decoder(list[Outcome]).decode


class _Call(Struct, frozen=True, tag=True, array_like=True):
    pass


class ReadIndex(_Call, frozen=True):
    paths: list[str]
    header: str
    whole: bool = True
    """False if the files may end after their headers."""


class ReadSideFile(_Call, frozen=True):
    paths: list[str]
    header: str


class Probe(_Call, frozen=True):
    hardware: Hardware


class Assess(_Call, frozen=True):
    model: Model
    options: StageOptions


class Open(_Call, frozen=True):
    model: Model
    start: int
    end: int
    options: StageOptions
    hardware: Hardware
    gpus: list[Device]


class TryProjector(_Call, frozen=True):
    model: Model
    path: str


class OpenProjector(_Call, frozen=True):
    """Answered by the version of the file that was read."""

    model: Model
    path: str
    gpu: str
    threads: int


class LayOut(_Call, frozen=True):
    """Like `EncodeTile`, for a child that has opened a projector."""

    image: bytes


class EncodeTile(_Call, frozen=True):
    image: bytes | None
    """None for the image of the call before, unless that was its last tile."""
    number: int


Call = (
    ReadIndex
    | ReadSideFile
    | Probe
    | Assess
    | Open
    | TryProjector
    | OpenProjector
    | LayOut
    | EncodeTile
)
