"""An `Embed` at its model's head: texts to tokens, packed into jobs, and a vector for each."""

import math
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack

from stagemesh.backend import Purpose
from stagemesh.decoding import packing
from stagemesh.decoding.steps import Job, Step
from stagemesh.errors import RequestError
from stagemesh.requests import Embed, Embedding, Event, Generate, Request, Rerank
from stagemesh.runtime.answering.limits import MAX_TEXT_BYTES
from stagemesh.runtime.models.served import Served

_USES = {
    "generate": "generates text, as on /v1/chat/completions",
    "embed": "is an embedding model, for /v1/embeddings",
    "rerank": "is a reranker, for /v1/rerank",
}
_ASKED = {Generate: "generate text", Embed: "embed", Rerank: "rerank"}
_PURPOSES: dict[type, Purpose] = {Generate: "generate", Embed: "embed", Rerank: "rerank"}
_CHARACTERS_A_TOKEN = 64
"""A text is tokenized only as far as this many for each token of the context, if that fills it."""


def made_for(request: Request) -> Purpose | None:
    """What a model must be made for, to get this request without being named in it."""
    return _PURPOSES.get(type(request))


def check_purpose(request: Request, served: Served) -> None:
    """A model that generates can embed too, if it is named."""
    wanted = made_for(request)
    if wanted not in (None, served.purpose) and (wanted, served.purpose) != ("embed", "generate"):
        asked = _ASKED[type(request)]
        message = f"{served.id} cannot {asked}. It {_USES[served.purpose]}. Name another model."
        raise RequestError(message, code="model_not_supported", param="model")


async def tokens_of(request: Embed, served: Served) -> list[Sequence[int]]:
    """Each input's, none of which is empty or longer than the context."""
    context, ranks = served.context, isinstance(request, Rerank)
    param = "documents" if ranks else "input"
    texts = [given for given in request.inputs if isinstance(given, str)]
    if isinstance(request, Rerank) and len(texts) < len(request.inputs):
        raise RequestError("A document must be text, not token ids.", param=param)

    # What frames every text: the model's marks, and a reranker's query.
    (frame,) = await _encode([""], request, served)
    if isinstance(request, Rerank):
        _check_query(request, frame, context)
    # Megabytes take seconds to tokenize, and their start is enough to tell.
    most = _CHARACTERS_A_TOKEN * context
    encoded = iter(await _encode([text[:most] for text in texts], request, served))

    room = context
    if isinstance(request, Rerank) and request.max_tokens is not None:
        room = min(len(frame) + max(request.max_tokens, 1), context)
    inputs = []
    for index, given in enumerate(request.inputs):
        tokens, how = next(encoded) if isinstance(given, str) else given, ""
        if isinstance(given, str) and len(given) > most:
            if len(tokens) > context:
                how = "at least "
            else:
                (tokens,) = await _encode([given], request, served)
        if not (tokens and (given or ranks)):
            raise RequestError(f"{param}[{index}] is empty.", param=param)
        if len(tokens) > room == context and not request.truncate:
            raise RequestError(
                f"This model's maximum context length is {context} tokens, and {param}[{index}] "
                f"is too long: {how}{len(tokens)} tokens{' with the query' * ranks}. "
                "Shorten it, or have it cut with truncate.",
                code="context_length_exceeded",
                param=param,
            )
        inputs.append(_cut(tokens, frame, room))
    return inputs


def _check_query(request: Rerank, frame: Sequence[int], context: int) -> None:
    if not request.query:
        raise RequestError("query is empty.", param="query")
    if len(frame) >= context:
        raise RequestError(
            f"This model's maximum context length is {context} tokens, and the query's "
            f"{len(frame)} leave no room for a document. Shorten it.",
            code="context_length_exceeded",
            param="query",
        )
    if len(request.query) * len(request.inputs) > MAX_TEXT_BYTES:
        raise RequestError(
            f"The query, once for each document, is over the limit of {MAX_TEXT_BYTES >> 20} MiB.",
            code="limit_exceeded",
            param="query",
        )


async def _encode(texts: list[str], request: Embed, served: Served) -> Sequence[Sequence[int]]:
    query = request.query if isinstance(request, Rerank) else None
    return await served.tokenizer.encode_inputs(texts, query)


def _cut(tokens: Sequence[int], frame: Sequence[int], context: int) -> Sequence[int]:
    """The marks that end every text stay, since a model may pool nothing else."""
    if len(tokens) <= context:
        return tokens
    pairs = zip(reversed(tokens), reversed(frame), strict=False)
    kept = next((n for n, (own, mark) in enumerate(pairs) if own != mark), len(frame))
    return [*tokens[: context - kept], *tokens[len(tokens) - kept :]]


async def embeddings(
    inputs: Sequence[Sequence[int]],
    request: Embed,
    served: Served,
    run: Callable[[Job], AbstractAsyncContextManager[AsyncIterator[Step]]],
    stack: AsyncExitStack,
) -> AsyncGenerator[Event, None]:
    """One job at a time is on `stack`, so that a large request takes turns with others."""
    adapters = await served.adapters.mix(request)
    for pack in packing.windows(inputs, max(served.packs, 1), served.context):
        prompt = [token for tokens in pack for token in tokens]
        whole = served.packs and (len(prompt) <= packing.TOKENS or not served.causal)
        job = Job(
            prompt=prompt,
            max_tokens=0,
            caller=request.caller,
            request=request.id,
            reuse=False,
            embed=True,
            adapters=adapters,
            lengths=[len(tokens) for tokens in pack] if whole else (),
        )
        step = await anext(await stack.enter_async_context(run(job)))
        await stack.aclose()
        size = len(step.embedding) // len(pack)
        for index, tokens in enumerate(pack):
            vector = step.embedding[index * size : (index + 1) * size]
            if isinstance(request, Rerank) and request.bounded and not served.causal:
                vector = [(1 + math.tanh(logit / 2)) / 2 for logit in vector]  # their sigmoids
            norm = 1.0 if isinstance(request, Rerank) else math.hypot(*vector) or 1.0
            yield Embedding(tuple([value / norm for value in vector]), len(tokens), served.id)
