"""Any node answers for any model: a request goes to its head, and the events come back."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, aclosing, suppress
from functools import partial
from typing import Literal

import anyio
from msgspec import Struct
from msgspec.structs import replace

from stagemesh.callers import Caller, Role
from stagemesh.errors import LinkError, RequestError, UsageError
from stagemesh.requests import Event, Request
from stagemesh.runtime.answering import attachments
from stagemesh.runtime.answering.clients import NAME_CHARACTERS, caller_of, distrusted
from stagemesh.runtime.answering.relay import Emit
from stagemesh.runtime.answering.transcript import Transcript
from stagemesh.runtime.faults import HeadLostError, conceal
from stagemesh.runtime.peers.channel import Channel
from stagemesh.runtime.peers.view import MeshView
from stagemesh.transport import Link
from stagemesh.turns import Lane, on_behalf_of

PURPOSE = "call"

DIALS_AT_ONCE = 32
"""To one head. It drops handshakes when it has too many, whichever caller's they are."""

Call = Callable[
    [Request, Transcript, Caller | None], AbstractAsyncContextManager[AsyncIterator[Event]]
]
Load = Callable[[str, Caller | None], Awaitable[None]]
"""Both are given the caller if a client asks. An owner has checked its own callers."""


class Asked(Struct, frozen=True, tag=True):
    request: Request
    transcript: Transcript
    images: tuple[int, ...] = ()
    """The lengths of its images' sources, which follow once the head has said `Done`."""


class Demanded(Struct, frozen=True, tag=True):
    """A request waits for this model to be loaded."""

    model: str


class Told(Struct, frozen=True, tag=True):
    """An event, with the tokens behind it. So the node that asked has all that its client has."""

    event: Event
    transcript: Transcript


class Refused(Struct, frozen=True, tag=True):
    message: str
    status: int
    code: str
    param: str | None
    retry_after: int | None
    head: Literal["stays", "lost", "not taken"]


class Done(Struct, frozen=True, tag=True):
    pass


Reply = Told | Refused | Done


class NotTakenError(HeadLostError):
    """The head had gone, or was not ready, before it could take the request."""


async def forward(
    mesh: MeshView,
    dialling: Lane,
    head: str,
    name: str,
    request: Request,
    transcript: Transcript,
    emit: Emit,
) -> None:
    """Raises `HeadLostError` if that head goes or steps down."""
    async with AsyncExitStack() as stack:
        try:
            with on_behalf_of(request.caller):
                async with dialling.turn():
                    link = await mesh.connect(head, PURPOSE)
                    stack.push_async_callback(link.aclose)
            channel = Channel[Reply](link, Reply)
            bare, sources = attachments.detach(request)
            await channel.send(Asked(bare, transcript, tuple(map(len, sources))))
            if sources:
                await _receive(name, channel)
                await attachments.send(link, sources)
        except HeadLostError as error:
            raise NotTakenError(str(error)) from None
        except LinkError as error:
            raise NotTakenError(f"The model's head, {name}, was lost: {error}.") from None
        except OverflowError:
            raise RequestError("The request holds an integer of more than 64 bits.") from None
        while told := await _receive(name, channel):
            transcript.extend(told.transcript)
            emit(told.event)


async def demand(mesh: MeshView, node: str, model: str) -> None:
    """Wait until that node has a guest ready, or is no longer the one to ask."""
    with suppress(LinkError, HeadLostError):
        async with aclosing(await mesh.connect(node, PURPOSE)) as link:
            channel = Channel[Reply](link, Reply)
            await channel.send(Demanded(model))
            await _receive(node, channel)


async def _receive(name: str, channel: Channel[Reply]) -> Told | None:
    try:
        reply = await channel.receive()
    except LinkError as error:
        raise HeadLostError(f"The model's head, {name}, was lost: {error}.") from None
    if not isinstance(reply, Refused):
        return reply if isinstance(reply, Told) else None
    if reply.head != "stays":
        raise (HeadLostError if reply.head == "lost" else NotTakenError)(reply.message)
    raise RequestError(
        reply.message,
        status=reply.status,
        code=reply.code,
        param=reply.param,
        retry_after=reply.retry_after,
    )


async def answer(mesh: MeshView, call: Call, load: Load, link: Link) -> None:
    channel = Channel[Asked | Demanded](link, Asked | Demanded)
    asked = await channel.receive()
    if not (standing := mesh.standing(link.peer)):
        return
    if isinstance(asked, Asked) and asked.images:
        try:
            attachments.make_room(link, asked.request, asked.images, mesh.membership.allowance)
        except RequestError as full:
            await channel.send(_refusal(full))
            return
        await channel.send(Done())
        asked = replace(asked, request=await attachments.receive(link, asked.request, asked.images))
    client = None if standing.role is Role.OWNER else caller_of(standing)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(link.receive)  # raises when the caller hangs up, which cancels the call
        try:
            if isinstance(asked, Asked):
                await _tell(call, asked, client, channel)
            else:
                await load(asked.model, client)
        except (RequestError, UsageError) as raised:
            error = raised if isinstance(raised, RequestError) else RequestError(str(raised))
            if client:
                request = asked.request.id if isinstance(asked, Asked) else ""
                conceal(error, request[:NAME_CHARACTERS], client.name)
            await channel.send(_refusal(error))
        else:
            await channel.send(Done())
        tasks.cancel_scope.cancel()


async def _tell(
    call: Call, asked: Asked, client: Caller | None, channel: Channel[Asked | Demanded]
) -> None:
    request, transcript = asked.request, asked.transcript
    if client:
        request, transcript = distrusted(client, request, transcript)
    told = len(transcript.steps), transcript.beginning is not None
    async with call(request, transcript, client) as events:
        async for event in events:
            news, told = transcript.after(*told), (len(transcript.steps), True)
            await channel.send(Told(event, news))


def _refusal(e: RequestError) -> Refused:
    refused = partial(Refused, str(e), e.status, e.code, e.param, e.retry_after)
    if isinstance(e, NotTakenError):
        return refused("not taken")
    return refused("lost" if isinstance(e, HeadLostError) else "stays")
