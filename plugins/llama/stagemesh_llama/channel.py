"""How a node calls a child process: one call at a time, over a socket.

A message is a header, a body, and bulk data that needs no encoding, such as activations or token
ids. `native/stage/serve.cpp` speaks this too.
"""

import os
import resource
import select
import signal
import socket
import struct
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import anyio

ANSWER, ERROR, PROGRESS = range(3)
"""The kinds of reply. Any number of `PROGRESS` may precede another. A stage has more errors."""

_HEADER = struct.Struct("=III")
"""The lengths of the body and of the bulk, and the kind."""
_PIECE = 100 << 10
_SOCKET_BUFFER = 1 << 20
_ENVIRONMENT = {
    "GGML_NO_BACKTRACE": "1",  # or an abort waits for a debugger to print one
    "MALLOC_ARENA_MAX": "1",  # or glibc reserves 64 MiB of address space for each thread
}


class Reply(NamedTuple):
    kind: int
    body: memoryview
    bulk: memoryview


def spawn(
    module: str, files: Sequence[int] = (), stderr: int | None = None
) -> tuple["subprocess.Popen[bytes]", socket.socket]:
    """It blocks. The socket's other end is the child's standard input."""
    ours, theirs = socket.socketpair()
    with theirs:
        # macOS gives 8 KiB, and a frame would then cross in many turns.
        for end in ours, theirs:
            end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BUFFER)
            end.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _SOCKET_BUFFER)
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", module],
            stdin=theirs.fileno(),
            stdout=sys.__stderr__,
            stderr=stderr,
            pass_fds=files,
            env=_ENVIRONMENT | dict(os.environ),
        )
    return process, ours


class Channel:
    """The node's end. A call raises `ConnectionError` if the child has gone.

    The socket is used directly, so that a frame is being computed before other tasks run.
    """

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self._connection = connection
        self._unsent: list[memoryview] = []
        """In parts, since joining them would copy a whole photo."""
        self._owed: bytearray | None = None
        """As much as has come of the reply that is owed. A caller may have been cancelled."""

    @property
    def quiet(self) -> bool:
        """Between calls, only news of the child's death arrives."""
        try:
            self._connection.recv(1, socket.MSG_PEEK)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    async def call(
        self, body: bytes, bulk: bytes = b"", on_progress: Callable[[bytes], None] | None = None
    ) -> Reply:
        for writing in self._exchange(body, bulk, on_progress):
            await (anyio.wait_writable if writing else anyio.wait_readable)(self._connection)
        return self._take()

    def call_blocking(self, body: bytes, bulk: bytes = b"") -> Reply:
        for writing in self._exchange(body, bulk, None):
            waiting = select.poll()
            waiting.register(self._connection, select.POLLOUT if writing else select.POLLIN)
            waiting.poll()
        return self._take()

    def close(self) -> None:
        self._connection.close()

    def _exchange(
        self, body: bytes, bulk: bytes, on_progress: Callable[[bytes], None] | None
    ) -> Iterator[bool]:
        """Yields where it must wait: True to write, and False to read."""
        if self._owed is not None:
            yield from self._finish(self._owed, None)
        self._unsent, self._owed = _parts(ANSWER, body, bulk), bytearray()
        yield from self._finish(self._owed, on_progress)

    def _finish(
        self, reply: bytearray, on_progress: Callable[[bytes], None] | None
    ) -> Iterator[bool]:
        while self._unsent:
            with suppress(BlockingIOError):
                self._unsent = _after(self._connection.sendmsg(self._unsent), self._unsent)
            if self._unsent:
                yield True
        while True:
            if len(reply) >= _HEADER.size:
                size, bulk, kind = _HEADER.unpack_from(reply)
                if len(reply) >= (end := _HEADER.size + size + bulk):
                    if kind != PROGRESS:
                        return
                    if on_progress:
                        on_progress(bytes(reply[_HEADER.size : end]))
                    del reply[:end]
                    continue
            yield False
            if not (more := self._connection.recv(_PIECE)):
                raise ConnectionResetError
            reply += more

    def _take(self) -> Reply:
        assert self._owed is not None
        whole, self._owed = memoryview(self._owed), None
        size, bulk, kind = _HEADER.unpack_from(whole)
        rest = whole[_HEADER.size :]
        return Reply(kind, rest[:size], rest[size : size + bulk])


def parent() -> socket.socket:
    """For a child's start: its end of the socket."""
    # These reach the whole process group, and it is for the node to decide when this one ends.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    # A dump would hold users' prompts. Linux pipes one to a handler under any limit but 1.
    most = 1 if resource.getrlimit(resource.RLIMIT_CORE)[1] else 0
    resource.setrlimit(resource.RLIMIT_CORE, (most, most))
    return socket.socket(fileno=0)


def receive(connection: socket.socket) -> tuple[bytes, bytes] | None:
    """In a child: the next call's body and bulk, unless the node has gone."""
    with connection.makefile("rb") as incoming, suppress(ConnectionError):
        if header := incoming.read(_HEADER.size):
            size, bulk, _ = _HEADER.unpack(header)
            call = incoming.read(size), incoming.read(bulk)
            return call if sum(map(len, call)) == size + bulk else None
    return None


def send(connection: socket.socket, kind: int, body: bytes, bulk: bytes = b"") -> None:
    """In a child. If the node has gone, `receive` says so next."""
    with suppress(ConnectionError):
        connection.sendall(b"".join(_parts(kind, body, bulk)))


def _parts(kind: int, body: bytes, bulk: bytes) -> list[memoryview]:
    return [memoryview(part) for part in (_HEADER.pack(len(body), len(bulk), kind), body, bulk)]


def _after(sent: int, parts: list[memoryview]) -> list[memoryview]:
    for index, part in enumerate(parts):
        if sent < len(part):
            return [part[sent:], *parts[index + 1 :]]
        sent -= len(part)
    return []
