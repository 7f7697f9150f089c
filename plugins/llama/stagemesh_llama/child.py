"""The process in which llama.cpp runs, so that an abort or a hang takes no node with it.

It answers calls, one at a time, on its standard input, which is a socket. It ends when that does.
"""

import os
import signal
import socket
import struct
from typing import Any

import msgspec
from msgspec import Struct

from stagemesh import Device, Hardware, MeshError, Model, StageOptions, Window
from stagemesh_llama.devices import probe
from stagemesh_llama.manifest import read_index
from stagemesh_llama.stage import NativeStage
from stagemesh_llama.survey import assess

LENGTH = struct.Struct("<I?")
"""Before each message: its length, and whether it is an error's text."""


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


class Run(_Call, frozen=True):
    windows: list[Window]
    activations: bytes


Call = ReadIndex | Probe | Assess | Open | Run


class _Child:
    stage: NativeStage

    def answer(self, call: Call) -> Any:
        match call:
            case Run(windows, activations):
                return self.stage.run(windows, activations)
            case Open(model, start, end, options, hardware, gpus):
                self.stage = NativeStage(model, range(start, end), options, hardware, gpus)
                return self.stage.row_bytes, self.stage.report()
            case Assess(model, options):
                return assess(model, options)
            case Probe(hardware):
                return probe(hardware)
            case ReadIndex(paths, header):
                return read_index(paths, header)


def main() -> None:
    # These reach the whole process group, and it is for the node to decide when this one ends.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    os.environ["GGML_NO_BACKTRACE"] = "1"  # or an abort waits for a debugger to print one
    child, calls = _Child(), msgspec.msgpack.Decoder(Call)
    with socket.socket(fileno=0) as parent, parent.makefile("rb") as incoming:
        while prefix := incoming.read(LENGTH.size):
            call = calls.decode(incoming.read(LENGTH.unpack(prefix)[0]))
            try:
                reply, failed = msgspec.msgpack.encode(child.answer(call)), False
            except (MeshError, OSError) as error:
                reply, failed = str(error).encode(errors="replace"), True
            try:
                parent.sendall(LENGTH.pack(len(reply), failed) + reply)
            except ConnectionError:
                return


if __name__ == "__main__":
    main()
