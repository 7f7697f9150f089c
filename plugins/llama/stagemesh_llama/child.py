"""The process in which llama.cpp runs, so that an abort or a hang takes no node with it.

It answers calls on its standard input, which is a socket. Once one has opened a stage, it answers
frames there until the socket ends. A call and its answer are msgpack, and an error is text; a
frame is what `sm_stage_run` takes and gives.
"""

import os
import resource
import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec

from stagemesh import MeshError
from stagemesh_llama.binding import library
from stagemesh_llama.calls import (
    ABANDON,
    Assess,
    Call,
    EncodeTile,
    LayOut,
    ListDevices,
    ListTypes,
    Measure,
    Open,
    OpenProjector,
    ReadAdapter,
    ReadIndex,
    ReadMemory,
    ReadSideFile,
    TimeDevice,
    TryDevice,
    TryProjector,
)
from stagemesh_llama.channel import ANSWER, ERROR, PROGRESS, parent, receive, send
from stagemesh_llama.stage import probing
from stagemesh_llama.stage.adapters import read_adapter
from stagemesh_llama.stage.attaching import read_side_file
from stagemesh_llama.stage.manifest import read_index
from stagemesh_llama.stage.measuring import measure
from stagemesh_llama.stage.native import NativeStage
from stagemesh_llama.stage.survey import assess
from stagemesh_llama.vision.native import NativeProjector

_PROGRESS_SECONDS = 0.2
_MOST_FILES = 10240
"""A stage keeps its files open, and a worker has one for each tensor. macOS allows no more."""


@contextmanager
def _reporting(node: socket.socket) -> Iterator[None]:
    """Tells the node how many bytes of weights have been read."""
    ended, count = threading.Event(), library().sm_weights_read

    def report() -> None:
        told, last = 0, False
        while not last:
            last = ended.wait(_PROGRESS_SECONDS)
            if (read := count()) != told:
                send(node, PROGRESS, msgspec.msgpack.encode(told := read))

    (thread := threading.Thread(target=report)).start()
    try:
        yield
    finally:
        ended.set()
        thread.join()


def _version(path: str) -> str:
    found = Path(path).stat()
    return f"{found.st_ino} {found.st_size} {found.st_ctime_ns}"


def _answer(call: Call, bulk: bytes, node: socket.socket, held: list[NativeProjector]) -> None:
    def reply(answer: object) -> None:
        send(node, ANSWER, msgspec.msgpack.encode(answer))

    match call:
        case Open(model, start, end, options, hardware, gpus, hands, alarm):
            with _reporting(node):
                stage = NativeStage(model, range(start, end), options, hardware, gpus, hands)
            reply((stage.row_bytes, stage.report()))
            stage.serve(node.fileno(), alarm)
        case Assess(model, options):
            reply(assess(model, options))
        case Measure(model, start, end, options, hardware, gpus, share):
            reply(measure(model, range(start, end), options, hardware, gpus, share))
        case ReadSideFile(paths, header, whole):
            reply(read_side_file(paths, header, whole))
        case ReadAdapter(model, path):
            reply(read_adapter(model, path))
        case TryProjector(model, path):
            reply(NativeProjector(model, path, "", 1).needs())
        case OpenProjector(model, path, gpu, threads):
            held.append(NativeProjector(model, path, gpu, threads))
            signal.signal(ABANDON, lambda *_: held[0].abandoned.set())
            reply(_version(path))
        case LayOut():
            reply(held[0].lay_out(bulk))
        case EncodeTile(number):
            reply(held[0].encode(bulk or None, number))
        case ListDevices():
            reply(probing.devices())
        case ReadMemory(device):
            reply(probing.memory(device))
        case TimeDevice(device, threads, lean):
            reply(probing.speed(device, threads, lean))
        case ListTypes(of):
            reply(probing.weight_types(of))
        case TryDevice(device, weights):
            reply(probing.error(device, weights))
        case ReadIndex(paths, header, whole):
            reply(read_index(paths, header, whole))


def _let_threads_spin(call: Call) -> None:
    """It takes effect with the first call, which loads the library.

    Idle threads would spin for many milliseconds, on the cores that a draft model needs next. But
    those of a shared stage should outlast a wait for the other nodes.
    """
    if "OMP_WAIT_POLICY" not in os.environ:
        shared = isinstance(call, Open) and call.hands
        os.environ.setdefault("GOMP_SPINCOUNT", "100000" if shared else "20000")
        os.environ.setdefault("KMP_BLOCKTIME", "1")


def main() -> None:
    files, ceiling = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= files < _MOST_FILES:
        files = ceiling if 0 <= ceiling < _MOST_FILES else _MOST_FILES
        resource.setrlimit(resource.RLIMIT_NOFILE, (files, ceiling))
    held: list[NativeProjector] = []
    with parent() as node:
        while message := receive(node):
            _let_threads_spin(call := msgspec.msgpack.decode(message[0], type=Call))
            try:
                _answer(call, message[1], node, held)
            except MemoryError:
                send(node, ERROR, b"llama.cpp's process ran out of memory")
            except (MeshError, OSError) as error:
                send(node, ERROR, str(error).encode(errors="replace"))
            del call, message  # the plan counts an image's file only while it is read


if __name__ == "__main__":
    main()
