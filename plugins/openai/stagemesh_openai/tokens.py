"""/tokenize and /detokenize, as llama.cpp's server has them, and prompts given as token ids."""

import codecs
from typing import cast

import msgspec
from msgspec import Struct

from stagemesh import Exchange, Mesh, RequestError, Tokenize, Tokens, check_count
from stagemesh_openai.options import TokenId

_PER_EVENT = 4096

Texts = str | list[str | TokenId | list[TokenId]]
"""A text or its tokens, or a list of either."""


def texts_of(given: Texts, param: str) -> list[str | tuple[int, ...]]:
    if isinstance(given, str):
        return [given]
    kinds = set(map(type, given))
    if kinds <= {int}:
        return [tuple(cast(list[int], given))]
    if int in kinds:
        raise RequestError(f"{param} mixes token ids with texts or lists.", param=param)
    check_count("inputs", len(given), param)
    return [
        item if isinstance(item, str) else tuple(item)
        for item in given
        if not isinstance(item, int)
    ]


class _Text(Struct):
    content: str
    model: str | None = None
    add_special: bool | None = None
    parse_special: bool | None = None
    with_pieces: bool | None = None


class _Ids(Struct):
    tokens: tuple[TokenId, ...]
    model: str | None = None


async def tokenize(mesh: Mesh, exchange: Exchange) -> None:
    body = exchange.parse(_Text)
    request = Tokenize(
        model=body.model or None,
        id=exchange.id,
        prompt=body.content,
        add_special=bool(body.add_special),
        parse_special=body.parse_special is not False,
        per_event=_PER_EVENT,
    )
    # Megabytes of text are sent a part at a time, so that the node does other work between them.
    async with mesh.call(request) as events:
        parts = (event async for event in events if isinstance(event, Tokens))
        first = await anext(parts)
        await begin_json(exchange)
        await exchange.send(b'{"tokens":[' + _listed(first, body.with_pieces))
        async for part in parts:
            await exchange.send(b"," + _listed(part, body.with_pieces))
    await exchange.send(b"]}")


async def detokenize(mesh: Mesh, exchange: Exchange) -> None:
    body = exchange.parse(_Ids)
    request = Tokenize(
        model=body.model or None, id=exchange.id, prompt=body.tokens, per_event=_PER_EVENT
    )
    decode = codecs.getincrementaldecoder("utf-8")("replace").decode
    async with mesh.call(request) as events:
        parts = (b"".join(event.pieces) async for event in events if isinstance(event, Tokens))
        first = await anext(parts)
        await begin_json(exchange, filler=b"")  # a space would become part of the text
        await exchange.send(b'{"content":"' + _quoted(decode(first)))
        async for part in parts:
            await exchange.send(_quoted(decode(part)))
    await exchange.send(_quoted(decode(b"", final=True)) + b'"}')


async def begin_json(exchange: Exchange, filler: bytes = b" ") -> None:
    """For one JSON value that is sent a part at a time."""
    await exchange.stream(_cut_short, keep_alive=lambda: filler, content_type="application/json")


def _quoted(text: str) -> bytes:
    return msgspec.json.encode(text)[1:-1]


def _listed(part: Tokens, with_pieces: bool | None) -> bytes:
    pairs = zip(part.tokens, map(_text_or_bytes, part.pieces), strict=True)
    items = (
        [{"id": token, "piece": piece} for token, piece in pairs] if with_pieces else part.tokens
    )
    return msgspec.json.encode(items)[1:-1]


def _cut_short(error: RequestError) -> bytes:
    """The JSON is left open, so that no client takes part of it for the whole."""
    return b"\n" + str(error).encode()


def _text_or_bytes(piece: bytes) -> str | list[int]:
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return list(piece)
