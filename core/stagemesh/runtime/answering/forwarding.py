"""Any node answers for any model: a request goes to its head, and the events come back."""

from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, aclosing, asynccontextmanager

import anyio
from msgspec import Struct

from stagemesh.errors import LinkError, RequestError
from stagemesh.requests import Event, Request
from stagemesh.runtime.faults import unavailable
from stagemesh.runtime.peers.channel import Channel
from stagemesh.runtime.peers.view import MeshView
from stagemesh.transport import Link

PURPOSE = "call"

Call = Callable[[Request], AbstractAsyncContextManager[AsyncIterator[Event]]]


class Refused(Struct, frozen=True, tag=True):
    message: str
    status: int
    code: str
    param: str | None
    retry_after: int | None


class Done(Struct, frozen=True, tag=True):
    pass


Reply = Event | Refused | Done


@asynccontextmanager
async def forward(
    mesh: MeshView, head: str, request: Request
) -> AsyncIterator[AsyncIterator[Event] | None]:
    """None if that head has gone, or stepped down, without taking the request."""
    name = mesh.members()[head].peer.name
    async with AsyncExitStack() as stack:
        try:
            link = await stack.enter_async_context(aclosing(await mesh.connect(head, PURPOSE)))
            channel = Channel[Reply](link, Reply)
            await channel.send(request)
            first = await channel.receive()
        except LinkError:
            first = None
        except OverflowError:
            raise RequestError("The request holds an integer of more than 64 bits.") from None
        if first is None or (isinstance(first, Refused) and first.status == 503):
            yield None
        else:
            yield await stack.enter_async_context(aclosing(_events(name, first, channel)))


async def _events(name: str, reply: Reply, channel: Channel[Reply]) -> AsyncGenerator[Event, None]:
    while not isinstance(reply, Done):
        if isinstance(reply, Refused):
            raise RequestError(
                reply.message,
                status=reply.status,
                code=reply.code,
                param=reply.param,
                retry_after=reply.retry_after,
            )
        yield reply
        try:
            reply = await channel.receive()
        except LinkError as error:
            raise unavailable(f"The model's head, {name}, was lost: {error}") from None


async def answer(call: Call, link: Link) -> None:
    channel = Channel[Request](link, Request)
    request = await channel.receive()
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(link.receive)  # raises when the caller hangs up, which cancels the call
        try:
            async with call(request) as events:
                async for event in events:
                    await channel.send(event)
        except RequestError as e:
            await channel.send(Refused(str(e), e.status, e.code, e.param, e.retry_after))
        else:
            await channel.send(Done())
        tasks.cancel_scope.cancel()
