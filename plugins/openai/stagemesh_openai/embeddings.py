"""/v1/embeddings"""

import math
import struct
from collections.abc import Sequence
from typing import Annotated, Literal

import anyio.lowlevel
import msgspec
from msgspec import Meta, Struct

from stagemesh import Embed, Embedding, Exchange, Mesh, RequestError
from stagemesh_openai import adapters
from stagemesh_openai.errors import unsupported
from stagemesh_openai.tokens import Texts, begin_json, texts_of

_FOREIGN_IDS = (
    "input holds token ids, which may be another tokenizer's, so send text. LangChain's "
    "OpenAIEmbeddings sends OpenAI's ids unless it has check_embedding_ctx_length=False. "
    "If they are this model's own, set model_token_ids to true."
)


class _Body(Struct):
    input: Texts
    model: str | None = None
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Annotated[int, Meta(ge=1)] | None = None
    truncate: bool | None = None
    model_token_ids: bool | None = None
    embd_normalize: int | None = None
    lora: adapters.Lora = None


async def embed(mesh: Mesh, exchange: Exchange) -> None:
    body = exchange.parse(_Body)
    inputs = texts_of(body.input, "input")
    if not body.model_token_ids and any(each and not isinstance(each, str) for each in inputs):
        raise RequestError(_FOREIGN_IDS, param="input")
    if body.embd_normalize not in (None, 2):
        raise unsupported("embd_normalize", "vectors always have a Euclidean length of 1")
    request = Embed(
        model=body.model or None,
        caller=exchange.caller,
        id=exchange.id,
        inputs=tuple(inputs),
        lora=adapters.chosen(body.lora),
        truncate=bool(body.truncate),
    )
    data: list[bytes] = []
    model, tokens = "", 0
    async with mesh.call(request) as events:
        async for event in events:
            if isinstance(event, Embedding):
                vector = _shortened(event.vector, body.dimensions or len(event.vector))
                # Bytes are encoded as base64.
                packed = body.encoding_format == "base64"
                value = struct.pack(f"<{len(vector)}f", *vector) if packed else vector
                item = {"object": "embedding", "index": len(data), "embedding": value}
                data.append(b"," * bool(data) + msgspec.json.encode(item))
                model, tokens = event.model, tokens + event.tokens
                await anyio.lowlevel.checkpoint()
    # The whole may be hundreds of megabytes. None is sent earlier, so that a failure has a status.
    await begin_json(exchange)
    await exchange.send(msgspec.json.encode(listing(model, tokens))[:-1] + b',"data":[')
    for part in data:
        await exchange.send(part)
        await anyio.lowlevel.checkpoint()
    await exchange.send(b"]}")


def listing(model: str, tokens: int) -> dict[str, object]:
    """What an answer has beside its list."""
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return {"object": "list", "model": model, "usage": usage}


def _shortened(vector: Sequence[float], size: int) -> Sequence[float]:
    if size > len(vector):
        raise unsupported("dimensions", f"this model's vectors have only {len(vector)}")
    if size == len(vector):
        return vector
    norm = math.hypot(*vector[:size]) or 1.0
    return [value / norm for value in vector[:size]]
