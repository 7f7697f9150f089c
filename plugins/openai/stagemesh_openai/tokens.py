"""/tokenize and /detokenize, as llama.cpp's server has them, and prompts given as token ids."""

from msgspec import Struct

from stagemesh import Exchange, Mesh, RequestError, Tokenize, Tokens
from stagemesh_openai.options import TokenId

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
    )
    found = await _run(mesh, request)
    if body.with_pieces:
        pairs = zip(found.tokens, map(_text_or_bytes, found.pieces), strict=True)
        await exchange.reply({"tokens": [{"id": token, "piece": piece} for token, piece in pairs]})
    else:
        await exchange.reply({"tokens": found.tokens})


async def detokenize(mesh: Mesh, exchange: Exchange) -> None:
    body = exchange.parse(_Ids)
    found = await _run(mesh, Tokenize(model=body.model or None, id=exchange.id, prompt=body.tokens))
    await exchange.reply({"content": b"".join(found.pieces).decode(errors="replace")})


async def _run(mesh: Mesh, request: Tokenize) -> Tokens:
    async with mesh.call(request) as events:
        (found,) = [event async for event in events if isinstance(event, Tokens)]
    return found


def _text_or_bytes(piece: bytes) -> str | list[int]:
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return list(piece)
