"""The links and wires from one node of a topology to the others. The head has named them all."""

from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager

import anyio
from msgspec import Struct

from stagemesh.decoding.frames import Frame
from stagemesh.errors import LinkError
from stagemesh.runtime.peers.channel import Channel
from stagemesh.runtime.peers.view import MeshView
from stagemesh.runtime.serving.messages import RING, Assign
from stagemesh.runtime.wakeup import Wakeup
from stagemesh.sharing import Crew
from stagemesh.transport import Link

MEET_SECONDS = 60.0


class Mates(Struct, frozen=True):
    """The other nodes of a stage."""

    crew: Crew
    channels: Sequence[Channel[Frame]]
    """For moves: from the leader to each follower, or from a follower to the leader."""


class _Seat:
    def __init__(self) -> None:
        self.link: Link | None = None
        self.left = anyio.Event()


class Lobby:
    """Where a link waits for its stage, whose assignment may still be on its way."""

    def __init__(self) -> None:
        self._seats: dict[tuple[str, str], _Seat] = {}
        """By generation and peer."""
        self._change = Wakeup()

    async def arrive(self, link: Link) -> None:
        key = await Channel[str](link, str).receive(), link.peer
        async with anyio.create_task_group() as tasks:
            tasks.cancel_scope.deadline = anyio.current_time() + MEET_SECONDS
            tasks.start_soon(link.receive)  # which raises if the caller gives up
            while key not in self._seats:
                await self._change.wait()
            tasks.cancel_scope.cancel()
        if seat := self._seats.pop(key, None):
            seat.link = link
            self._change.notify()
            await seat.left.wait()

    async def meet(self, generation: str, peer: str, stack: AsyncExitStack) -> Link:
        """The link stays open until the stack is closed."""
        seat = self._seats[generation, peer] = _Seat()
        stack.callback(seat.left.set)
        self._change.notify()
        try:
            while not seat.link:
                await self._change.wait()
        finally:
            self._seats.pop((generation, peer), None)
        await seat.link.send(b"met")
        return seat.link


class Ties:
    def __init__(self, mesh: MeshView, assign: Assign, lobby: Lobby, stack: AsyncExitStack) -> None:
        self._mesh, self._assign, self._lobby, self._stack = mesh, assign, lobby, stack

    async def call(self, peer: str) -> Link:
        link = await self._mesh.connect(peer, RING)
        self._stack.push_async_callback(link.aclose)
        await Channel[str](link, str).send(self._assign.generation)
        await link.receive()
        return link

    async def expect(self, peer: str) -> Link:
        return await self._lobby.meet(self._assign.generation, peer, self._stack)

    async def mates(self) -> Mates | None:
        """None for a stage of one node. All go in the order of rank, so none waits in a circle."""
        share, wires, channels = self._assign.share, {}, []
        with anyio.move_on_after(MEET_SECONDS):
            for rank, peer in enumerate(self._assign.crew):
                if rank != share.rank:
                    link_with = self.call if share.rank < rank else self.expect
                    wires[rank] = wire = await self._mesh.wire(await link_with(peer))
                    self._stack.callback(wire.socket.close)
                    if 0 in (rank, share.rank):
                        channels.append(Channel[Frame](await link_with(peer), Frame))
            return Mates(Crew(share, wires), channels) if wires else None
        raise LinkError(f"the stage's nodes did not all meet in {MEET_SECONDS:.0f} s")


@asynccontextmanager
async def tied(mesh: MeshView, assign: Assign, lobby: Lobby | None = None) -> AsyncIterator[Ties]:
    """All are closed when the block ends. The head needs no lobby, since it only calls."""
    async with AsyncExitStack() as stack:
        yield Ties(mesh, assign, lobby or Lobby(), stack)
