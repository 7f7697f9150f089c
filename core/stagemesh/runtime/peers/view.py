"""The mesh as this node sees it: who is there, what each says of itself, and when that changes."""

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import anyio
import msgspec

from stagemesh.runtime.peers.adverts import Advert
from stagemesh.runtime.peers.membership import Membership, Peer
from stagemesh.runtime.wakeup import Wakeup
from stagemesh.status import ModelStatus
from stagemesh.transport import Link


class Member(NamedTuple):
    peer: Peer
    advert: Advert


class MeshView:
    membership: Membership
    """Set once the node listens. The parts that answer its links are built before that."""

    def __init__(self, node_id: str, name: str) -> None:
        self.id = node_id
        self.name = name
        self.draining = False
        """This node is leaving, and takes no more work."""
        self._change = Wakeup()

    def members(self) -> dict[str, Member]:
        """The peers that this node can work with."""
        return {
            peer.id: Member(peer, advert)
            for peer in self.membership.peers().values()
            if not peer.problem and (advert := _decoded(peer.advert))
        }

    def heads(self, model: str) -> Iterator[tuple[Member, ModelStatus]]:
        """The peers that head a model, each with its status there."""
        for member in self.members().values():
            yield from ((member, status) for status in member.advert.heads if status.id == model)

    async def connect(self, peer: str, purpose: str) -> Link:
        return await self.membership.connect(peer, purpose)

    def announce(self) -> None:
        """Something about this node has changed."""
        self.membership.announce()
        self._change.notify()

    async def changed(self, within: float = math.inf) -> None:
        """Wait for a change here or at a peer, or for so many seconds."""
        with anyio.move_on_after(within):
            await self._change.wait()

    def notify(self) -> None:
        """Something about a peer has changed."""
        self._change.notify()


@lru_cache(maxsize=256)
def _decoded(advert: bytes) -> Advert | None:
    try:
        return msgspec.msgpack.decode(advert, type=Advert)
    except (msgspec.DecodeError, UnicodeDecodeError):
        return None
