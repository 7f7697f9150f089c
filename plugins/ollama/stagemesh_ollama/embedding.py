"""/api/embed, and the older /api/embeddings"""

import math
from collections.abc import Sequence
from typing import Annotated

import anyio
import msgspec
from msgspec import Meta

from stagemesh import Embed, Embedding, Exchange, Mesh, RequestError
from stagemesh_ollama.lines import line, nanoseconds_since
from stagemesh_ollama.options import Named

_MAX_TEXTS = 50_000
_BATCH = 2048
"""The most that the mesh takes in one call."""
_HELD_BYTES = 256 << 20
"""The reply begins only once it has this much, or all. Until then a failure has its status."""


class _Body(Named, kw_only=True):
    input: str | list[str] | None = None
    truncate: bool | None = None
    dimensions: Annotated[int, Meta(ge=0)] | None = None


class _OneText(Named, kw_only=True):
    prompt: str | None = None


async def embed(mesh: Mesh, exchange: Exchange) -> None:
    body, start = exchange.parse(_Body), anyio.current_time()
    texts = [body.input] if body.input and isinstance(body.input, str) else list(body.input or ())
    if len(texts) > _MAX_TEXTS:
        message = f"The request has {len(texts)} inputs, and the limit is {_MAX_TEXTS}."
        raise RequestError(message, code="limit_exceeded", param="input")
    held, size, count, tokens = [b'{"embeddings":['], 0, 0, 0

    async def flush() -> None:
        await exchange.stream(
            lambda error: line(str(error)), keep_alive=lambda: b" ", content_type="application/json"
        )
        for part in held:
            await exchange.send(part)
            await anyio.lowlevel.checkpoint()
        held.clear()

    for first in range(0, len(texts) or 1, _BATCH):
        # A model may make no token at all of an empty text.
        batch = [text or " " for text in texts[first : first + _BATCH]]
        try:
            async with mesh.call(_request(exchange, body, batch, body.truncate)) as events:
                async for event in events:
                    assert isinstance(event, Embedding)
                    vector = msgspec.json.encode(_unit(event.vector[: body.dimensions or None]))
                    held.append(b"," * bool(count) + vector)
                    size, count, tokens = size + len(vector), count + 1, tokens + event.tokens
                    await anyio.lowlevel.checkpoint()
        except RequestError as error:
            if first and error.param == "input":
                error.args = (f"Counting from input[{first}]: {error}",)
            raise
        if size > _HELD_BYTES:
            await flush()
    fields = {
        "model": body.model or "",
        "total_duration": nanoseconds_since(start),
        "prompt_eval_count": tokens,
    }
    held.append(b"]," + msgspec.json.encode(fields)[1:])
    await flush()


async def embed_one(mesh: Mesh, exchange: Exchange) -> None:
    body, vector = exchange.parse(_OneText), list[float]()
    async with mesh.call(_request(exchange, body, [body.prompt] if body.prompt else [])) as events:
        async for event in events:
            vector += event.vector if isinstance(event, Embedding) else ()
    await exchange.reply({"embedding": vector})


def _request(exchange: Exchange, body: Named, texts: list[str], cut: bool | None = None) -> Embed:
    return Embed(
        model=body.id,
        caller=exchange.caller,
        id=exchange.id,
        keep_alive=body.seconds,
        inputs=tuple(texts),
        truncate=cut is not False,
    )


def _unit(vector: Sequence[float]) -> list[float]:
    norm = math.hypot(*vector) or 1.0
    return [value / norm for value in vector]
