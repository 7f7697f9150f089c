"""Proving that a node holds the mesh's secret.

QUIC's handshake proves both nodes' keys. Each then sends an HMAC, under the secret, of those two
keys, so a proof is of no use to any other node.
"""

import hmac
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial

import anyio
from anyio.abc import SocketStream, TaskStatus
from anyio.streams.buffered import BufferedByteReceiveStream

from stagemesh import NotAdmittedError, TransportContext

PROOF_BYTES = 32
KNOCK_SECONDS = 10.0
REFUSAL = bytes(32)
MAX_STRANGERS = 128


class Strangers:
    """Callers who have proved nothing yet. The oldest makes way, so idle ones keep nobody out."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._waiting: list[anyio.CancelScope] = []

    @contextmanager
    def hearing(self) -> Iterator[None]:
        with anyio.move_on_after(self._seconds) as scope:
            self._waiting.append(scope)
            for stalled in self._waiting[:-MAX_STRANGERS]:
                stalled.cancel()
            try:
                yield
            finally:
                self._waiting.remove(scope)


def proof(secret: bytes, *words: str) -> bytes:
    return hmac.digest(secret, " ".join(("stagemesh quic", *words)).encode(), "sha256")


def protocol_name(secret: bytes) -> bytes:
    """The ALPN. Strangers cannot guess it, so they fail before the node has shown its key."""
    return b"stagemesh/" + proof(secret, "alpn")[:16].hex().encode()


# iroh dials a key, not an address. For `--peer HOST:PORT` and mDNS, the dialler first knocks on
# that port over TCP to ask for the key. The answer need not be trusted: the proofs come after it.


async def knock(host: str, port: int, secret: bytes) -> bytes:
    async with await anyio.connect_tcp(host, port) as stream:
        await stream.send(proof(secret, "knock"))
        key = await BufferedByteReceiveStream(stream).receive_exactly(len(REFUSAL))
    if key == REFUSAL:
        raise NotAdmittedError(f"the node at {host}:{port} holds another secret")
    return key


async def answer_knocks(
    key: bytes, context: TransportContext, port: int, task_status: TaskStatus[None]
) -> None:
    try:
        listener = await anyio.create_tcp_listener(local_host=context.bind_ip, local_port=port)
    except OSError:  # this node's tcp transport has the port, and answers `--peer` itself
        return
    finally:
        task_status.started()
    strangers = Strangers(KNOCK_SECONDS)
    async with listener:
        while True:
            try:
                await listener.serve(partial(_answer, key, context, strangers))
            except* OSError:  # descriptors have run out
                await anyio.sleep(1)


async def _answer(
    key: bytes, context: TransportContext, strangers: Strangers, stream: SocketStream
) -> None:
    async with stream:
        gone = suppress(anyio.IncompleteRead, anyio.BrokenResourceError)
        with gone, strangers.hearing():
            word = await BufferedByteReceiveStream(stream).receive_exactly(PROOF_BYTES)
            known = hmac.compare_digest(word, proof(context.secret(), "knock"))
            await stream.send(key if known else REFUSAL)
