"""The `Projector` contract, over a child process of its own, so that frames go on meanwhile."""

from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

import anyio

from stagemesh import RequestError, StageError, Tile
from stagemesh_llama.binding import NativeError
from stagemesh_llama.calls import ABANDON, EncodeTile, LayOut, OpenProjector
from stagemesh_llama.process import Child, open_child
from stagemesh_llama.vision.native import Encoded, Unusable

PATIENCE = 600.0
"""Seconds for one call. On a small CPU, a large projector takes minutes for a large image."""


class ChildProjector:
    """A crash costs one request. The next starts another process."""

    def __init__(self, opening: OpenProjector, stack: AsyncExitStack) -> None:
        self._opening = opening
        self._stack = stack
        self._child: Child | None = None
        self._held: bytes | None = None
        """The image that the child has ready for more of its tiles."""
        self._version = ""

    async def start(self) -> Child:
        if not (self._child and self._child.process.poll() is None):
            await self._stop()
            child = await self._stack.enter_async_context(open_child())
            version = await child.call(self._opening, str)
            if self._version not in ("", version):  # the core checks it before the next stage
                raise StageError(f"{self._opening.path} has changed since it was loaded")
            self._version = version
            self._child = child
        return self._child

    async def lay_out(self, image: bytes) -> Sequence[int | Tile]:
        layout: list[int | Tile] = await self._call(LayOut(), image, list[int | Tile])
        return layout

    async def encode(self, image: bytes, tile: int) -> bytes:
        encoded: Encoded = await self._call(EncodeTile(tile), image, Encoded)
        self._held = None if encoded.last else image
        return encoded.rows

    async def _call(self, call: LayOut | EncodeTile, image: bytes, returns: Any) -> Any:
        try:
            with anyio.fail_after(PATIENCE):
                child = await self.start()
                held, self._held = self._held, None
                bulk = b"" if isinstance(call, EncodeTile) and image == held else image
                try:
                    answer = await child.call(call, returns | Unusable, bulk=bulk)
                except anyio.get_cancelled_exc_class():
                    child.process.send_signal(ABANDON)
                    raise
        except (NativeError, TimeoutError) as error:
            await self._stop()
            cause = str(error) or f"the projector took over {PATIENCE:.0f} s"
            raise RequestError(cause, status=500, code="projector_failed") from None
        if isinstance(answer, Unusable):
            raise RequestError(answer.cause, code=answer.code)
        return answer

    async def _stop(self) -> None:
        self._child = self._held = None
        await self._stack.aclose()


@asynccontextmanager
async def open_projector(opening: OpenProjector) -> AsyncIterator[ChildProjector]:
    async with AsyncExitStack() as stack:
        projector = ChildProjector(opening, stack)
        await projector.start()
        yield projector
