"""/api/embed"""

import math
from collections.abc import Sequence
from typing import Annotated

import anyio
from msgspec import Meta
from msgspec.structs import replace

from stagemesh import Embed, Embedding, Exchange, Mesh, RequestError, Tokenize, Tokens
from stagemesh_ollama.lines import nanoseconds_since
from stagemesh_ollama.models import find
from stagemesh_ollama.options import Named


class _Body(Named, kw_only=True):
    input: str | list[str] | None = None
    truncate: bool | None = None
    dimensions: Annotated[int, Meta(ge=0)] | None = None


async def embed(mesh: Mesh, exchange: Exchange) -> None:
    body, start = exchange.parse(_Body), anyio.current_time()
    texts = [body.input] if body.input and isinstance(body.input, str) else list(body.input or ())
    request = Embed(
        model=body.id,
        caller=exchange.caller,
        id=exchange.id,
        keep_alive=body.seconds,
        inputs=tuple(texts),
    )
    try:
        found = await _run(mesh, request)
    except RequestError as error:
        if error.code != "context_length_exceeded" or body.truncate is False:
            raise
        cut = [await _fitting(mesh, request, text) for text in texts]
        found = await _run(mesh, replace(request, inputs=tuple(cut)))
    await exchange.reply(
        {
            "model": body.model or "",
            "embeddings": [_unit(each.vector[: body.dimensions or None]) for each in found],
            "total_duration": nanoseconds_since(start),
            "prompt_eval_count": sum(each.tokens for each in found),
        }
    )


async def _run(mesh: Mesh, request: Embed) -> list[Embedding]:
    async with mesh.call(request) as events:
        return [event async for event in events if isinstance(event, Embedding)]


async def _fitting(mesh: Mesh, request: Embed, text: str) -> tuple[int, ...]:
    """As many of the text's tokens as the context holds."""
    asked = Tokenize(
        model=request.model, id=request.id, prompt=text, add_special=True, parse_special=False
    )
    async with mesh.call(asked) as events:
        (found,) = [event async for event in events if isinstance(event, Tokens)]
    return found.tokens[: find(mesh, request.model).ctx_size]


def _unit(vector: Sequence[float]) -> list[float]:
    norm = math.hypot(*vector) or 1.0
    return [value / norm for value in vector]
