"""/v1/completions"""

from collections import Counter
from collections.abc import Sequence

import anyio.lowlevel
from msgspec.structs import replace

from stagemesh import Delta, Exchange, Finished, Infill, Mesh
from stagemesh_openai.choices import ChoiceOptions, Completion, Json, as_choice
from stagemesh_openai.errors import unsupported
from stagemesh_openai.logprobs import encoded, score, spelling
from stagemesh_openai.options import Int
from stagemesh_openai.tokens import Texts, texts_of
from stagemesh_openai.unsupported import (
    ON_OPENAIS_ROUTES,
    WITHOUT_TEMPLATE,
    as_written,
    only,
    refuse,
)

_UNSUPPORTED = {**ON_OPENAIS_ROUTES, **WITHOUT_TEMPLATE}


class _Body(ChoiceOptions, kw_only=True):
    prompt: Texts
    max_tokens: Int | None = 16
    logprobs: Int | None = None
    echo: bool | None = None
    suffix: str | None = None


async def complete(mesh: Mesh, exchange: Exchange) -> None:
    written = await as_written(exchange, (*_UNSUPPORTED, "best_of"))
    body = exchange.parse(_Body)
    refuse(written, _UNSUPPORTED | {"best_of": only(body.choices())})
    prompts = texts_of(body.prompt, "prompt")
    count = body.choices(len(prompts))
    choices = [(prompt, choice) for prompt in prompts for choice in range(count)]
    echoes = [prompt if body.echo and isinstance(prompt, str) else "" for prompt, _ in choices]
    if body.echo and (body.logprobs is not None or not isinstance(prompts[0], str)):
        raise unsupported("echo", "it works only with a text prompt and no logprobs")
    infill = Infill(body.suffix) if body.suffix else None
    request = replace(body.generate(exchange, "", body.logprobs), infill=infill)
    requests = [as_choice(replace(request, prompt=prompt), choice) for prompt, choice in choices]
    await Completion(exchange, body, _Shape(echoes, body.logprobs is not None)).run(mesh, requests)


class _Shape:
    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"

    def __init__(self, echoes: Sequence[str], scored: bool) -> None:
        self._echoes = echoes
        self._scored = scored
        self._offsets = Counter[int]()

    def opening(self, index: int) -> Json | None:
        return self.chunk(index, Delta(text=self._echoes[index])) if self._echoes[index] else None

    def chunk(self, index: int, delta: Delta) -> Json:
        choice = self._choice(index, delta.text, None)
        self._score(choice, delta)
        return choice

    def closing(self, index: int, finished: Finished) -> Json:
        return self._choice(index, "", finished.reason)

    async def whole(self, index: int, deltas: Sequence[Delta], finished: Finished) -> Json:
        text = self._echoes[index] + "".join(delta.text for delta in deltas)
        choice = self._choice(index, text, finished.reason)
        for delta in deltas if self._scored else ():
            self._score(choice, delta)
            await anyio.lowlevel.checkpoint()
        return choice

    def _choice(self, index: int, text: str, reason: str | None) -> Json:
        columns = "tokens", "token_logprobs", "top_logprobs", "text_offset"
        logprobs: Json | None = {name: [] for name in columns} if self._scored else None
        return {"index": index, "text": text, "logprobs": logprobs, "finish_reason": reason}

    def _score(self, choice: Json, delta: Delta) -> None:
        index, columns = choice["index"], choice["logprobs"]
        for each in delta.logprobs:
            columns["tokens"].append(spelling(each))
            columns["token_logprobs"].append(score(each))
            columns["top_logprobs"].append(encoded({spelling(t): score(t) for t in each.top}))
            columns["text_offset"].append(self._offsets[index])
            self._offsets[index] += sum(byte & 0xC0 != 0x80 for byte in each.piece)  # characters
