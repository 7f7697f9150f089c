"""The processes that run native code on users' text, so that none can stall or end a node.

The first loads the vocabulary, which takes a large part of a second, and then only forks clerks,
which takes a few milliseconds. A clerk answers one call at a time on a socket of its own, and the
kernel holds it to that call's limits.
"""

import os
import resource
import signal
import socket
import struct
import threading
import traceback
from array import array
from collections.abc import Sequence
from contextlib import suppress
from enum import IntEnum
from functools import partial
from pathlib import Path
from typing import NoReturn

import msgspec
import psutil
from msgspec import Struct

from stagemesh import Chat, Infill, MeshError, RequestError
from stagemesh_llama.infill import infill_tokens
from stagemesh_llama.text import NativeChat, NativeText

CALL = struct.Struct("=IfQ")
"""Before a call's JSON: its length, and the seconds and bytes that it may use."""
REPLY = struct.Struct("=IIB?")
"""Before a reply's msgpack: its length, the bytes of token ids behind it, its `Ending`, and
whether the clerk has grown so much that it should be replaced."""
ORDER = struct.Struct("=Q")
"""A clerk's number. With a socket it orders a new clerk, and without one that clerk's end."""

_STACK_BYTES = 256 << 20
"""Some pre-tokenizers are a std::regex, which recurses for each letter of a word."""
_GROWTH_BYTES = 64 << 20
_NICENESS = 5
"""Stages come first, and yet a clerk gets a quarter of a core that a stage also wants."""


class Ending(IntEnum):
    DONE = 0
    REFUSED = 1
    OUT_OF_TIME = 2
    OUT_OF_MEMORY = 3
    CRASHED = 4


class Refusal(Struct, frozen=True):
    message: str
    status: int = 400
    code: str = "invalid_request"
    param: str | None = None


class Load(Struct, frozen=True):
    descriptor: int
    """Of the GGUF file."""
    chat_template: str | None


class _Call(Struct, frozen=True, tag=True, array_like=True):
    pass


class Encode(_Call, frozen=True):
    text: str
    add_special: bool
    parse_special: bool


class EncodeInputs(_Call, frozen=True):
    """Answered by how many of the tokens belong to each text."""

    texts: Sequence[str]
    query: str | None


class Fill(_Call, frozen=True):
    prefix: str
    infill: Infill


class Prepare(_Call, frozen=True):
    chat: Chat


class Read(_Call, frozen=True):
    """More of the answer to the chat that this clerk prepared last."""

    pieces: Sequence[tuple[int, str]]
    final: bool


Call = Encode | EncodeInputs | Fill | Prepare | Read
_decode_call = msgspec.json.Decoder(Call).decode


class _Clerk:
    def __init__(self, text: NativeText, connection: socket.socket) -> None:
        self._text = text
        self._connection = connection
        self._chat: NativeChat | None = None

    def _answer(self, call: Call) -> tuple[object, Sequence[int]]:
        match call:
            case Encode(text, add_special, parse_special):
                return None, self._text.encode(
                    text, add_special=add_special, parse_special=parse_special
                )
            case EncodeInputs(texts, query):
                inputs = self._text.encode_inputs(texts, query)
                return [*map(len, inputs)], [token for tokens in inputs for token in tokens]
            case Fill(prefix, infill):
                encode = partial(self._text.encode, add_special=False, parse_special=False)
                return None, infill_tokens(self._text.facts.infill, encode, prefix, infill)
            case Prepare(chat):
                self._chat = self._text.prepare(chat)
                return self._chat.rendered, self._chat.tokens
            case Read(pieces, final):
                assert self._chat is not None
                return self._chat.read(pieces, final=final), ()

    def serve(self) -> None:
        mapped, peak = psutil.Process().memory_info().vms, _peak_bytes()
        ceiling = resource.getrlimit(resource.RLIMIT_AS)[1]
        with self._connection.makefile("rb") as incoming, suppress(ConnectionError):
            while header := incoming.read(CALL.size):
                size, seconds, allowed = CALL.unpack(header)
                with suppress(ValueError):  # the node's own limit is lower
                    resource.setrlimit(resource.RLIMIT_AS, (mapped + allowed, ceiling))
                signal.setitimer(signal.ITIMER_PROF, seconds)
                ending, value, tokens = self._try(incoming.read(size))
                _reply(self._connection, ending, value, tokens, _peak_bytes() - peak)

    def _try(self, call: bytes) -> tuple[Ending, object, Sequence[int]]:
        try:
            return Ending.DONE, *self._answer(_decode_call(call))
        except MemoryError:
            return Ending.OUT_OF_MEMORY, None, ()
        except RequestError as error:
            return Ending.REFUSED, Refusal(str(error), error.status, error.code, error.param), ()
        except Exception as error:
            traceback.print_exc()
            return Ending.CRASHED, type(error).__name__, ()


def _peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if psutil.MACOS else 1024)


def _reply(
    connection: socket.socket,
    ending: Ending,
    value: object,
    tokens: Sequence[int] = (),
    growth: int = 0,
) -> None:
    message, ids = msgspec.msgpack.encode(value), array("i", tokens).tobytes()
    header = REPLY.pack(len(message), len(ids), ending, growth > _GROWTH_BYTES)
    connection.sendall(header + message + ids)


class _Forker:
    """It keeps each clerk's socket, to tell the node how that clerk has died."""

    def __init__(self, text: NativeText, orders: socket.socket) -> None:
        self._text = text
        self._orders = orders
        self._clerks: dict[int, tuple[int, socket.socket]] = {}

    def serve(self) -> None:
        signal.signal(signal.SIGCHLD, lambda *_: self._bury())
        with suppress(ConnectionError):
            while (order := socket.recv_fds(self._orders, ORDER.size, 1))[0]:
                signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])
                (number,), descriptors = ORDER.unpack(order[0]), order[1]
                if descriptors:
                    connection = socket.socket(fileno=descriptors[0])
                    self._clerks[number] = os.fork() or self._be_clerk(connection), connection
                elif number in self._clerks:
                    os.kill(self._clerks[number][0], signal.SIGKILL)
                signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD])
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        for pid, _ in self._clerks.values():
            os.kill(pid, signal.SIGKILL)

    def _be_clerk(self, connection: socket.socket) -> NoReturn:
        try:
            for other in (self._orders, *(each for _, each in self._clerks.values())):
                other.close()
            os.nice(_NICENESS)
            threading.stack_size(_STACK_BYTES)
            thread = threading.Thread(target=_Clerk(self._text, connection).serve)
            thread.start()
            thread.join()
        finally:
            os._exit(0)

    def _bury(self) -> None:
        for number, (pid, connection) in list(self._clerks.items()):
            with suppress(ChildProcessError):  # this handler can interrupt itself
                ended, status = os.waitpid(pid, os.WNOHANG)
                if ended:
                    del self._clerks[number]
                    with connection, suppress(OSError):
                        connection.setblocking(False)
                        _reply(connection, *_cause(status))


def _cause(status: int) -> tuple[Ending, str | None]:
    if not os.WIFSIGNALED(status):
        return Ending.CRASHED, "it exited"
    if os.WTERMSIG(status) == signal.SIGPROF:
        return Ending.OUT_OF_TIME, None
    # Rust aborts when it gets no memory, and a stack that overflows is a segmentation fault.
    if os.WTERMSIG(status) in (signal.SIGABRT, signal.SIGSEGV):
        return Ending.OUT_OF_MEMORY, None
    return Ending.CRASHED, signal.strsignal(os.WTERMSIG(status))


def main() -> None:
    # These reach the whole process group, and it is for the node to decide when this one ends.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    os.environ["GGML_NO_BACKTRACE"] = "1"  # or an abort waits for a debugger to print one
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with socket.socket(fileno=0) as orders, suppress(ConnectionError):
        with orders.makefile("rb") as incoming:
            load = msgspec.json.decode(incoming.readline(), type=Load)
        os.lseek(load.descriptor, 0, os.SEEK_SET)  # on macOS, /dev/fd shares the offset
        try:
            text = NativeText(Path(f"/dev/fd/{load.descriptor}"), load.chat_template)
        except MeshError as error:
            _reply(orders, Ending.REFUSED, Refusal(str(error)))
            return
        _reply(orders, Ending.DONE, (text.facts, text.pieces()))
        text.warm_up()
        _Forker(text, orders).serve()
    os._exit(0)  # the node is waiting, and freeing a vocabulary is slow


if __name__ == "__main__":
    main()
