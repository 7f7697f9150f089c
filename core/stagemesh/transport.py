"""A transport gives authenticated, encrypted, ordered links between holders of a secret.

The secret only hides a mesh from outsiders. The core checks who is a member, and may do what.
"""

import socket
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Protocol

from msgspec import Struct

MAX_MESSAGE = 64 << 20
"""A link that is sent a longer message ends."""


class Link(Protocol):
    """Carries whole messages. No link's traffic waits behind another's.

    One task may send while another receives. Both raise `LinkError` once the link has ended.
    A cancelled `receive` loses nothing. A cancelled `send` may end the link.
    """

    @property
    def peer(self) -> str:
        """The other node's id, as proved: its Ed25519 public key in hex."""

    async def send(self, message: bytes) -> None: ...

    async def receive(self) -> bytes: ...

    async def aclose(self) -> None:
        """End the link without waiting for the peer. What was sent is still delivered.

        It wakes a task that waits on the link, and works in a task that has been cancelled.
        """


class Transport(Protocol):
    @property
    def port(self) -> int: ...

    def addresses(self) -> Sequence[str]:
        """Where peers can reach this node now, best first. Each starts with `NAME://`."""

    async def connect(self, address: str) -> Link:
        """Dial one of a peer's addresses, or `NAME://HOST:PORT`. The caller sets the time limit.

        Raises `NotAdmittedError` if the secrets differ, and `LinkError` otherwise.
        """

    async def accept(self) -> Link:
        """The next link from a node that has proved that it holds the secret."""


class Probe(Protocol):
    """Times one connection. One end does so while the other answers, and then they may swap.

    Each method raises `LinkError` if the connection has ended.
    """

    async def trips(self) -> Sequence[float]:
        """The seconds of as many round trips as it takes for one to have met with no delay."""

    async def burst(self, size: int) -> float:
        """The seconds until the other end has said that it has so many bytes."""

    async def finish(self) -> None:
        """Let the other end's `answer` return."""

    async def answer(self) -> None: ...

    async def aclose(self) -> None: ...


class Wiring(Protocol):
    """What a transport adds if each of its links is a TCP connection, which a stage could use."""

    def strip(self, link: Link) -> socket.socket:
        """End `link`, and give up its connection: blocking, with TCP_NODELAY and keepalive.

        Both ends do so after their last message. What the other end writes from then on must be
        left for the socket. Raises `LinkError` if the link has ended.
        """

    def probe(self, link: Link) -> Probe:
        """Take over `link` in the same way, to time it as a stage's process would find it."""

    async def wireless(self, link: Link) -> bool:
        """Whether it leaves this machine by Wi-Fi."""


class TransportContext(Struct, frozen=True, kw_only=True):
    key: bytes
    """This node's Ed25519 private key: its 32-byte seed."""
    secret: Callable[[], bytes]
    """The mesh's secret for transports."""
    bind_ip: str | None = None
    """None means every interface."""
    bind_port: int = 0
    advertise: str | None = None
    """`HOST:PORT`. If set, it is the only address."""
    relays: tuple[str, ...] = ()
    has_room: Callable[[Link, int], bool] = lambda link, size: True
    """Ask before a message of that size is read, and end the link if not. It bounds clients."""


class TransportSpec(Struct, frozen=True):
    name: str
    open: Callable[[TransportContext], AbstractAsyncContextManager[Transport]]
    """Listens until the block ends. Raises `OSError` if the port cannot be bound."""
    relays: bool = False
    """Whether it uses `TransportContext.relays`."""
    wiring: Wiring | None = None
    """Without it, the nodes that it joins can split a model only by layers."""
