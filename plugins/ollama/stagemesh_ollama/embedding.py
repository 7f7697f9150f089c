"""/api/embed"""

import math
from collections.abc import Sequence
from typing import Annotated

import anyio
from msgspec import Meta

from stagemesh import Embed, Embedding, Exchange, Mesh
from stagemesh_ollama.lines import nanoseconds_since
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
        truncate=body.truncate is not False,
    )
    async with mesh.call(request) as events:
        found = [event async for event in events if isinstance(event, Embedding)]
    await exchange.reply(
        {
            "model": body.model or "",
            "embeddings": [_unit(each.vector[: body.dimensions or None]) for each in found],
            "total_duration": nanoseconds_since(start),
            "prompt_eval_count": sum(each.tokens for each in found),
        }
    )


def _unit(vector: Sequence[float]) -> list[float]:
    norm = math.hypot(*vector) or 1.0
    return [value / norm for value in vector]
