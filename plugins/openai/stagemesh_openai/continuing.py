"""/completion and /infill, as llama.cpp's server has them."""

import re
from collections.abc import Iterator, Sequence
from typing import Annotated

import anyio
from msgspec import Meta, Raw, Struct
from msgspec.structs import asdict, replace

from stagemesh import (
    Delta,
    Exchange,
    Finished,
    Generate,
    Infill,
    Logprob,
    Mesh,
    Reading,
    Started,
    check_count,
    sse,
)
from stagemesh_openai.choices import ChoiceOptions, Json, Start, as_choice
from stagemesh_openai.describing import params_of
from stagemesh_openai.logprobs import encoded, entry
from stagemesh_openai.options import Int
from stagemesh_openai.tokens import Texts, texts_of
from stagemesh_openai.unsupported import WITHOUT_TEMPLATE, as_written, only, refuse

_Path = Annotated[str, Meta(max_length=256)]

_UNSUPPORTED = {**WITHOUT_TEMPLATE, "image_data": only()}


class _Body(ChoiceOptions, kw_only=True):
    n_probs: Int | None = None
    logprobs: Int | None = None
    return_tokens: bool | None = None
    n_indent: Annotated[int, Meta(ge=0, lt=2**16)] | None = None
    t_max_predict_ms: float | None = None
    response_fields: Annotated[list[_Path], Meta(max_length=256)] | None = None

    @property
    def top(self) -> int | None:
        """A token's id comes with its log probability."""
        top = self.logprobs if self.n_probs is None else self.n_probs
        return top or (0 if self.return_tokens else None)


class _Text(_Body, kw_only=True):
    prompt: Texts


class _File(Struct):
    text: str
    filename: str = "tmp"


class _Gap(_Body, kw_only=True):
    input_prefix: str
    input_suffix: str
    input_extra: list[_File] | None = None
    prompt: str | None = None


async def complete(mesh: Mesh, exchange: Exchange) -> None:
    written = await as_written(exchange, _UNSUPPORTED)
    body = exchange.parse(_Text)
    refuse(written, _UNSUPPORTED)
    request = body.generate(exchange, "", body.top)
    prompts = texts_of(body.prompt, "prompt")
    await _answer(mesh, exchange, body, [replace(request, prompt=each) for each in prompts])


async def fill(mesh: Mesh, exchange: Exchange) -> None:
    written = await as_written(exchange, _UNSUPPORTED)
    body = exchange.parse(_Gap)
    refuse(written, _UNSUPPORTED)
    check_count("parts", len(body.input_extra or ()), "input_extra")
    files = tuple((file.filename, file.text) for file in body.input_extra or ())
    request = body.generate(exchange, body.input_prefix, body.top)
    infill = Infill(body.input_suffix, files, body.prompt or "")
    await _answer(mesh, exchange, body, [replace(request, infill=infill)])


async def _answer(mesh: Mesh, exchange: Exchange, body: _Body, asked: Sequence[Generate]) -> None:
    count = body.choices(len(asked))
    requests = [as_choice(request, choice) for request in asked for choice in range(count)]
    choices = [_Choice(exchange, body, request, index) for index, request in enumerate(requests)]
    start = Start(exchange, len(choices), streaming=bool(body.stream))
    async with anyio.create_task_group() as tasks:
        for choice in choices:
            tasks.start_soon(choice.run, mesh, start)
    if not body.stream:
        results = [choice.result() for choice in choices]
        await exchange.reply(results if len(results) > 1 else results[0])


class _Choice:
    def __init__(self, exchange: Exchange, body: _Body, request: Generate, index: int) -> None:
        self._exchange = exchange
        self._body = body
        self._request = replace(request, progress=bool(body.stream and body.return_progress))
        self._index = index
        self._lines = _Lines(body.n_indent or 0, body.t_max_predict_ms or 0)
        self._texts: list[str] = []
        self._tokens: list[int] = []
        self._scores: list[Raw] = []
        self._facts: Json = {"stop_type": "limit", "stopping_word": ""}

    async def run(self, mesh: Mesh, start: Start) -> None:
        async with mesh.call(self._request) as events:
            async for event in events:
                if isinstance(event, Started):
                    self._facts |= {"model": event.model, "tokens_evaluated": event.prompt_tokens}
                    await start.together()
                elif isinstance(event, Reading):
                    await self._send(self._chunk("") | {"prompt_progress": asdict(event)})
                elif isinstance(event, Delta):
                    for text, scored in _by_token(event):
                        await self._add(self._lines.keep(text), scored)
                        if self._lines.ended:
                            break
                elif isinstance(event, Finished):
                    self._facts |= _ending(event)
                if self._lines.ended:
                    break
        if self._body.stream:
            await self._send(self.result())

    def result(self) -> Json:
        """In a stream, all that the chunks have not had."""
        request, text = self._request, "".join(self._texts)
        limit = -1 if request.max_tokens is None else request.max_tokens
        settings = params_of(request.sampling, request.chosen) | {"stop": request.stop}
        result = self._chunk("" if self._body.stream else text, self._tokens, self._scores)
        result |= {"stop": True, "truncated": False, "has_new_line": "\n" in text, **self._facts}
        result["generation_settings"] = settings | {"n_predict": limit, "max_tokens": limit}
        if isinstance(request.prompt, str) and not request.infill:
            result["prompt"] = request.prompt
        if paths := self._body.response_fields:
            return {path: value for path in paths if (value := _at(result, path)) is not None}
        return result

    async def _add(self, text: str, scored: Sequence[Logprob]) -> None:
        self._texts.append(text)
        tokens = [each.token for each in scored]
        scores = [_scores(each) for each in scored if each.top]
        if self._body.stream:
            await self._send(self._chunk(text, tokens, scores))
        else:
            self._tokens += tokens
            self._scores += scores

    def _chunk(self, text: str, tokens: Sequence[int] = (), scores: Sequence[Raw] = ()) -> Json:
        chunk = {"index": self._index, "content": text, "tokens": tokens, "stop": False}
        return chunk | ({"completion_probabilities": scores} if scores else {})

    async def _send(self, chunk: Json) -> None:
        await self._exchange.send(sse(chunk))


def _by_token(delta: Delta) -> Iterator[tuple[str, Sequence[Logprob]]]:
    """Clients take a chunk's text for one token's, and a draft brings several at once."""
    rest = delta.text
    for scored in delta.logprobs[:-1]:
        text = scored.piece.decode(errors="ignore")
        yield text * rest.startswith(text), [scored]
        rest = rest.removeprefix(text)
    yield rest, delta.logprobs[-1:]


def _scores(own: Logprob) -> Raw:
    top = [{"id": each.token, **entry(each)} for each in own.top]
    return encoded({"id": own.token, **entry(own), "top_logprobs": top})


class _Lines:
    """Ends a completion at a line that is indented too little, or that ends after a deadline."""

    def __init__(self, indent: int, milliseconds: float) -> None:
        self._shallow = re.compile(rf"\n[ \t]{{0,{indent - 1}}}(?=[^ \t])") if indent else None
        self._seconds = milliseconds / 1000
        self._first: float | None = None
        self._indentation = ""
        """The last line break and what follows it, while that is only blanks."""
        self.ended = False

    def keep(self, text: str) -> str:
        now, seen = anyio.current_time(), self._indentation + text
        self._first = now if self._first is None else self._first
        ends = []
        if self._shallow and (line := self._shallow.search(seen)):
            ends.append(line.end() - len(self._indentation))
        if 0 < self._seconds < now - self._first and "\n" in text:
            ends.append(text.index("\n") + 1)
        _, newline, last = seen.rpartition("\n")
        self._indentation = newline + last if newline and not last.strip(" \t") else ""
        self.ended = bool(ends)
        return text[: min(ends, default=len(text))]


def _ending(finished: Finished) -> Json:
    timings = finished.timings
    ended = "word" if finished.stop else "eos"
    return {
        "stop_type": "limit" if finished.reason == "length" else ended,
        "stopping_word": finished.stop or "",
        "tokens_predicted": timings.predicted_n,
        "tokens_cached": timings.cache_n + timings.prompt_n + max(timings.predicted_n - 1, 0),
        "timings": asdict(timings),
    }


def _at(value: object, path: str) -> object:
    for key in path.split("/"):
        value = value.get(key) if isinstance(value, dict) else None
    return value
