"""Where a fault stops, and what a request is told of it.

A request, a peer's link, a model and a background task each have one boundary. An exception that
nobody foresaw is logged there, and ends that thing alone.
"""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager

import anyio
import structlog

from stagemesh.errors import MeshError, RequestError, UsageError, first_error, internal_error

RESTART_SECONDS = 5.0

_VAGUE = {
    "model_unavailable": "The model is not available now. Try again later.",
    "model_ambiguous": "The mesh has several models of that name.",
    "stage_crashed": "The model failed on this request.",
    "internal_error": "The server failed.",
}
"""By code, for the errors whose own words may name nodes, their files or their memory."""

log = structlog.get_logger()


class HeadLostError(RequestError):
    """The head has gone or stepped down, so the request can go on at another."""

    def __init__(self, message: str) -> None:
        super().__init__(message, status=503, code="model_unavailable", retry_after=5)


def unavailable(message: str) -> RequestError:
    return RequestError(message, status=503, code="model_unavailable", retry_after=5)


@contextmanager
def contained(event: str, **about: object) -> Iterator[None]:
    """Log whatever the block raises, and go on after it. A user's mistake is not a fault."""
    try:
        yield
    except* UsageError:
        raise
    except* Exception as errors:
        log.error(event, exc_info=first_error(errors), **about)


async def keep_running(event: str, task: Callable[[], Awaitable[None]]) -> None:
    """For a task that is meant to last as long as the node. After a fault it starts again."""
    while True:
        with contained(event):
            await task()
        await anyio.sleep(RESTART_SECONDS)


def explained(error: BaseException, event: str, **about: object) -> str:
    """Words for others. If nobody foresaw the error it is logged, and its text stays in the log."""
    error = first_error(error)
    if isinstance(error, MeshError):
        return str(error)
    log.error(event, exc_info=error, **about)
    return f"an internal error ({type(error).__name__}), which that node's log has"


def request_failed(error: BaseException, request: str, node: str = "this node") -> RequestError:
    log.error("request failed", request=request, exc_info=first_error(error))
    return internal_error(request, node)


def conceal(error: RequestError, request: str, caller: str) -> None:
    """For a caller who is not the operator. The error's own words go to the log."""
    if vague := _VAGUE.get(error.code):
        log.info("request refused", request=request, key=caller, reason=str(error))
        under = f", under request {request}" if request else ""
        error.args = (f"{vague} The operator finds the cause in the log{under}.",)
