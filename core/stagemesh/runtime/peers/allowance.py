"""Bounds on what nodes that are not trusted with the mesh's memory can make this one hold."""

from collections.abc import Iterator
from contextlib import contextmanager
from weakref import WeakKeyDictionary

import anyio

from stagemesh.callers import Role
from stagemesh.runtime.peers.state import State
from stagemesh.transport import Link

SMALL = 128 << 10
"""Anyone's message of this size is read."""
LONGEST = 20 << 20
"""A request at the API's limit, and the answer so far. Its images follow in small messages."""
STRANGER_BYTES, CLIENT_BYTES, ALL_BYTES = 2 << 20, 128 << 20, 256 << 20
"""For the longest message of each link and its images, together: of one node, and of all."""
MOST_STRANGERS = 256


class Allowance:
    def __init__(self, state: State) -> None:
        self._state = state
        self._held: WeakKeyDictionary[Link, int] = WeakKeyDictionary()
        self._waiting: list[anyio.CancelScope] = []

    def _role(self, link: Link) -> Role | None:
        grant = self._state.roster.members.get(link.peer)
        return grant.role if grant else None

    def has_room(self, link: Link, size: int) -> bool:
        if size <= SMALL or self._role(link) in (Role.OWNER, Role.WORKER):
            return True
        return size <= LONGEST and self._hold(link, max(size, self._held.get(link, 0)))

    def reserve(self, link: Link, size: int) -> bool:
        """For what is to follow a message, and be kept with it until the link is released."""
        if size <= SMALL or self._role(link) in (Role.OWNER, Role.WORKER):
            return True
        return self._hold(link, size + self._held.get(link, 0))

    def _hold(self, link: Link, size: int) -> bool:
        others = [(each.peer, held) for each, held in self._held.items() if each is not link]
        own = sum(held for peer, held in others if peer == link.peer)
        if size + own > (CLIENT_BYTES if self._role(link) else STRANGER_BYTES):
            return False
        if size + sum(held for _, held in others) > ALL_BYTES:
            return False
        self._held[link] = size
        return True

    def release(self, link: Link) -> None:
        self._held.pop(link, None)

    @contextmanager
    def hearing(self, link: Link, seconds: float) -> Iterator[None]:
        """For a link that has yet to say what it wants. The oldest of too many is given up."""
        with anyio.fail_after(seconds) as scope:
            if self._role(link) in (Role.OWNER, Role.WORKER):
                yield
                return
            self._waiting.append(scope)
            for stalled in self._waiting[:-MOST_STRANGERS]:
                stalled.deadline = anyio.current_time()
            try:
                yield
            finally:
                self._waiting.remove(scope)
