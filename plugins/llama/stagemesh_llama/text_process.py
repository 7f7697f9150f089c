"""Starts `text_child.py`, and calls its clerks."""

import itertools
import select
import socket
import subprocess
import sys
import threading
import weakref
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import anyio
import msgspec
from anyio import to_thread

from stagemesh import RequestError, UsageError
from stagemesh_llama.text import Facts
from stagemesh_llama.text_child import CALL, ORDER, REPLY, Call, Ending, Load, Refusal

T = TypeVar("T")

SECONDS = 2.0
SECONDS_PER_MIB = 8.0
"""Processor time for one call. It is not the clock's, so that a busy machine refuses no more."""
SMALL_BYTES = 1 << 20
SMALL_MEMORY, SMALL_AT_ONCE = 512 << 20, 4
LARGE_MEMORY, LARGE_AT_ONCE = 2 << 30, 1
"""Large calls wait for each other, and never make a small one wait."""

IDLE_CLERKS = 4
_PIECE = 256 << 10


class _Forker:
    """The process that has the vocabulary. It ends, with its clerks, when this is collected."""

    def __init__(self, load: Load) -> None:
        self._orders, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "stagemesh_llama.text_child"],
                stdin=theirs.fileno(),
                stdout=sys.__stderr__,
                pass_fds=[load.descriptor],
            )
        weakref.finalize(self, self._end, self._orders, self._process)
        self._numbers = itertools.count()
        try:
            with self._orders.makefile("rb") as incoming:
                self._orders.sendall(msgspec.json.encode(load) + b"\n")
                size, _, ending, _ = REPLY.unpack(incoming.read(REPLY.size) or b"\0" * REPLY.size)
                self.loaded = incoming.read(size)
        except ConnectionError:
            self.loaded = b""
        if not self.loaded:
            raise UsageError("The tokenizer does not load: llama.cpp crashed.")
        if ending == Ending.REFUSED:
            raise UsageError(msgspec.msgpack.decode(self.loaded, type=Refusal).message)

    @staticmethod
    def _end(orders: socket.socket, process: "subprocess.Popen[bytes]") -> None:
        orders.close()
        process.wait()

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def fork(self) -> "Clerk":
        number, (ours, theirs) = next(self._numbers), socket.socketpair()
        with theirs, suppress(ConnectionError):  # the clerk's first call then fails
            socket.send_fds(self._orders, [ORDER.pack(number)], [theirs.fileno()])
        return Clerk(self, number, ours)

    def kill(self, number: int) -> None:
        with suppress(OSError):
            self._orders.send(ORDER.pack(number))


class Clerk:
    """A call that is cancelled, or goes past a limit, ends the process."""

    def __init__(self, forker: _Forker, number: int, connection: socket.socket) -> None:
        self._forker = forker
        self._number = number
        self._connection = connection
        connection.setblocking(False)
        self._close = weakref.finalize(self, connection.close)
        self._reply = bytearray()
        self._grown = False

    @property
    def reusable(self) -> bool:
        if self._grown or not self._close.alive:
            return False
        with suppress(BlockingIOError):
            with suppress(ConnectionError):
                self._connection.recv(1)  # only news of its death arrives unasked
            return False
        return True

    async def call(self, message: bytes, returns: type[T], param: str) -> tuple[T, memoryview]:
        """The reply to an encoded `Call`, and the token ids that came with it."""
        try:
            for writing in self._exchange(message):
                await (anyio.wait_writable if writing else anyio.wait_readable)(self._connection)
        except BaseException:
            self._kill()
            raise
        return self._result(len(message), returns, param)

    def call_blocking(self, message: bytes, returns: type[T], param: str) -> tuple[T, memoryview]:
        for writing in self._exchange(message):
            waiting = select.poll()
            waiting.register(self._connection, select.POLLOUT if writing else select.POLLIN)
            waiting.poll()
        return self._result(len(message), returns, param)

    def _exchange(self, message: bytes) -> Iterator[bool]:
        """Yields where it must wait: True to write, and False to read."""
        self._reply = reply = bytearray()
        unsent = memoryview(CALL.pack(len(message), *_limits(len(message))) + message)
        with suppress(ConnectionError):
            while unsent := unsent[self._send(unsent) :]:
                yield True
            while _missing(reply):
                yield False
                if not (more := self._connection.recv(_PIECE)):
                    return
                reply += more

    def _send(self, data: memoryview) -> int:
        try:
            return self._connection.send(data)
        except BlockingIOError:
            return 0

    def _result(self, asked: int, returns: type[T], param: str) -> tuple[T, memoryview]:
        reply, self._reply = self._reply, bytearray()
        if _missing(reply):
            self._kill()
            raise _crash("its connection ended")
        size, _, ending, self._grown = REPLY.unpack_from(reply)
        body = memoryview(reply)[REPLY.size :]
        if ending == Ending.DONE:
            return msgspec.msgpack.decode(body[:size], type=returns), body[size:].cast("i")
        if ending == Ending.REFUSED:
            refusal: dict[str, Any] = msgspec.msgpack.decode(body)
            raise RequestError(refusal.pop("message"), **refusal)
        self._kill()
        if ending == Ending.CRASHED:
            raise _crash(msgspec.msgpack.decode(body))
        seconds, memory = _limits(asked)
        limit = (
            f"{seconds:.1f} s of processor time"
            if ending == Ending.OUT_OF_TIME
            else f"{memory >> 20} MiB of memory"
        )
        raise RequestError(
            f"Handling this request's text takes more than its limit of {limit}. "
            "Shorten the text, or simplify its schemas.",
            code="limit_exceeded",
            param=param,
        )

    def _kill(self) -> None:
        self._forker.kill(self._number)
        self._close()


class Clerks:
    """One vocabulary's clerks. Making it blocks."""

    def __init__(self, path: Path, chat_template: str | None) -> None:
        # Held open, because the file may be gone by the time that a lost process is replaced.
        file = path.open("rb")
        weakref.finalize(self, file.close)
        self._load = Load(file.fileno(), chat_template)
        forker = _Forker(self._load)
        self._forker: _Forker | None = forker
        self.facts, self.pieces = msgspec.msgpack.decode(
            forker.loaded, type=tuple[Facts, list[bytes]]
        )
        self._idle = [forker.fork()]
        self._restarting = threading.Lock()
        self._small = anyio.Semaphore(SMALL_AT_ONCE, fast_acquire=True)
        self._large = anyio.Semaphore(LARGE_AT_ONCE, fast_acquire=True)

    async def call(self, call: Call, returns: type[T], param: str) -> tuple[Clerk, T, memoryview]:
        """The clerk that answered is the caller's, until it is given back."""
        message = msgspec.json.encode(call)
        async with self._small if len(message) <= SMALL_BYTES else self._large:
            clerk = self._ready() or await to_thread.run_sync(self.take, abandon_on_cancel=True)
            try:
                return clerk, *await clerk.call(message, returns, param)
            except RequestError:
                self.give_back(clerk)
                raise

    def give_back(self, clerk: Clerk) -> None:
        if self._forker and len(self._idle) < IDLE_CLERKS and clerk.reusable:
            self._idle.append(clerk)

    def rest(self) -> None:
        """The processes end with the last call under way. A later call starts them again."""
        self._forker = None
        self._idle.clear()

    def take(self) -> Clerk:
        """From any thread. It blocks only if the process that has the vocabulary was lost."""
        with self._restarting:
            if not ((forker := self._forker) and forker.alive):
                forker = self._forker = _Forker(self._load)
        return self._ready() or forker.fork()

    def _ready(self) -> Clerk | None:
        with suppress(IndexError):
            while not (clerk := self._idle.pop()).reusable:
                pass
            return clerk
        return forker.fork() if (forker := self._forker) and forker.alive else None


def _limits(size: int) -> tuple[float, int]:
    seconds = SECONDS + SECONDS_PER_MIB * size / (1 << 20)
    return seconds, SMALL_MEMORY if size <= SMALL_BYTES else LARGE_MEMORY


def _missing(reply: bytearray) -> bool:
    return len(reply) < REPLY.size or len(reply) < REPLY.size + sum(REPLY.unpack_from(reply)[:2])


def _crash(cause: str) -> RequestError:
    message = f"The process that handles text has crashed ({cause}). Try again."
    return RequestError(message, status=500, code="internal_error")
