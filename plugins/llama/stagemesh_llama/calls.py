"""What a node may ask of `child.py`."""

import signal
from collections.abc import Sequence

import msgspec
from msgspec import Struct

from stagemesh import Crew, Device, Hardware, Model, Outcome, Share, StageOptions

ABANDON = signal.SIGUSR1
"""Has a child that has opened a projector stop decoding an image."""

decode_outcomes = msgspec.json.Decoder(tuple[list[Outcome], list[float]]).decode
"""With `StageOutput.computing`."""


class Hands(Struct, frozen=True):
    """A `Crew`, for a process that has inherited its sockets."""

    share: Share
    wires: Sequence[tuple[int, bytes, bytes] | None]
    """By rank: the descriptor, and the keys for sending and receiving."""

    @classmethod
    def of(cls, crew: Crew) -> "Hands":
        own = {
            n: (w.socket.fileno(), w.sending_key, w.receiving_key) for n, w in crew.wires.items()
        }
        return cls(crew.share, [own.get(rank) for rank in range(len(crew.share.weights))])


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
    whole: bool = True


class ReadAdapter(_Call, frozen=True):
    model: Model
    path: str


class ListDevices(_Call, frozen=True):
    pass


class ReadMemory(_Call, frozen=True):
    device: str


class TimeDevice(_Call, frozen=True):
    device: str
    threads: int
    lean: bool = False


class ListTypes(_Call, frozen=True):
    model: Model | None


class TryDevice(_Call, frozen=True):
    device: str
    weights: str
    """The name of a type."""


class Assess(_Call, frozen=True):
    model: Model
    options: StageOptions


class Measure(_Call, frozen=True):
    model: Model
    start: int
    end: int
    options: StageOptions
    hardware: Hardware
    gpus: list[Device]
    share: Share


class Open(_Call, frozen=True):
    model: Model
    start: int
    end: int
    options: StageOptions
    hardware: Hardware
    gpus: list[Device]
    hands: Hands | None = None
    alarm: int = -1
    """For a follower: a socket on which it replies once, when it can follow no longer."""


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
    """Like `EncodeTile`, for a child that has opened a projector. The bulk is the image's file."""


class EncodeTile(_Call, frozen=True):
    """With no bulk, of the image of the call before, unless that was its last tile."""

    number: int


Call = (
    ReadIndex
    | ReadSideFile
    | ReadAdapter
    | ListDevices
    | ReadMemory
    | TimeDevice
    | ListTypes
    | TryDevice
    | Assess
    | Measure
    | Open
    | TryProjector
    | OpenProjector
    | LayOut
    | EncodeTile
)
