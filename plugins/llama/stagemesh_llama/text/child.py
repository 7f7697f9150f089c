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
from stagemesh_llama.channel import ANSWER, parent, receive, send
from stagemesh_llama.text.infill import infill_tokens
from stagemesh_llama.text.native import NativeChat, NativeText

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


class Terms(Struct, frozen=True, array_like=True):
    """The bulk of a call, whose body is JSON."""

    seconds: float
    memory: int
    chats: frozenset[int]
    """Those whose parsers are still wanted."""


class Result(Struct, frozen=True, array_like=True):
    """The body of a reply, whose bulk is token ids."""

    ending: Ending
    value: msgspec.Raw
    grown: bool
    """Whether the clerk has grown so much that it should be replaced."""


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


class Constrain(_Call, frozen=True):
    grammar: str
    json_schema: str


class Render(_Call, frozen=True):
    chat: Chat


class Prepare(_Call, frozen=True):
    """The clerk keeps the parser of its answer, under its number."""

    number: int
    chat: msgspec.Raw


class Resume(_Call, frozen=True):
    """Makes a parser that another clerk had, and brings it as far as that one had come."""

    number: int
    chat: msgspec.Raw
    pieces: Sequence[tuple[int, str]]


class Read(_Call, frozen=True):
    """More of the answer to a chat whose parser this clerk has."""

    number: int
    pieces: Sequence[tuple[int, str]]
    final: bool


Call = Encode | EncodeInputs | Fill | Constrain | Render | Prepare | Resume | Read
_decode_chat = msgspec.json.Decoder(Chat).decode
_decode_call = msgspec.json.Decoder(Call).decode


class _Clerk:
    def __init__(self, text: NativeText, connection: socket.socket) -> None:
        self._text = text
        self._connection = connection
        self._chats: dict[int, NativeChat] = {}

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
            case Constrain(grammar, schema):
                return self._text.constrain(grammar, schema), ()
            case Render(shown):
                return self._text.prompt_text(shown), ()
            case Prepare(number, chat):
                made = self._chats[number] = self._text.prepare(_decode_chat(chat))
                return made.rendered, made.tokens
            case Resume(number, chat, pieces):
                self._chats[number] = self._text.prepare(_decode_chat(chat), constrained=False)
                if pieces:
                    self._chats[number].read(pieces, final=False)
                return None, ()
            case Read(number, pieces, final):
                return self._chats[number].read(pieces, final=final), ()

    def serve(self) -> None:
        mapped, peak = psutil.Process().memory_info().vms, _peak_bytes()
        ceiling = resource.getrlimit(resource.RLIMIT_AS)[1]
        while call := receive(self._connection):
            terms = msgspec.msgpack.decode(call[1], type=Terms)
            self._chats = {n: chat for n, chat in self._chats.items() if n in terms.chats}
            with suppress(ValueError):  # the node's own limit is lower
                resource.setrlimit(resource.RLIMIT_AS, (mapped + terms.memory, ceiling))
            signal.setitimer(signal.ITIMER_PROF, terms.seconds)
            ending, value, tokens = self._try(call[0])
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
    result = Result(ending, msgspec.Raw(msgspec.msgpack.encode(value)), growth > _GROWTH_BYTES)
    send(connection, ANSWER, msgspec.msgpack.encode(result), array("i", tokens).tobytes())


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
    with parent() as orders:
        if not (call := receive(orders)):
            return
        load = msgspec.json.decode(call[0], type=Load)
        os.lseek(load.descriptor, 0, os.SEEK_SET)  # on macOS, /dev/fd shares the offset
        try:
            text = NativeText(Path(f"/dev/fd/{load.descriptor}"), load.chat_template)
        except MeshError as error:
            _reply(orders, Ending.REFUSED, Refusal(str(error)))
            return
        except MemoryError:
            _reply(orders, Ending.REFUSED, Refusal("The tokenizer does not load: out of memory."))
            return
        _reply(orders, Ending.DONE, (text.facts, text.pieces()))
        text.warm_up()
        _Forker(text, orders).serve()
    os._exit(0)  # the node is waiting, and freeing a vocabulary is slow


if __name__ == "__main__":
    main()
