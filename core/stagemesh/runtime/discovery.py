"""Finding members: those named by the token or --peer, those met before, and those heard of."""

from collections.abc import Awaitable, Callable, Container, Mapping, Sequence
from itertools import islice

import anyio
import structlog
from anyio.abc import TaskGroup

from stagemesh.errors import LinkError, NotAdmittedError, UsageError
from stagemesh.runtime.state import State
from stagemesh.runtime.switchboard import Switchboard
from stagemesh.transport import Link

REMEMBERED_MEMBERS = 128
FIRST_PAUSE = 0.25
LONGEST_PAUSE = 4.0

log = structlog.get_logger()


class Discovery:
    """Dials everyone that this node knows of and is not in touch with, for as long as it takes."""

    def __init__(
        self,
        board: Switchboard,
        state: State,
        tasks: TaskGroup,
        in_touch: Container[str],
        meet: Callable[[Link, str], Awaitable[None]],
    ) -> None:
        self._board = board
        self._state = state
        self._id = state.id
        self._tasks = tasks
        self._in_touch = in_touch
        self._meet = meet
        self._members: dict[str, tuple[str, ...]] = {}

    def seek(self, addresses: Sequence[str]) -> None:
        """Keep in touch with whoever answers at one of `addresses`."""
        if others := [each for each in addresses if each not in self._state.node.addresses]:
            self._tasks.start_soon(self._pursue, None, others)

    def hear_of(self, members: Mapping[str, tuple[str, ...]]) -> None:
        for peer, addresses in members.items():
            if peer != self._id and addresses:
                if peer not in self._members:
                    self._tasks.start_soon(self._pursue, peer, ())
                self._members[peer] = addresses

    def remember(self, peer: str, addresses: tuple[str, ...]) -> None:
        """Record what a member says of itself."""
        members = {peer: addresses} | self._state.node.members | {peer: addresses}
        self._state.remember(members=dict(islice(members.items(), REMEMBERED_MEMBERS)))

    async def _pursue(self, peer: str | None, addresses: Sequence[str]) -> None:
        found, pause, complaint = peer, FIRST_PAUSE, ""
        while found != self._id:
            if found in self._in_touch:
                pause, complaint = FIRST_PAUSE, ""
                await anyio.sleep(1)
                continue
            try:
                link, address = await self._board.dial(
                    self._members[peer] if peer else addresses, peer
                )
                found = link.peer
                await self._meet(link, address)
            except LinkError as error:
                if isinstance(error, NotAdmittedError) and not self._state.node.members:
                    raise UsageError(
                        f"Cannot join: {error}. The token is for another mesh, or has been rotated "
                        "out. Run `mesh invite` on a member, and pass what it prints to --join."
                    ) from None
                if complaint != str(error) and found not in self._in_touch:
                    complaint = str(error)
                    log.warning("member not reached; still trying", reason=complaint)
            await anyio.sleep(pause)
            pause = min(2 * pause, LONGEST_PAUSE)
