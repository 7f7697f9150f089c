"""/v1/embeddings"""

import math
import struct
from collections.abc import Sequence
from typing import Annotated, Literal

from msgspec import Meta, Struct

from stagemesh import Embed, Embedding, Exchange, Mesh
from stagemesh_openai.errors import unsupported
from stagemesh_openai.tokens import Texts, texts_of


class _Body(Struct):
    input: Texts
    model: str | None = None
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Annotated[int, Meta(ge=1)] | None = None
    truncate: bool | None = None


async def embed(mesh: Mesh, exchange: Exchange) -> None:
    body = exchange.parse(_Body)
    request = Embed(
        model=body.model or None,
        caller=exchange.caller,
        id=exchange.id,
        inputs=tuple(texts_of(body.input, "input")),
        truncate=bool(body.truncate),
    )
    data: list[object] = []
    tokens = 0
    async with mesh.call(request) as events:
        async for event in events:
            if isinstance(event, Embedding):
                vector = _shortened(event.vector, body.dimensions or len(event.vector))
                # Bytes are encoded as base64.
                packed = body.encoding_format == "base64"
                value = struct.pack(f"<{len(vector)}f", *vector) if packed else vector
                data.append({"object": "embedding", "index": len(data), "embedding": value})
                tokens += event.tokens
    await exchange.reply(listing(mesh, body.model, tokens) | {"data": data})


def listing(mesh: Mesh, model: str | None, tokens: int, ranks: bool = False) -> dict[str, object]:
    """What an answer has beside its list."""
    able = (each.id for each in mesh.status().models if (each.purpose == "rerank") == ranks)
    model = model or next(able, "")
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return {"object": "list", "model": model, "usage": usage}


def _shortened(vector: Sequence[float], size: int) -> Sequence[float]:
    if size > len(vector):
        raise unsupported("dimensions", f"this model's vectors have only {len(vector)}")
    if size == len(vector):
        return vector
    norm = math.hypot(*vector[:size]) or 1.0
    return [value / norm for value in vector[:size]]
