"""Starts `text/child.py`, and calls one of its clerks."""

import itertools
import socket
import subprocess
import threading
import time
import weakref
from collections.abc import Iterable
from contextlib import suppress
from typing import TypeVar

import msgspec

from stagemesh import RequestError, UsageError
from stagemesh_llama.channel import Channel, Reply, spawn
from stagemesh_llama.text.child import ORDER, Ending, Load, Refusal, Result, Terms

T = TypeVar("T")

SECONDS = 2.0
SECONDS_PER_MIB = 8.0
"""Processor time for one call. It is not the clock's, so that a busy machine refuses no more."""
SMALL_BYTES = 1 << 20
SMALL_MEMORY, LARGE_MEMORY = 512 << 20, 2 << 30


class Forker:
    """The process that has the vocabulary. Making it blocks. Its clerks end with it."""

    def __init__(self, load: Load) -> None:
        self._process, self._orders = spawn("stagemesh_llama.text.child", [load.descriptor])
        self.end = weakref.finalize(self, self._end, self._orders, self._process)
        self._numbers = itertools.count()
        try:
            reply = Channel(self._orders).call_blocking(msgspec.json.encode(load))
        except ConnectionError:
            self.end()
            raise UsageError("The tokenizer does not load: llama.cpp crashed.") from None
        result = msgspec.msgpack.decode(reply.body, type=Result)
        if result.ending == Ending.REFUSED:
            self.end()
            raise UsageError(msgspec.msgpack.decode(result.value, type=Refusal).message)
        self.loaded = result.value

    @staticmethod
    def _end(orders: socket.socket, process: "subprocess.Popen[bytes]") -> None:
        orders.close()
        with suppress(RuntimeError):  # Python is exiting, and starts no more threads
            threading.Thread(target=process.wait, daemon=True).start()

    @property
    def alive(self) -> bool:
        return self.end.alive and self._process.poll() is None

    def fork(self) -> "Clerk":
        number, (ours, theirs) = next(self._numbers), socket.socketpair()
        with theirs, suppress(OSError):  # the clerk's first call then fails
            socket.send_fds(self._orders, [ORDER.pack(number)], [theirs.fileno()])
        return Clerk(self, number, Channel(ours))

    def kill(self, number: int) -> None:
        with suppress(OSError):
            self._orders.send(ORDER.pack(number))


class Clerk:
    """A call that is cancelled, or goes past a limit, ends the process.

    A call takes an encoded `Call`, and gives its result and the token ids that came with that.
    """

    def __init__(self, forker: Forker, number: int, channel: Channel) -> None:
        self._forker = forker
        self._number = number
        self._channel = channel
        self._close = weakref.finalize(self, channel.close)
        self.grown = False
        self.answered = time.monotonic()

    @property
    def alive(self) -> bool:
        """Only between calls."""
        return self._channel.quiet

    async def call(
        self, message: bytes, returns: type[T], param: str, chats: Iterable[int]
    ) -> tuple[T, memoryview]:
        terms = _terms(len(message), chats)
        try:
            reply = await self._channel.call(message, msgspec.msgpack.encode(terms))
        except ConnectionError:
            raise self._crash("its connection ended") from None
        except BaseException:
            self.end()
            raise
        return self._result(reply, terms, returns, param)

    def call_blocking(self, message: bytes, returns: type[T], param: str) -> tuple[T, memoryview]:
        terms = _terms(len(message), ())
        try:
            reply = self._channel.call_blocking(message, msgspec.msgpack.encode(terms))
        except ConnectionError:
            raise self._crash("its connection ended") from None
        return self._result(reply, terms, returns, param)

    def end(self) -> None:
        self._forker.kill(self._number)
        self._close()

    def _result(
        self, reply: Reply, terms: Terms, returns: type[T], param: str
    ) -> tuple[T, memoryview]:
        result = msgspec.msgpack.decode(reply.body, type=Result)
        self.grown, self.answered = result.grown, time.monotonic()
        if result.ending == Ending.DONE:
            return msgspec.msgpack.decode(result.value, type=returns), reply.bulk.cast("i")
        if result.ending == Ending.REFUSED:
            refusal = msgspec.msgpack.decode(result.value)
            raise RequestError(refusal.pop("message"), **refusal)
        if result.ending == Ending.CRASHED:
            raise self._crash(msgspec.msgpack.decode(result.value))
        self.end()
        limit = (
            f"{terms.seconds:.1f} s of processor time"
            if result.ending == Ending.OUT_OF_TIME
            else f"{terms.memory >> 20} MiB of memory"
        )
        raise RequestError(
            f"Handling this request's text takes more than its limit of {limit}. "
            "Shorten the text, or simplify its schemas.",
            code="limit_exceeded",
            param=param,
        )

    def _crash(self, cause: str) -> RequestError:
        self.end()
        message = f"The process that handles text has crashed ({cause}). Try again."
        return RequestError(message, status=500, code="internal_error")


def _terms(size: int, chats: Iterable[int]) -> Terms:
    seconds = SECONDS + SECONDS_PER_MIB * size / (1 << 20)
    return Terms(seconds, SMALL_MEMORY if size <= SMALL_BYTES else LARGE_MEMORY, frozenset(chats))
