"""/v1/rerank, in the shape that llama.cpp, Jina and Cohere share."""

from typing import Annotated

from msgspec import Meta, Struct

from stagemesh import Embedding, Exchange, Mesh, RequestError, Rerank, check_count
from stagemesh_openai.embeddings import listing
from stagemesh_openai.errors import unsupported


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
    max_tokens_per_doc: object = None
    max_chunks_per_doc: object = None
    rank_fields: object = None


async def rerank(mesh: Mesh, exchange: Exchange) -> None:
    body = exchange.parse(_Body)
    texts = _texts(body)
    request = Rerank(
        model=body.model or None,
        caller=exchange.caller,
        id=exchange.id,
        query=body.query,
        inputs=texts,
        truncate=bool(body.truncate),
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
    await exchange.reply(listing(found[0].model, tokens) | {"results": results})


def _texts(body: _Body) -> tuple[str, ...]:
    for name in ("max_tokens_per_doc", "max_chunks_per_doc", "rank_fields"):
        if getattr(body, name) is not None:
            raise unsupported(name, "a document is one text, which truncate cuts to the context")
    if not body.documents:
        raise RequestError("documents is empty. Send at least one.", param="documents")
    check_count("inputs", len(body.documents), "documents")
    for index, document in enumerate(body.documents):
        if isinstance(document, _Document) and document.image:
            raise unsupported(f"documents[{index}].image")
    return tuple(each if isinstance(each, str) else each.text for each in body.documents)
