"""/api/embed"""

import math
from collections.abc import Sequence
from typing import Annotated

import anyio
import msgspec
from msgspec import Meta

from stagemesh import Embed, Embedding, Exchange, Mesh, check_count
from stagemesh_ollama.lines import line, nanoseconds_since
from stagemesh_ollama.options import Named


class _Body(Named, kw_only=True):
    input: str | list[str] | None = None
    truncate: bool | None = None
    dimensions: Annotated[int, Meta(ge=0)] | None = None


async def embed(mesh: Mesh, exchange: Exchange) -> None:
    body, start = exchange.parse(_Body), anyio.current_time()
    texts = [body.input] if body.input and isinstance(body.input, str) else list(body.input or ())
    check_count("inputs", len(texts), "input")
    request = Embed(
        model=body.id,
        caller=exchange.caller,
        id=exchange.id,
        keep_alive=body.seconds,
        inputs=tuple(texts),
        truncate=body.truncate is not False,
    )
    vectors: list[bytes] = []
    tokens = 0
    async with mesh.call(request) as events:
        async for event in events:
            if isinstance(event, Embedding):
                vector = _unit(event.vector[: body.dimensions or None])
                vectors.append(b"," * bool(vectors) + msgspec.json.encode(vector))
                tokens += event.tokens
                await anyio.lowlevel.checkpoint()
    fields = {
        "model": body.model or "",
        "total_duration": nanoseconds_since(start),
        "prompt_eval_count": tokens,
    }
    # The whole may be hundreds of megabytes. None is sent earlier, so that a failure has a status.
    await exchange.stream(
        lambda error: line(str(error)), keep_alive=lambda: b" ", content_type="application/json"
    )
    for part in (msgspec.json.encode(fields)[:-1], b',"embeddings":[', *vectors, b"]}"):
        await exchange.send(part)
        await anyio.lowlevel.checkpoint()


def _unit(vector: Sequence[float]) -> list[float]:
    norm = math.hypot(*vector) or 1.0
    return [value / norm for value in vector]
