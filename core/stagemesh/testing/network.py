"""A network in memory, on anyio's clock: delays, cuts, frozen hosts and dead ones."""

import errno
import math
import random
import socket
from collections import deque
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from functools import partial

import anyio

from stagemesh.errors import LinkError, NotAdmittedError
from stagemesh.runtime.peers.measuring import LinkProbe
from stagemesh.runtime.peers.state import node_id
from stagemesh.sharing import Wire
from stagemesh.transport import MAX_MESSAGE, Link, Probe, Transport, TransportContext, TransportSpec


class Network:
    """Hosts are names. `delay` is one way, and each message takes up to `jitter` seconds more."""

    def __init__(
        self,
        delay: float = 0.0,
        jitter: float = 0.0,
        seed: int = 0,
        name: str = "memory",
        wires: bool = True,
    ) -> None:
        self.name = name
        self._wiring = _Wiring() if wires else None
        self.opening = 0.0
        """Seconds that a new link takes to open, on top of its round trip."""
        self._default = delay, jitter
        self._random = random.Random(seed)
        self._delays: dict[frozenset[str], tuple[float, float]] = {}
        self._rates: dict[tuple[str, str], float] = {}
        self._wires: dict[tuple[str, str], float] = {}
        """When each limited direction has sent all that it was given."""
        self._cuts: set[frozenset[str]] = set()
        self._frozen: set[str] = set()
        self._firewalled: set[str] = set()
        self._wireless: set[str] = set()
        self._listeners: dict[str, _Listener] = {}
        self._ends: list[_End] = []
        self._repairs = _Signal()

    def spec(self, host: str) -> TransportSpec:
        """The transport of a node on `host`. Its address is `NAME://HOST:PORT`."""
        return TransportSpec(self.name, partial(self._listen, host), wiring=self._wiring)

    def delay(self, a: str, b: str, seconds: float, jitter: float = 0.0) -> None:
        self._delays[frozenset((a, b))] = seconds, jitter

    def limit(self, sender: str, receiver: str, bytes_a_second: float) -> None:
        """In this direction, all links share one wire of this speed."""
        self._rates[sender, receiver] = bytes_a_second

    def cut(self, a: str, b: str) -> None:
        """Nothing passes, and neither end is told. As with TCP, it arrives after `heal`."""
        self._cuts.add(frozenset((a, b)))

    def heal(self, a: str, b: str) -> None:
        self._cuts.discard(frozenset((a, b)))
        self._repairs.notify()

    def freeze(self, host: str) -> None:
        """Cut `host` off from every other, until `thaw`."""
        self._frozen.add(host)

    def thaw(self, host: str) -> None:
        self._frozen.discard(host)
        self._repairs.notify()

    def firewall(self, host: str) -> None:
        """`host` can dial but not be dialled, as behind a NAT."""
        self._firewalled.add(host)

    def wireless(self, host: str) -> None:
        """`host` is on Wi-Fi, and knows it. Its delays are as they were."""
        self._wireless.add(host)

    def kill(self, host: str) -> None:
        """End every link of `host` at once. It is gone until a node listens there again."""
        for listener in [each for each in self._listeners.values() if each.host == host]:
            self._close(listener)
        self.thaw(host)

    def open_links(self) -> int:
        """How many links are still held open at either end: a count for finding leaks."""
        return len({frozenset((end, end.other)) for end in self._ends})

    @asynccontextmanager
    async def _listen(self, host: str, context: TransportContext) -> AsyncIterator[Transport]:
        free = (
            n for n in range(40000, 65536) if f"{self.name}://{host}:{n}" not in self._listeners
        )
        listener = _Listener(self, host, context.bind_port or next(free), context)
        if self._listeners.setdefault(listener.address, listener) is not listener:
            raise OSError(errno.EADDRINUSE, "Address already in use")
        try:
            yield listener
        finally:
            self._close(listener)

    def _close(self, listener: "_Listener") -> None:
        if listener.listening:
            del self._listeners[listener.address]
        for end in [each for each in self._ends if each.owner is listener]:
            end.close()

    def _latency(self, a: str, b: str) -> float:
        seconds, jitter = self._delays.get(frozenset((a, b)), self._default)
        return seconds + jitter * self._random.random()

    def _sending(self, a: str, b: str, size: int) -> float:
        """Seconds until a message that is given to the wire now has left it."""
        if (a, b) not in self._rates:
            return 0
        now = anyio.current_time()
        self._wires[a, b] = max(self._wires.get((a, b), now), now) + size / self._rates[a, b]
        return self._wires[a, b] - now

    def _passable(self, a: str, b: str) -> bool:
        return not ({a, b} & self._frozen or frozenset((a, b)) in self._cuts)


class _Signal:
    def __init__(self) -> None:
        self._waiters: list[anyio.Event] = []

    def notify(self) -> None:
        while self._waiters:
            self._waiters.pop().set()

    async def until(self, condition: Callable[[], object], *others: "_Signal") -> None:
        while not condition():
            event = anyio.Event()
            for signal in (self, *others):
                signal._waiters.append(event)
            await event.wait()


class _Listener:
    def __init__(self, network: Network, host: str, port: int, context: TransportContext) -> None:
        self.network = network
        self.host = host
        self.port = port
        self.context = context
        self.address = f"{network.name}://{host}:{port}"
        self.id = node_id(context.key)
        self._backlog: deque[Link] = deque()
        self._arrivals = _Signal()

    @property
    def listening(self) -> bool:
        return self.network._listeners.get(self.address) is self

    def addresses(self) -> Sequence[str]:
        advertised = self.context.advertise
        return [f"{self.network.name}://{advertised}" if advertised else self.address]

    async def connect(self, address: str) -> Link:
        network, host = self.network, address.partition("://")[2].rpartition(":")[0]
        await anyio.sleep(network.opening + 2 * network._latency(self.host, host))
        if host in network._firewalled:
            await anyio.sleep(math.inf)
        await network._repairs.until(lambda: network._passable(self.host, host))
        listener = network._listeners.get(address)
        if not listener or not self.listening:
            raise LinkError(f"nothing listens at {address}")
        if listener.context.secret() != self.context.secret():
            raise NotAdmittedError(f"the node at {address} holds another secret")
        near, far = _End(self), _End(listener)
        near.other, far.other = far, near
        network._ends += near, far
        listener._backlog.append(far)
        listener._arrivals.notify()
        return near

    async def accept(self) -> Link:
        await self._arrivals.until(lambda: self._backlog)
        return self._backlog.popleft()


class _End:
    other: "_End"

    def __init__(self, owner: _Listener) -> None:
        self.owner = owner
        self._network = owner.network
        self._inbox: deque[tuple[float, bytes | None]] = deque()
        """When each message is due. None is the other end's close."""
        self._activity = _Signal()
        self._closed = False

    @property
    def peer(self) -> str:
        return self.other.owner.id

    async def send(self, message: bytes) -> None:
        await anyio.lowlevel.checkpoint()
        if len(message) > MAX_MESSAGE or (self.other._closed and self._passable()):
            self.close()
        if self._closed:
            raise LinkError("the link has ended")
        self._post(bytes(message))

    async def receive(self) -> bytes:
        if self._closed or self._inbox:  # otherwise it waits below, and a turn is dear
            await anyio.lowlevel.checkpoint()
        while True:
            await self._activity.until(lambda: self._closed or self._inbox)
            if self._closed:
                raise LinkError("the link has ended")
            due, message = self._inbox[0]
            if due > anyio.current_time():
                with anyio.CancelScope(deadline=due):
                    await self._activity.until(lambda: self._closed)
            elif not self._passable():
                await self._activity.until(
                    lambda: self._closed or self._passable(), self._network._repairs
                )
            elif message is None or not self.owner.context.has_room(self, len(message)):
                self.close()
            else:
                self._inbox.popleft()
                return message

    async def aclose(self) -> None:
        self.close()

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._network._ends.remove(self)
            self._post(None)
            self._activity.notify()

    def succeed(self) -> "_End":
        """A new end takes over the connection, and this one is spent."""
        if self._closed:
            raise LinkError("the link has ended")
        heir = _End(self.owner)
        heir.other, heir._inbox, self.other.other = self.other, self._inbox, heir
        self._network._ends[self._network._ends.index(self)] = heir
        self._closed = True
        self._activity.notify()
        return heir

    def _passable(self) -> bool:
        return self._network._passable(self.owner.host, self.other.owner.host)

    def _post(self, message: bytes | None) -> None:
        hosts = self.owner.host, self.other.owner.host
        latency = self._network._latency(*hosts) + self._network._sending(
            *hosts, len(message or b"")
        )
        self.other._inbox.append((anyio.current_time() + latency, message))
        self.other._activity.notify()


class _Cord(socket.socket):
    """A wire's socket, with no descriptor behind it."""

    def __init__(self, end: _End) -> None:
        self.end = end

    def shutdown(self, how: int) -> None:
        self.end.close()

    def close(self) -> None:
        self.end.close()

    def __exit__(self, *_: object) -> None:
        self.end.close()


class _Wiring:
    def strip(self, link: Link) -> socket.socket:
        assert isinstance(link, _End)
        return _Cord(link.succeed())

    def probe(self, link: Link) -> Probe:
        return LinkProbe(link)

    async def wireless(self, link: Link) -> bool:
        assert isinstance(link, _End)
        return link.owner.host in link.owner.network._wireless


def carrier(wire: Wire) -> Link:
    """How a fake stage uses a wire of a `Network`: for whole messages, on the same clock."""
    assert isinstance(wire.socket, _Cord), "the fake backend needs the network in memory"
    return wire.socket.end
