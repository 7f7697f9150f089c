"""The control link between two nodes: greetings, heartbeats and round-trip times.

`Greeting` and `Hello` are the same in every protocol version, so that two nodes that cannot work
together can still say so.
"""

import math
import socket
from collections import deque
from collections.abc import Callable
from statistics import median_low
from typing import Annotated
from weakref import WeakKeyDictionary, WeakSet

import anyio
from msgspec import Meta, Struct
from msgspec.structs import asdict, replace

from stagemesh import __version__
from stagemesh.callers import Role
from stagemesh.errors import LinkError
from stagemesh.runtime.peers.channel import PROTOCOL, Channel
from stagemesh.runtime.peers.grants import Bundle, Grant
from stagemesh.runtime.peers.measuring import Figures
from stagemesh.runtime.peers.roles import BEATS
from stagemesh.runtime.peers.roster import Roster
from stagemesh.runtime.wakeup import Wakeup
from stagemesh.transport import Link

HEARTBEAT = 1.0
SILENT_BEATS = 6
RTT_SAMPLES = 7
QUICK_BEATS = 3
"""The first heartbeats are answered at once, so that a new peer's round trip is soon known."""
LAG_SECONDS = 0.02
"""What two busy event loops may add to every heartbeat's round trip."""
KEPT_ROUTES = 32
CLIENT_BEAT_BYTES = 16 << 10

Seconds = Annotated[float, Meta(ge=-1e12, le=1e12)]
Word = Annotated[str, Meta(max_length=1024)]


class Greeting(Struct, frozen=True, omit_defaults=True):
    """The dialler's first message on any link. With neither field, it opens a control link."""

    purpose: str | None = None
    answers: int | None = None
    """The number of the call that this link was dialled for."""


class Hello(Struct, frozen=True):
    name: Word
    version: Word
    protocol: int
    boot: bytes

    @property
    def problem(self) -> str:
        """Why its sender cannot work with this node, if it cannot."""
        if self.protocol == PROTOCOL:
            return ""
        return (
            f"{self.name} runs stagemesh {self.version} (protocol {self.protocol}), and this "
            f"node runs {__version__} (protocol {PROTOCOL}). "
            f"Upgrade {self.name if self.protocol < PROTOCOL else 'this node'}."
        )


class Beat(Struct, frozen=True, omit_defaults=True):
    advert: bytes = b""
    rtts: dict[str, Annotated[float, Meta(ge=0, le=1e12)]] = {}
    gossip: dict[str, tuple[Word, ...]] | None = None
    """The addresses of the sender and of its live peers. Sent only when they have changed."""
    news: Bundle | None = None
    """What the receiver may lack of the sender's roster."""
    taken: int = 0
    """How many of those the sender has had from the receiver."""
    calls: dict[int, str] = {}
    """Links that the receiver is asked to dial: a purpose for each call's number."""
    clock: Seconds = 0.0
    echo: Seconds | None = None
    """The last `clock` heard, plus the time for which it was held here."""
    rates: dict[str, Annotated[float, Meta(ge=1, le=1e15)]] = {}
    """Bytes a second from the sender to its peers, where it has measured that."""
    wirables: frozenset[str] = frozenset()
    """The sender's peers to which a link can become a wire."""
    wifis: frozenset[str] = frozenset()
    """Those that it reaches over a wireless hop."""
    route: str = ""
    """The address at which the sender dials the receiver, once it has measured that."""

    def between(self, sender: Role, receiver: Role) -> "Beat":
        """The part that may pass."""
        allowed = BEATS[sender, receiver]
        return Beat(**{field: value for field, value in asdict(self).items() if field in allowed})


class Contact:
    """One spell of being in touch with a peer. It ends for good with its control link."""

    def __init__(
        self, link: Link, grant: Grant, own: Role, hello: Hello, transport: str, address: str | None
    ) -> None:
        self.id = link.peer
        self.grant, self.role = grant, grant.role
        self.own = own
        """This node's role."""
        self.hello = hello
        self.transport = transport
        """That of the control link."""
        self.address = address
        """Where its links are dialled. None if it dials this node."""
        self.route = ""
        """The address that the dialler has measured and chosen, be that this node or the peer."""
        self.heard = Beat()
        self.briefed: Roster | None = None
        """The last roster of which it has been sent the news."""
        self.has: set[bytes] = set()
        """The ids of the grants and records that it need not be sent."""
        self.given = self._taken = 0
        self.serving = 0
        """Links that it has opened, or asked for, and that have not ended."""
        self.settled = self.warned = False
        self.links: WeakKeyDictionary[Link, str] = WeakKeyDictionary()
        """With their transports. Closed when the contact ends, so that nothing waits for ever."""
        self.wires: WeakSet[socket.socket] = WeakSet()
        """Severed then, for the same reason."""
        self.openings: set[anyio.CancelScope] = set()
        """Links that are being opened. Cancelled when the contact ends."""
        self.measured = anyio.Event()
        """Set once the round trip is known, or never will be."""
        self.ended = anyio.Event()
        longest = CLIENT_BEAT_BYTES if grant.role is Role.CLIENT else math.inf
        self._channel: Channel[Beat] = Channel(link, Beat, longest)
        self._scope = anyio.CancelScope()
        self._reason = ""
        self._samples: deque[float] = deque(maxlen=RTT_SAMPLES)
        self._trials: dict[str, deque[Figures]] = {}
        self._offset: float | None = None
        self._calls: dict[int, str] = {}
        self._due = Wakeup()
        self._silent = 0
        self._ticks = deque([anyio.current_time()], maxlen=2)
        """Two, since on waking the next tick may run before the lost link is noticed."""

    @property
    def alive(self) -> bool:
        return bool(self._samples) and not self._reason

    @property
    def latest(self) -> Figures | None:
        return self._trials[self.route][-1] if self.route in self._trials else None

    @property
    def figures(self) -> Figures | None:
        """The better of the route's last two measurements."""
        return (latest := self.latest) and latest.best(self._trials[self.route][0])

    @property
    def outdated(self) -> bool:
        """The route has been far slower than it was measured to be, for several heartbeats.

        Those keep to the route that was tried first, and say nothing of another.
        """
        latest = self.latest if self.route == next(iter(self._trials), None) else None
        return bool(latest and min(self._samples, default=0) > 2 * latest.rtt + LAG_SECONDS)

    @property
    def rtt(self) -> float:
        """Of heartbeats it is the median, since a mean would take one stall for a slow link."""
        beats, figures = median_low(self._samples or [0.0]), self.figures
        return min(figures.rtt, beats) if figures and not self.outdated else beats

    def note(self, address: str, figures: Figures) -> Figures:
        if len(self._trials) >= KEPT_ROUTES:
            self._trials = dict(list(self._trials.items())[:1]) | {
                key: kept for key, kept in self._trials.items() if key == self.route
            }
        trials = self._trials.setdefault(address, deque(maxlen=2))
        if address == self.route and self.outdated:
            trials.clear()
        trials.append(figures)
        return figures.best(trials[0])

    @property
    def overslept(self) -> bool:
        """This node has just been stopped or asleep, so a lost link is not the peer's fault."""
        return anyio.current_time() - self._ticks[0] > HEARTBEAT * (SILENT_BEATS - 1)

    def beat_now(self) -> None:
        self._due.notify()

    def call(self, number: int, purpose: str) -> None:
        self._calls[number] = purpose
        self.beat_now()

    def end(self, reason: str) -> None:
        self._reason = self._reason or reason
        self._scope.cancel()

    async def run(self, compose: Callable[[], Beat], hear: Callable[[Beat], None]) -> str:
        """Exchange heartbeats until the contact ends, and return why it did."""
        with self._scope:
            try:
                async with anyio.create_task_group() as tasks:
                    tasks.start_soon(self._speak, compose)
                    tasks.start_soon(self._listen, hear)
                    tasks.start_soon(self._watch)
            except* LinkError as errors:
                self.end(str(errors.exceptions[0]))
        return self._reason

    async def _speak(self, compose: Callable[[], Beat]) -> None:
        told = None
        while True:
            beat, now, asked = compose(), anyio.current_time(), self._due.count
            gossip, told = beat.gossip if beat.gossip != told else None, beat.gossip
            echo, self._offset = None if self._offset is None else now + self._offset, None
            calls, self._calls = self._calls, {}
            beat = replace(
                beat,
                gossip=gossip,
                calls=calls,
                clock=now,
                echo=echo,
                route=self.route,
                taken=self._taken,
            ).between(self.own, self.role)
            self.given += beat.news is not None
            await self._channel.send(beat)
            if self._due.count == asked:
                with anyio.move_on_after(HEARTBEAT):
                    await self._due.wait()

    async def _listen(self, hear: Callable[[Beat], None]) -> None:
        while True:
            beat = (await self._channel.receive()).between(self.role, self.own)
            now = anyio.current_time()
            if self._reason:
                return
            self._taken += beat.news is not None
            self._silent, self._offset = 0, beat.clock - now
            if len(self._samples) < QUICK_BEATS or beat.news:
                self.beat_now()
            if beat.echo is not None:
                self._samples.append(max(0.0, now - beat.echo))
            hear(beat)

    async def _watch(self) -> None:
        # Ticks are counted, not seconds: however long this node sleeps, that is one tick.
        while self._silent < SILENT_BEATS:
            self._silent += 1
            self._ticks.append(anyio.current_time())
            await anyio.sleep(HEARTBEAT)
        self.end(f"silent for {SILENT_BEATS * HEARTBEAT:g} s")
