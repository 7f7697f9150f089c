"""Every command, and what it tells whoever waits for it at the other end of a connection."""

from collections.abc import Awaitable, Callable
from typing import Any

import anyio
import msgspec
from msgspec import Struct

from stagemesh.backend import Progress
from stagemesh.errors import MeshError, RequestError, UsageError, first_error
from stagemesh.runtime.managing.adding import Import, Pull
from stagemesh.runtime.managing.creating import Create
from stagemesh.runtime.managing.listing import List, Show, Verify
from stagemesh.runtime.managing.removing import Prune, Remove, Unload

Command = Pull | Import | Create | List | Show | Verify | Remove | Prune | Unload

PROGRESS_SECONDS = 0.25


class _Report(Struct, frozen=True, tag_field="status", tag=str.lower):
    pass


class Working(_Report, frozen=True):
    what: str
    done: int
    total: int


class Done(_Report, frozen=True):
    result: dict[str, Any]


class Failed(_Report, frozen=True):
    message: str
    mistake: bool = False
    """It is the user's, so trying again will not help."""


Report = Working | Done | Failed


async def tell(
    work: Callable[[Progress], Awaitable[object]], send: Callable[[Report], Awaitable[None]]
) -> None:
    """Do the work. Send the latest of its progress now and then, and at last its outcome."""
    news: dict[str, Working] = {}
    outcomes: list[Report] = []
    ended = anyio.Event()

    def note(what: str, done: int, total: int) -> None:
        news[what] = Working(what, done, total)  # on any thread

    async def run() -> None:
        try:
            outcomes.append(Done(msgspec.to_builtins(await work(note))))
        except* MeshError as errors:
            error = first_error(errors)
            refused = isinstance(error, RequestError) and error.status < 500
            outcomes.append(Failed(str(error), refused or isinstance(error, UsageError)))
        ended.set()

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(run)
        while not outcomes:
            with anyio.move_on_after(PROGRESS_SECONDS):
                await ended.wait()
            for what in list(news):
                await send(news.pop(what))
    await send(outcomes[0])


def heed(report: Report, progress: Progress) -> dict[str, Any] | None:
    """The other end of `tell`. It returns the result once that has come, or raises the error."""
    if isinstance(report, Failed):
        raise (UsageError if report.mistake else MeshError)(report.message)
    if isinstance(report, Done):
        return report.result
    progress(report.what, report.done, report.total)
    return None
