"""Members whose protocol is not this node's. They are listed, and nothing more."""

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import anyio
import structlog

from stagemesh.errors import LinkError
from stagemesh.runtime.peers.channel import Channel
from stagemesh.runtime.peers.contact import Greeting, Hello
from stagemesh.runtime.peers.state import State
from stagemesh.runtime.peers.switchboard import OPEN_SECONDS, Switchboard, transport_of

REFUSED_SECONDS = 20.0

log = structlog.get_logger()


class Refused(NamedTuple):
    hello: Hello
    transport: str
    at: float


class OtherVersions:
    def __init__(self, board: Switchboard, state: State, hello: Hello) -> None:
        self._board, self._state, self._hello = board, state, hello
        self._refused: dict[str, Refused] = {}

    def refused(self) -> dict[str, Refused]:
        """Those that are still trying."""
        since, gone = anyio.current_time() - REFUSED_SECONDS, self._state.roster.outcasts
        recent = (item for item in self._refused.items() if item[1].at > since)
        return {peer: each for peer, each in recent if peer not in gone}

    def refuses(self, peer: str, hello: Hello, transport: str) -> bool:
        if not hello.problem:
            self._refused.pop(peer, None)
            return False
        if peer not in (recent := self.refused()):
            log.warning("peer refused", reason=hello.problem)
        self._refused = recent | {peer: Refused(hello, transport, anyio.current_time())}
        return True

    async def is_older(self, addresses: Sequence[str], peer: str | None) -> bool:
        """Whether a member from before grants is there, which knows only the founding secret."""
        older = False
        if secret := self._state.former:
            with suppress(OSError), anyio.move_on_after(OPEN_SECONDS):
                async with self._board.with_secret(secret) as board:
                    with suppress(LinkError):
                        link, address = await board.dial(addresses, peer)
                        older, channel = True, Channel[Hello](link, Hello)
                        if link.peer not in self._state.roster.outcasts:
                            await channel.send(Greeting())
                            await channel.send(self._hello)
                            self.refuses(link.peer, await channel.receive(), transport_of(address))
        return older
