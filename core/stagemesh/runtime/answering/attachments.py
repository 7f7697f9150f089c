"""A request's images apart from the rest of it, since photos are many times its size."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import repeat

import msgspec
from msgspec.structs import replace

from stagemesh.errors import LinkError, RequestError
from stagemesh.requests import Chat, Embed, Request
from stagemesh.runtime.answering.limits import MAX_BODY_BYTES, MAX_TEXT_BYTES, too_much_text
from stagemesh.runtime.peers.allowance import SMALL, Allowance
from stagemesh.transport import Link
from stagemesh.turns import take_turn

_FIELD_NAMES = 2 << 20
"""What a request takes beyond its body's text, with the most messages."""


def _sources(request: Request) -> list[str]:
    if isinstance(request, Embed) or not isinstance(request.prompt, Chat):
        return []
    return [image.source for message in request.prompt.messages for image in message.images]


def _holding(request: Request, sources: Iterator[str]) -> Request:
    if isinstance(request, Embed) or not isinstance(request.prompt, Chat):
        return request
    messages = tuple(
        replace(each, images=tuple(replace(image, source=next(sources)) for image in each.images))
        if each.images
        else each
        for each in request.prompt.messages
    )
    return replace(request, prompt=replace(request.prompt, messages=messages))


def detach(request: Request) -> tuple[Request, list[str]]:
    """With its images emptied, and their sources."""
    return _holding(request, repeat("")), _sources(request)


async def check_text(request: Request) -> None:
    """In a body, any long run of letters may be an image. Only now is it known which are."""
    await take_turn()  # not the one in which the body was parsed
    with suppress(OverflowError):  # an integer of over 64 bits, which other checks name
        if len(msgspec.msgpack.encode(detach(request)[0])) > MAX_TEXT_BYTES + _FIELD_NAMES:
            raise too_much_text()


async def send(link: Link, sources: Sequence[str]) -> None:
    """In short messages, so that neither node stops to copy a photo. Only ASCII is valid."""
    for source in sources:
        for start in range(0, len(source), SMALL):
            await link.send(source[start : start + SMALL].encode("ascii", "replace"))


def make_room(link: Link, request: Request, lengths: Sequence[int], allowance: Allowance) -> None:
    """For the sources that the request's sender has announced."""
    wrong = len(lengths) != len(_sources(request)) or min(lengths, default=0) < 0
    if wrong or sum(lengths) > MAX_BODY_BYTES:
        raise LinkError(f"node {link.peer[:8]} announced images that its request cannot have")
    if not allowance.reserve(link, sum(lengths)):
        message = "The model's head has no room for more of its clients' images. Try again."
        raise RequestError(message, status=429, code="rate_limit_exceeded", retry_after=1)


async def receive(link: Link, request: Request, lengths: Sequence[int]) -> Request:
    """The request, whole again."""
    sources = []
    for length in lengths:
        source = bytearray()
        while len(source) < length:
            source += await link.receive()
        if len(source) > length:
            raise LinkError(f"node {link.peer[:8]} sent more of an image than it had announced")
        await take_turn(length)
        sources.append(source.decode("latin-1"))
    return _holding(request, iter(sources))
