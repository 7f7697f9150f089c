"""The process in which llama.cpp runs, so that an abort or a hang takes no node with it.

It answers calls on its standard input, which is a socket. Once one has opened a stage, it answers
frames there until the socket ends. A call and its answer are msgpack; a frame is what
`sm_stage_run` takes and gives.
"""

import os
import signal
import socket
import struct
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import msgspec
from msgspec import Struct

from stagemesh import Device, Hardware, MeshError, Model, StageOptions
from stagemesh_llama.attaching import read_side_file
from stagemesh_llama.binding import library
from stagemesh_llama.devices import probe
from stagemesh_llama.manifest import read_index
from stagemesh_llama.projector import NativeProjector
from stagemesh_llama.stage import NativeStage
from stagemesh_llama.survey import assess

HEADER = struct.Struct("=III")
"""Before each message: its length, that of the activations behind it, and its kind."""
ANSWER, ERROR, PROGRESS = range(3)
"""An error is text. Progress is the bytes of weights read so far, and may precede an answer."""
_PROGRESS_SECONDS = 0.2
_SOCKET = 0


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
    model: Model
    path: str
    gpu: str
    threads: int


class LayOut(_Call, frozen=True):
    """Like `EncodeTile`, for a child that has opened a projector."""

    image: bytes


class EncodeTile(_Call, frozen=True):
    """Of the image that was laid out last."""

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


@contextmanager
def _reporting(send: Callable[[bytes, int], None]) -> Iterator[None]:
    ended, count = threading.Event(), library().sm_weights_read

    def report() -> None:
        told, last = 0, False
        while not last:
            last = ended.wait(_PROGRESS_SECONDS)
            if (read := count()) != told:
                send(msgspec.msgpack.encode(told := read), PROGRESS)

    (thread := threading.Thread(target=report)).start()
    try:
        yield
    finally:
        ended.set()
        thread.join()


def _answer(call: Call, send: Callable[[bytes, int], None], held: list[NativeProjector]) -> None:
    def reply(answer: object) -> None:
        send(msgspec.msgpack.encode(answer), ANSWER)

    match call:
        case Open(model, start, end, options, hardware, gpus):
            with _reporting(send):
                stage = NativeStage(model, range(start, end), options, hardware, gpus)
            reply((stage.row_bytes, stage.report()))
            stage.serve(_SOCKET)
        case Assess(model, options):
            reply(assess(model, options))
        case ReadSideFile(paths, header):
            reply(read_side_file(paths, header))
        case TryProjector(model, path):
            reply(NativeProjector(model, path, "", 1).needs())
        case OpenProjector(model, path, gpu, threads):
            held.append(NativeProjector(model, path, gpu, threads))
            reply(None)
        case LayOut(image):
            reply(held[0].lay_out(image))
        case EncodeTile(number):
            reply(held[0].encode(number))
        case Probe(hardware):
            reply(probe(hardware))
        case ReadIndex(paths, header, whole):
            reply(read_index(paths, header, whole))


def main() -> None:
    # These reach the whole process group, and it is for the node to decide when this one ends.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    os.environ["GGML_NO_BACKTRACE"] = "1"  # or an abort waits for a debugger to print one
    if "OMP_WAIT_POLICY" not in os.environ:
        # Idle threads would spin for many milliseconds, on the cores that a draft model needs next.
        os.environ.setdefault("GOMP_SPINCOUNT", "20000")
        os.environ.setdefault("KMP_BLOCKTIME", "1")
    with socket.socket(fileno=_SOCKET) as parent, parent.makefile("rb") as incoming:

        def send(message: bytes, kind: int) -> None:
            with suppress(ConnectionError):
                parent.sendall(HEADER.pack(len(message), 0, kind) + message)

        held: list[NativeProjector] = []
        while header := incoming.read(HEADER.size):
            call = msgspec.msgpack.decode(incoming.read(HEADER.unpack(header)[0]), type=Call)
            try:
                _answer(call, send, held)
            except (MeshError, OSError) as error:
                send(str(error).encode(errors="replace"), ERROR)


if __name__ == "__main__":
    main()
