"""The process in which llama.cpp runs, so that an abort or a hang takes no node with it.

It answers one call on its standard input, which is a socket. If that opened a stage, it then
answers frames there until the socket ends. A call and its answer are msgpack; a frame is what
`sm_stage_run` takes and gives.
"""

import os
import signal
import socket
import struct
from collections.abc import Callable
from contextlib import suppress

import msgspec
from msgspec import Struct

from stagemesh import Device, Hardware, MeshError, Model, StageOptions
from stagemesh_llama.devices import probe
from stagemesh_llama.manifest import read_index
from stagemesh_llama.stage import NativeStage
from stagemesh_llama.survey import assess

HEADER = struct.Struct("=III")
"""Before each message: its length, that of the activations behind it, and 1 for an error's text."""
_SOCKET = 0


class _Call(Struct, frozen=True, tag=True, array_like=True):
    pass


class ReadIndex(_Call, frozen=True):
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


Call = ReadIndex | Probe | Assess | Open


def _answer(call: Call, reply: Callable[[object], None]) -> None:
    match call:
        case Open(model, start, end, options, hardware, gpus):
            stage = NativeStage(model, range(start, end), options, hardware, gpus)
            reply((stage.row_bytes, stage.report()))
            stage.serve(_SOCKET)
        case Assess(model, options):
            reply(assess(model, options))
        case Probe(hardware):
            reply(probe(hardware))
        case ReadIndex(paths, header):
            reply(read_index(paths, header))


def main() -> None:
    # These reach the whole process group, and it is for the node to decide when this one ends.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    os.environ["GGML_NO_BACKTRACE"] = "1"  # or an abort waits for a debugger to print one
    with socket.socket(fileno=_SOCKET) as parent, parent.makefile("rb") as incoming:

        def send(message: bytes, failed: bool = False) -> None:
            with suppress(ConnectionError):
                parent.sendall(HEADER.pack(len(message), 0, failed) + message)

        if header := incoming.read(HEADER.size):
            call = msgspec.msgpack.decode(incoming.read(HEADER.unpack(header)[0]), type=Call)
            try:
                _answer(call, lambda answer: send(msgspec.msgpack.encode(answer)))
            except (MeshError, OSError) as error:
                send(str(error).encode(errors="replace"), failed=True)


if __name__ == "__main__":
    main()
