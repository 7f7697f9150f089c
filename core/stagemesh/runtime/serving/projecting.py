"""Has the first stage's projector lay out requests' images, and encode tiles as they fall due."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import anyio

from stagemesh.backend import Projector
from stagemesh.decoding import sequence
from stagemesh.decoding.scheduler import Scheduler
from stagemesh.decoding.tiles import Picture, Placed
from stagemesh.errors import RequestError
from stagemesh.fairness import RecentWork
from stagemesh.runtime.wakeup import Wakeup
from stagemesh.turns import current_caller
from stagemesh.windows import Tile

Layout = Sequence[int | Tile]

KEPT_LAYOUTS = 1024
KEPT_BYTES = 128 << 20
"""Of the latest tiles' rows, for a failover, or an image that comes again after other text."""


@dataclass(eq=False)
class _Asked:
    picture: Picture
    caller: str = field(default_factory=current_caller.get)
    answer: Layout | RequestError = ()
    answered: anyio.Event = field(default_factory=anyio.Event)
    work: anyio.CancelScope | None = None


class Projecting:
    """It outlives topologies, so work that one leaves undone is done by the next."""

    def __init__(self, scheduler: Scheduler, width: int, reuse: bool) -> None:
        self.asked: list[_Asked] = []
        self._scheduler = scheduler
        self._width = width
        self._room = KEPT_BYTES * reuse
        self._layouts: OrderedDict[bytes, Layout] = OrderedDict()
        self._rows: OrderedDict[tuple[bytes, int], bytes] = OrderedDict()
        self._last = b""
        self._work = Wakeup()
        self._had = RecentWork()

    async def lay_out(self, picture: Picture) -> Layout:
        if (layout := self._layouts.pop(picture.key, None)) is None:
            layout = await self._ask(_Asked(picture))
        if any(isinstance(p, Tile) and p.two_way and p.rows > self._width for p in layout):
            cause = f"its rows must share a frame, and one holds {self._width}. Raise --ctx-size"
            raise _unusable(picture, RequestError(cause, code="limit_exceeded"))
        self._layouts[picture.key] = layout
        if len(self._layouts) > KEPT_LAYOUTS:
            self._layouts.popitem(last=False)
        return layout

    async def _ask(self, asked: _Asked) -> Layout:
        self.asked.append(asked)
        self._work.notify()
        try:
            await asked.answered.wait()
        finally:
            self.asked.remove(asked)
            if asked.work:
                asked.work.cancel()
        if isinstance(asked.answer, RequestError):
            raise asked.answer
        return asked.answer

    def fail_all(self, error: RequestError) -> None:
        for asked in self.asked:
            asked.answer = error
            asked.answered.set()

    def look(self) -> None:
        """For whenever a sequence may have started, or moved on."""
        if self._due():
            self._work.notify()

    async def serve(
        self,
        projector: Projector,
        encoded: Callable[[], None],
        fail: Callable[[sequence.Sequence, RequestError], None],
    ) -> None:
        """Callers take turns. Each one's layouts go first, so a bad image waits for little."""
        while True:
            waiting = (each for each in self.asked if not each.answered.is_set())
            asked = min(waiting, key=lambda each: self._had[each.caller], default=None)
            due, start = self._due(), anyio.current_time()
            if asked and not (due and self._had[due[0].job.caller] < self._had[asked.caller]):
                try:
                    with anyio.CancelScope() as asked.work:
                        asked.answer = await projector.lay_out(asked.picture.data)
                except RequestError as error:
                    asked.answer = _unusable(asked.picture, error)
                asked.answered.set()
                self._had.add(asked.caller, anyio.current_time() - start)
            elif due:
                owner, placed = due
                try:
                    owner.tiles.give(placed, await self._encode(projector, placed))
                except RequestError as error:
                    if owner in self._scheduler.active or owner in self._scheduler.queued:
                        fail(owner, _unusable(placed.picture, error))
                encoded()
                self._had.add(owner.job.caller, anyio.current_time() - start)
            else:
                await self._work.wait()

    def _due(self) -> tuple[sequence.Sequence, Placed] | None:
        """Of one caller's, the picture in hand is first, since the projector has it ready."""
        due = ((s, p) for s in self._scheduler.active if (p := s.tiles.wanted(s.sent)))
        return min(
            due,
            key=lambda each: (self._had[each[0].job.caller], each[1].picture.key != self._last),
            default=None,
        )

    async def _encode(self, projector: Projector, placed: Placed) -> bytes:
        key = placed.picture.key, placed.number
        if (rows := self._rows.pop(key, None)) is None:
            self._last = placed.picture.key
            rows = await projector.encode(placed.picture.data, placed.number)
            self._scheduler.counters.tiles_encoded += 1
        self._rows[key] = rows
        while sum(map(len, self._rows.values())) > self._room:
            self._rows.popitem(last=False)
        return rows


def _unusable(picture: Picture, cause: RequestError) -> RequestError:
    message = f"The image at {picture.param} cannot be used: {cause}."
    return RequestError(message, status=cause.status, code=cause.code, param=picture.param)
