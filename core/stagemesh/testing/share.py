"""One node's share of a fake stage. No frame is computed without every node's part in it."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NoReturn, TypeVar

import anyio
from msgspec import Struct
from msgspec.structs import replace

from stagemesh.backend import SharedStage, StageOptions, StageOutput
from stagemesh.decoding.frames import Work, work_of
from stagemesh.errors import LinkError
from stagemesh.runtime.peers.channel import Channel
from stagemesh.sharing import SILENT_SECONDS, Crew, SilenceError
from stagemesh.testing import language
from stagemesh.testing.network import carrier
from stagemesh.testing.stage import FakeStage
from stagemesh.windows import AnyWindow, Close, Move

if TYPE_CHECKING:
    from stagemesh.testing.backend import FakeBackend

UNITS = 8
"""In which a layer divides."""


class _Order(Struct, frozen=True, tag=True):
    work: Work
    activations: bytes


class _Part(Struct, frozen=True, tag=True):
    seconds: float
    states: list[list[int]]
    """What the node's cache holds before each window."""
    slices: Sequence[bytes]
    """Of each layer, with the first frame."""


T = TypeVar("T", _Order, _Part)


class FakeShare(FakeStage, SharedStage):
    """The nodes make one exchange for a frame, and each spends its share of the time."""

    def __init__(
        self,
        backend: "FakeBackend",
        layers: range,
        slices: Sequence[bytes],
        options: StageOptions,
        files: Sequence[int],
        crew: Crew,
    ) -> None:
        super().__init__(backend, layers, (), options, files)
        share = crew.share
        self._share = share
        self._fraction *= len(share.of(UNITS)) / UNITS
        self._last = self._last and not share.rank
        self.projector = None if share.rank else self.projector
        self._slices = slices
        self._wires: Mapping[int, Channel[_Order | _Part]] = {
            rank: Channel(carrier(wire), _Order | _Part) for rank, wire in crew.wires.items()
        }
        self._spent = [0.0] * len(share.weights)
        self._turn = anyio.Lock()

    async def run(self, windows: Sequence[AnyWindow], activations: bytes) -> StageOutput:
        self._refuse({"a follower was given a frame": bool(self._share.rank)})
        self._spent = [0.0] * len(self._spent)
        return replace(await super().run(windows, activations), computing=self._spent)

    async def follow(self) -> NoReturn:
        self._refuse({"a leader was told to follow": not self._share.rank})
        while True:
            order = await self._receive(0, _Order)
            async with self._turn:
                await self._pass(order.work.windows, order.activations)

    async def move(self, move: Move) -> str:
        closes = isinstance(move, Close)
        self._refuse({"a follower has no sequence to close": closes and bool(self._share.rank)})
        async with self._turn:
            return await super().move(move)

    async def _spend(self, windows: Sequence[AnyWindow], activations: bytes) -> None:
        if not self._share.rank:
            await self._tell(_Order(work_of(windows), activations))
        start = anyio.current_time()
        await super()._spend(windows, activations)
        held = (self._slots[w.slot].states[: w.position] for w in windows)
        states = [[len(each), *(each[-1] if each else ())] for each in held]
        own = _Part(anyio.current_time() - start, states, () if self._weights else self._slices)
        await self._tell(own)
        parts = [await self._part(rank, own) for rank in range(len(self._spent))]
        self._refuse({"the nodes' caches differ": any(part.states != states for part in parts)})
        self._spent = [
            sum(pair) for pair in zip(self._spent, (p.seconds for p in parts), strict=True)
        ]
        if not self._weights:
            layers = zip(*(part.slices for part in parts), strict=True)
            self._weights = [language.weight(b"".join(slices)) for slices in layers]

    async def _tell(self, message: _Order | _Part) -> None:
        for wire in self._wires.values():
            await wire.send(message)

    async def _part(self, rank: int, own: _Part) -> _Part:
        if rank == self._share.rank:
            return own
        with anyio.move_on_after(SILENT_SECONDS):
            return await self._receive(rank, _Part)
        raise SilenceError(rank)

    async def _receive(self, rank: int, kind: type[T]) -> T:
        if not isinstance(message := await self._wires[rank].receive(), kind):
            raise LinkError(f"the node of rank {rank} is out of step")
        return message
