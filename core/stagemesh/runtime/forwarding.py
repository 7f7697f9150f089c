"""Any node answers for any model: a request goes to its head, and the events come back."""

from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, aclosing, asynccontextmanager

import anyio
from msgspec import Struct

from stagemesh.errors import LinkError, RequestError
from stagemesh.requests import Event, Request
from stagemesh.runtime.channel import Channel
from stagemesh.runtime.head import unavailable
from stagemesh.runtime.membership import Membership, Peer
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


@asynccontextmanager
async def forward(
    membership: Membership, peer: Peer, request: Request
) -> AsyncIterator[AsyncIterator[Event]]:
    async with aclosing(_events(membership, peer, request)) as events:
        yield events


async def _events(
    membership: Membership, peer: Peer, request: Request
) -> AsyncGenerator[Event, None]:
    try:
        async with aclosing(await membership.connect(peer.id, PURPOSE)) as link:
            channel = Channel[Event | Refused | Done](link, Event | Refused | Done)
            await channel.send(request)
            while not isinstance(event := await channel.receive(), Done):
                if isinstance(event, Refused):
                    raise RequestError(
                        event.message,
                        status=event.status,
                        code=event.code,
                        param=event.param,
                        retry_after=event.retry_after,
                    )
                yield event
    except LinkError as error:
        raise unavailable(f"The model's head, {peer.name}, was lost: {error}") from None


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
