"""/tokenize and /detokenize, as llama.cpp's server has them, and prompts given as token ids."""

import msgspec
from msgspec import Struct

from stagemesh import Exchange, Mesh, RequestError, Tokenize, Tokens
from stagemesh_openai.options import TokenId

_PER_EVENT = 4096

Texts = str | list[str | TokenId | list[TokenId]]
"""A text or its tokens, or a list of either."""


def texts_of(given: Texts, param: str) -> list[str | tuple[int, ...]]:
    if isinstance(given, str):
        return [given]
    tokens = tuple(item for item in given if isinstance(item, int))
    if len(tokens) == len(given):
        return [tokens]
    if tokens:
        raise RequestError(f"{param} mixes token ids with texts or lists.", param=param)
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
        await exchange.stream(_cut_short, keep_alive=lambda: b" ", content_type="application/json")
        await exchange.send(b'{"tokens":[' + _listed(first, body.with_pieces))
        async for part in parts:
            await exchange.send(b"," + _listed(part, body.with_pieces))
    await exchange.send(b"]}")


async def detokenize(mesh: Mesh, exchange: Exchange) -> None:
    body = exchange.parse(_Ids)
    request = Tokenize(
        model=body.model or None, id=exchange.id, prompt=body.tokens, per_event=_PER_EVENT
    )
    async with mesh.call(request) as events:
        parts = [b"".join(event.pieces) async for event in events if isinstance(event, Tokens)]
    await exchange.reply({"content": b"".join(parts).decode(errors="replace")})


def _listed(part: Tokens, with_pieces: bool | None) -> bytes:
    pairs = zip(part.tokens, map(_text_or_bytes, part.pieces), strict=True)
    items = (
        [{"id": token, "piece": piece} for token, piece in pairs] if with_pieces else part.tokens
    )
    return msgspec.json.encode(items)[1:-1]


def _cut_short(error: RequestError) -> bytes:
    """The JSON is left open, so that no client takes part of the tokens for all of them."""
    return b"\n" + str(error).encode()


def _text_or_bytes(piece: bytes) -> str | list[int]:
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return list(piece)
