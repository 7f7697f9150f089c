"""/infill, as llama.cpp's server has it: the code between a prefix and a suffix."""

import re
from typing import Annotated, Any

import anyio
import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from stagemesh import Delta, Exchange, Finished, Infill, Mesh, Started, check_count, sse
from stagemesh_openai.errors import error_body
from stagemesh_openai.options import Options
from stagemesh_openai.unsupported import ONE_CHOICE, WITHOUT_TEMPLATE, refuse

Json = dict[str, Any]
_Path = Annotated[str, Meta(max_length=256)]

_UNSUPPORTED = {**ONE_CHOICE, **WITHOUT_TEMPLATE}


class _File(Struct):
    text: str
    filename: str = "tmp"


class _Body(Options, kw_only=True):
    input_prefix: str
    input_suffix: str
    input_extra: list[_File] | None = None
    prompt: str | None = None
    n_indent: Annotated[int, Meta(ge=0, lt=2**16)] | None = None
    t_max_predict_ms: float | None = None
    response_fields: Annotated[list[_Path], Meta(max_length=256)] | None = None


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


async def fill(mesh: Mesh, exchange: Exchange) -> None:
    body = exchange.parse(_Body)
    refuse(exchange, _UNSUPPORTED)
    check_count("parts", len(body.input_extra or ()), "input_extra")
    files = tuple((file.filename, file.text) for file in body.input_extra or ())
    request = body.generate(exchange, body.input_prefix, None)
    request = replace(request, infill=Infill(body.input_suffix, files, body.prompt or ""))
    # Editors ask for no tokens, to have the prompt in the cache by the time that they need it.
    warming = request.max_tokens == 0
    lines = _Lines(body.n_indent or 0, body.t_max_predict_ms or 0)
    texts: list[str] = []
    result: Json = {"index": 0, "stop": True, "stop_type": "limit", "stopping_word": ""}
    async with mesh.call(replace(request, max_tokens=1) if warming else request) as events:
        async for event in events:
            if isinstance(event, Started):
                result |= {"model": event.model, "tokens_evaluated": event.prompt_tokens}
                if body.stream:
                    await exchange.stream(lambda error: sse(error_body(error)))
            elif isinstance(event, Delta) and not warming:
                texts.append(lines.keep(event.text))
                if body.stream:
                    await exchange.send(sse({"index": 0, "content": texts[-1], "stop": False}))
                if lines.ended:
                    break
            elif isinstance(event, Finished):
                result |= _ending(event)
    result |= {"content": "" if body.stream else "".join(texts), "truncated": False}
    result["has_new_line"] = any("\n" in text for text in texts)
    if body.response_fields:
        result = {path: v for path in body.response_fields if (v := _at(result, path)) is not None}
    await (exchange.send(sse(result)) if body.stream else exchange.reply(result))


def _ending(finished: Finished) -> Json:
    timings = finished.timings
    ended = "word" if finished.stop else "eos"
    return {
        "stop_type": "limit" if finished.reason == "length" else ended,
        "stopping_word": finished.stop or "",
        "tokens_predicted": timings.predicted_n,
        "tokens_cached": timings.cache_n + timings.prompt_n + timings.predicted_n - 1,
        "timings": msgspec.to_builtins(timings),
    }


def _at(value: object, path: str) -> object:
    for key in path.split("/"):
        value = value.get(key) if isinstance(value, dict) else None
    return value
