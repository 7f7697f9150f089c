"""The `Projector` contract, over a child process of its own, so that frames go on meanwhile."""

from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

import anyio

from stagemesh import RequestError, Tile
from stagemesh_llama.binding import NativeError
from stagemesh_llama.child import Call, EncodeTile, LayOut, OpenProjector
from stagemesh_llama.process import Child, open_child
from stagemesh_llama.projector import Unusable

_Layout = list[int | Tile] | Unusable

PATIENCE = 600.0
"""Seconds for one call. On a small CPU, a large projector takes minutes for a large image."""


class ChildProjector:
    """A crash costs one request. The next starts another process."""

    def __init__(self, opening: OpenProjector, stack: AsyncExitStack) -> None:
        self._opening = opening
        self._stack = stack
        self._child: Child | None = None
        self._held: bytes | None = None

    async def start(self) -> Child:
        if not (self._child and self._child.process.poll() is None):
            await self._stop()
            child = await self._stack.enter_async_context(open_child())
            await child.call(self._opening, type(None))
            self._child = child
        return self._child

    async def lay_out(self, image: bytes) -> Sequence[int | Tile]:
        self._held = None
        layout: _Layout = await self._call(LayOut(image), _Layout)
        if isinstance(layout, Unusable):
            raise RequestError(layout.cause, code=layout.code)
        self._held = image
        return layout

    async def encode(self, image: bytes, tile: int) -> bytes:
        if image != self._held or not self._child or self._child.process.poll() is not None:
            await self.lay_out(image)
        rows: bytes = await self._call(EncodeTile(tile), bytes)
        return rows

    async def _call(self, call: Call, returns: Any) -> Any:
        try:
            with anyio.fail_after(PATIENCE):
                return await (await self.start()).call(call, returns)
        except (NativeError, TimeoutError) as error:
            await self._stop()
            cause = str(error) or f"the projector took over {PATIENCE:.0f} s"
            raise RequestError(cause, status=500, code="projector_failed") from None

    async def _stop(self) -> None:
        self._child = self._held = None
        await self._stack.aclose()


@asynccontextmanager
async def open_projector(opening: OpenProjector) -> AsyncIterator[ChildProjector]:
    async with AsyncExitStack() as stack:
        projector = ChildProjector(opening, stack)
        await projector.start()
        yield projector
