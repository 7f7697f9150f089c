"""/v1/embeddings"""

import struct
from typing import Literal

from msgspec import Struct

from stagemesh import Embed, Embedding, Exchange, Mesh
from stagemesh_openai.errors import unsupported
from stagemesh_openai.tokens import Texts, texts_of


class _Body(Struct):
    input: Texts
    model: str | None = None
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: int | None = None


async def embed(mesh: Mesh, exchange: Exchange) -> None:
    body = exchange.parse(_Body)
    inputs = tuple(texts_of(body.input, "input"))
    request = Embed(model=body.model or None, caller=exchange.caller, id=exchange.id, inputs=inputs)
    data: list[object] = []
    tokens = 0
    async with mesh.call(request) as events:
        async for event in events:
            if isinstance(event, Embedding):
                vector = event.vector
                if body.dimensions not in (None, len(vector)):
                    raise unsupported("dimensions", f"this model's vectors have {len(vector)}")
                # Bytes are encoded as base64.
                packed = body.encoding_format == "base64"
                value = struct.pack(f"<{len(vector)}f", *vector) if packed else vector
                data.append({"object": "embedding", "index": len(data), "embedding": value})
                tokens += event.tokens
    model = body.model or next((model.id for model in mesh.status().models), "")
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    await exchange.reply({"object": "list", "data": data, "model": model, "usage": usage})
