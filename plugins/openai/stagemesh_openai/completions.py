"""/v1/completions"""

from collections import Counter
from collections.abc import Sequence

from msgspec.structs import replace

from stagemesh import Delta, Exchange, Finished, Infill, Mesh
from stagemesh_openai.choices import ChoiceOptions, Completion, Json
from stagemesh_openai.errors import unsupported
from stagemesh_openai.logprobs import score, spelling
from stagemesh_openai.options import Int, refuse_unsupported
from stagemesh_openai.tokens import Texts, texts_of


class _Body(ChoiceOptions, kw_only=True):
    prompt: Texts
    max_tokens: Int | None = 16
    logprobs: Int | None = None
    echo: bool | None = None
    suffix: str | None = None


async def complete(mesh: Mesh, exchange: Exchange) -> None:
    body = exchange.parse(_Body)
    refuse_unsupported(exchange, {"best_of": body.n or 1})
    prompts = texts_of(body.prompt, "prompt")
    choices = [(prompt, choice) for prompt in prompts for choice in body.choices(len(prompts))]
    echoes = [prompt if body.echo and isinstance(prompt, str) else "" for prompt, _ in choices]
    if body.echo and (body.logprobs is not None or not isinstance(prompts[0], str)):
        raise unsupported("echo", "it works only with a text prompt and no logprobs")
    infill = Infill(body.suffix) if body.suffix else None
    requests = [
        replace(
            body.generate(exchange, prompt, body.max_tokens, body.logprobs, choice), infill=infill
        )
        for prompt, choice in choices
    ]
    await Completion(exchange, body, _Shape(echoes, body.logprobs is not None)).run(mesh, requests)


class _Shape:
    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"

    def __init__(self, echoes: Sequence[str], scored: bool) -> None:
        self._echoes = echoes
        self._scored = scored
        self._offsets = Counter[int]()

    def opening(self, index: int) -> Json | None:
        return self._choice(index, self._echoes[index], []) if self._echoes[index] else None

    def chunk(self, index: int, delta: Delta) -> Json:
        return self._choice(index, delta.text, [delta])

    def closing(self, index: int, finished: Finished) -> Json:
        return self._choice(index, "", [], finished.reason)

    def whole(self, index: int, deltas: Sequence[Delta], finished: Finished) -> Json:
        text = self._echoes[index] + "".join(delta.text for delta in deltas)
        return self._choice(index, text, deltas, finished.reason)

    def _choice(
        self, index: int, text: str, deltas: Sequence[Delta], reason: str | None = None
    ) -> Json:
        logprobs = self._logprobs(index, deltas) if self._scored else None
        return {"index": index, "text": text, "logprobs": logprobs, "finish_reason": reason}

    def _logprobs(self, index: int, deltas: Sequence[Delta]) -> Json:
        scored = [each for delta in deltas for each in delta.logprobs]
        offsets = []
        for each in scored:
            offsets.append(self._offsets[index])
            self._offsets[index] += sum(byte & 0xC0 != 0x80 for byte in each.piece)  # characters
        return {
            "tokens": [spelling(each) for each in scored],
            "token_logprobs": [score(each) for each in scored],
            "top_logprobs": [{spelling(top): score(top) for top in each.top} for each in scored],
            "text_offset": offsets,
        }
