"""Finding members: those named by the token or --peer, those met before, and those heard of."""

from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from itertools import islice

import anyio
import structlog
from anyio.abc import TaskGroup

from stagemesh.callers import Role
from stagemesh.config.settings import NodeSettings
from stagemesh.errors import LinkError, NotAdmittedError, UsageError
from stagemesh.runtime.faults import contained
from stagemesh.runtime.peers.admission import ShutOutError
from stagemesh.runtime.peers.state import State
from stagemesh.runtime.peers.switchboard import Switchboard, transport_of
from stagemesh.transport import Link

REMEMBERED_MEMBERS, MOST_ADDRESSES = 128, 32
FIRST_PAUSE = 0.25
LONGEST_PAUSE = 4.0
HEARSAY_SECONDS = 3600.0
"""How long a member is looked for if the state folder has no room for it, or never met it."""

log = structlog.get_logger()


class Discovery:
    """Dials everyone that this node knows of and is not in touch with, for as long as it takes."""

    def __init__(
        self,
        board: Switchboard,
        state: State,
        tasks: TaskGroup,
        in_touch: Collection[str],
        meet: Callable[[Link, str], Awaitable[None]],
        is_older: Callable[[Sequence[str], str | None], Awaitable[bool]],
    ) -> None:
        self._board = board
        self._state = state
        self._id = state.id
        self._tasks = tasks
        self._in_touch = in_touch
        self._meet = meet
        self._is_older = is_older
        self._members: dict[str, tuple[str, ...]] = {}
        self._pursued: set[str] = set()
        self._hopes: set[tuple[str, ...]] = set()
        """The places that the user named, less those that have refused this node."""

    def start(self, addresses: Sequence[str], settings: NodeSettings) -> bool:
        """Start looking. Returns whether the user said that there is someone to find."""
        own, names = self._state.node.addresses, self._board.transports
        places = [addresses, *([f"{n}://{peer}" for n in names] for peer in settings.peer)]
        self._hopes = {tuple(a for a in place if a not in own) for place in places} - {()}
        needed = {transport_of(address) for place in self._hopes for address in place}
        if needed and needed.isdisjoint(names) and not (settings.auto or self._state.node.members):
            raise UsageError(
                f"The token's mesh uses {' and '.join(sorted(needed))}, but this node uses "
                f"{' and '.join(names)}. Leave out --transport, and it will follow the token."
            )
        for place in sorted(self._hopes):
            log.info("looking for a member", at=" ".join(place))
            self._seek(place)
        self.hear_of(self._state.node.members)
        if settings.auto:
            from stagemesh.runtime.peers.mdns import browse  # zeroconf is slow to import

            self._tasks.start_soon(browse, self._state, settings.bind_ip, self._seek)
        return bool(self._hopes or (settings.auto and settings.join))

    @property
    def unreached(self) -> bool:
        """It knows of a member that it is not in touch with."""
        return any(peer not in self._in_touch for peer in self._members)

    def addresses(self, peer: str) -> tuple[str, ...]:
        return self._members.get(peer, ())

    def hear_of(self, members: Mapping[str, tuple[str, ...]]) -> None:
        for peer, addresses in members.items():
            if peer != self._id and addresses and self._is_sought(peer):
                if peer not in self._pursued:
                    self._pursued.add(peer)
                    self._tasks.start_soon(self._pursue, peer, ())
                self._members[peer] = addresses[:MOST_ADDRESSES]

    def _is_sought(self, peer: str) -> bool:
        """Clients do the dialling, and tell nobody where they are."""
        roster = self._state.roster
        grant = roster.members.get(peer)
        return peer not in roster.outcasts and not (grant and grant.role is Role.CLIENT)

    def forget_outcasts(self) -> None:
        self._members = {key: each for key, each in self._members.items() if self._is_sought(key)}
        met = self._state.node.members.items()
        self._state.remember(members={key: each for key, each in met if self._is_sought(key)})

    def remember(self, peer: str, addresses: tuple[str, ...]) -> None:
        """Record what a member says of itself."""
        addresses = addresses[:MOST_ADDRESSES]
        members = {peer: addresses} | self._state.node.members | {peer: addresses}
        self._state.remember(members=dict(islice(members.items(), REMEMBERED_MEMBERS)))

    def _seek(self, place: Sequence[str]) -> None:
        self._tasks.start_soon(self._pursue, None, tuple(place))

    async def _pursue(self, peer: str | None, place: tuple[str, ...]) -> None:
        """Keep in touch with `peer`, or else with whoever answers at `place`."""
        found, pause, complaint, turn = peer, FIRST_PAUSE, "", 0
        seen = anyio.current_time()
        while found != self._id:
            forgotten = peer not in self._state.node.members
            stale = forgotten and anyio.current_time() > seen + HEARSAY_SECONDS
            if peer and (stale or peer not in self._members):
                self._members.pop(peer, None)
                self._pursued.remove(peer)
                return
            if found in self._in_touch:
                pause, complaint, seen = FIRST_PAUSE, "", anyio.current_time()
                await anyio.sleep(1)
                continue
            with contained("dialling a member failed"):
                addresses = self._members[peer] if peer else place[turn:] + place[:turn]
                try:
                    link, address = await self._board.dial(addresses, peer)
                    # If this one will not do, another that the token names may.
                    turn = place.index(address) + 1 if place else 0
                    found = link.peer
                    await self._meet(link, address)
                except LinkError as error:
                    reason = str(error)
                    if isinstance(error, ShutOutError):
                        self._state.remember(shut_out=not self._in_touch)
                        reason = self._refused(place, error)
                    elif isinstance(error, NotAdmittedError):
                        older = await self._is_older(addresses, peer)
                        reason = complaint if older else self._refused(place, error)
                    # A member that cannot be dialled is given a moment to dial this node instead.
                    early = peer is not None and pause == FIRST_PAUSE
                    if reason != complaint and not early and found not in self._in_touch:
                        complaint = reason
                        log.warning("member not reached; still trying", reason=reason)
            await anyio.sleep(pause)
            pause = min(2 * pause, LONGEST_PAUSE)
        self._hopes.discard(place)

    def _refused(self, place: tuple[str, ...], error: NotAdmittedError) -> str:
        """One refusal may come from a stale member. Only a newcomer refused by all gives up."""
        shut_out = isinstance(error, ShutOutError)
        advice = "Run `mesh invite` on an owner, and pass what it prints to --join."
        if self._hopes == {place} and (self._state.on_trial or not self._state.node.members):
            cause = "" if shut_out else " The token is for another mesh."
            raise UsageError(f"Cannot join: {error}.{cause} {advice}")
        self._hopes.discard(place)
        return f"{error}. {advice}" if shut_out else str(error)
