"""/v1/rerank, in the shape that llama.cpp, Jina and Cohere share, and Cohere's /v2/rerank."""

from typing import Annotated

from msgspec import Meta, Struct

from stagemesh import Embedding, Exchange, Mesh, RequestError, Rerank, check_count
from stagemesh_openai import adapters
from stagemesh_openai.embeddings import listing
from stagemesh_openai.errors import unsupported

_COHERES_TOKENS = 4096


class _Document(Struct):
    text: str
    image: object = None


class _Body(Struct):
    query: str
    documents: list[str | _Document]
    model: str | None = None
    top_n: Annotated[int, Meta(ge=1)] | None = None
    return_documents: bool | None = None
    truncate: bool | None = None
    max_tokens_per_doc: Annotated[int, Meta(ge=1, lt=2**31)] | None = None
    max_chunks_per_doc: object = None
    rank_fields: object = None
    lora: adapters.Lora = None
    relevant_spans: object = None


async def rerank(mesh: Mesh, exchange: Exchange) -> None:
    await _answer(mesh, exchange, exchange.parse(_Body), bounded=False)


async def rerank_as_cohere(mesh: Mesh, exchange: Exchange) -> None:
    """Its clients count on long documents being cut, and on scores from 0 to 1."""
    body = exchange.parse(_Body)
    body.truncate = body.truncate is not False
    body.max_tokens_per_doc = body.max_tokens_per_doc or _COHERES_TOKENS
    await _answer(mesh, exchange, body, bounded=True)


async def _answer(mesh: Mesh, exchange: Exchange, body: _Body, *, bounded: bool) -> None:
    texts = _texts(body)
    request = Rerank(
        model=body.model or None,
        caller=exchange.caller,
        id=exchange.id,
        query=body.query,
        lora=adapters.chosen(body.lora),
        inputs=texts,
        truncate=bool(body.truncate),
        max_tokens=body.max_tokens_per_doc,
        bounded=bounded,
    )
    async with mesh.call(request) as events:
        found = [event async for event in events if isinstance(event, Embedding)]
    best = sorted(range(len(found)), key=lambda index: -found[index].vector[0])[: body.top_n]
    results = [
        {"index": index, "relevance_score": found[index].vector[0]}
        | ({"document": {"text": texts[index]}} if body.return_documents else {})
        for index in best
    ]
    tokens = sum(each.tokens for each in found)
    await exchange.reply(listing(found[0].model, tokens) | {"id": exchange.id, "results": results})


def _texts(body: _Body) -> tuple[str, ...]:
    for name in ("max_chunks_per_doc", "rank_fields", "relevant_spans"):
        if getattr(body, name) is not None:
            raise unsupported(name, "a document is one text, which gets one score")
    if not body.documents:
        raise RequestError("documents is empty. Send at least one.", param="documents")
    check_count("inputs", len(body.documents), "documents")
    for index, document in enumerate(body.documents):
        if isinstance(document, _Document) and document.image:
            raise unsupported(f"documents[{index}].image")
    return tuple(each if isinstance(each, str) else each.text for each in body.documents)
