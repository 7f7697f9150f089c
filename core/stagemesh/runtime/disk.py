"""Keeps calls to a disk off the event loop, where one that stalls would stop the heartbeats."""

from collections.abc import AsyncIterator, Callable
from contextlib import AbstractContextManager, ExitStack, asynccontextmanager
from typing import TypeVar, TypeVarTuple

import anyio
from anyio import to_thread

from stagemesh.backend import Progress

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")


async def run(work: Callable[[*Arguments], T], *arguments: *Arguments, abandon: bool = False) -> T:
    """A task that is cancelled waits for the call to end, unless it may `abandon` it."""
    own = anyio.CapacityLimiter(1)  # so that a stall keeps no other work from a thread
    return await to_thread.run_sync(work, *arguments, limiter=own, abandon_on_cancel=abandon)


async def run_long(work: Callable[[Progress], T], progress: Progress) -> T:
    """If the task is cancelled, the work ends at its next report."""
    wanted = True

    def watched(what: str, done: int, total: int) -> None:
        if not wanted:
            raise _AbandonedError
        progress(what, done, total)

    try:
        return await run(work, watched, abandon=True)
    finally:
        wanted = False


@asynccontextmanager
async def within(block: AbstractContextManager[T]) -> AsyncIterator[T]:
    stack = ExitStack()
    try:
        yield await run(stack.enter_context, block)
    except BaseException as error:
        with anyio.CancelScope(shield=True):
            await run(stack.__exit__, type(error), error, error.__traceback__)
        raise
    with anyio.CancelScope(shield=True):
        await run(stack.close)


class _AbandonedError(Exception):
    pass
