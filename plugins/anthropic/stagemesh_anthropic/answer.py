"""Answers as Anthropic writes them: content blocks, whole or as a stream of events."""

from collections.abc import Iterator
from typing import Any

import msgspec

from stagemesh import (
    Delta,
    Exchange,
    Finished,
    Generate,
    Mesh,
    RequestError,
    Sampling,
    Started,
    Tokenize,
    Tokens,
    sse,
)
from stagemesh_anthropic.body import Body
from stagemesh_anthropic.signatures import sign

Json = dict[str, Any]

_PER_EVENT = 4096

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_DELTAS = {
    "thinking": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "tool_use": ("input_json_delta", "partial_json"),
}


def error_body(error: RequestError) -> object:
    other = "api_error" if error.status >= 500 else "invalid_request_error"
    cause = {"type": _ERROR_TYPES.get(error.status, other), "message": str(error)}
    return {"type": "error", "error": {**cause, "code": error.code}}


async def count_tokens(mesh: Mesh, exchange: Exchange) -> None:
    body = exchange.parse(Body)
    request = Tokenize(
        model=body.model or None, id=exchange.id, prompt=body.chat(), per_event=_PER_EVENT
    )
    async with mesh.call(request) as events:
        counts = [len(event.tokens) async for event in events if isinstance(event, Tokens)]
    await exchange.reply({"input_tokens": sum(counts)})


async def create(mesh: Mesh, exchange: Exchange) -> None:
    body = exchange.parse(Body)
    request = Generate(
        model=body.model or None,
        caller=exchange.caller,
        id=exchange.id,
        prompt=body.chat(),
        sampling=Sampling(**body.sampling()),
        chosen=frozenset(body.sampling()),
        max_tokens=body.max_tokens,
        stop=tuple(body.stop_sequences or ()),
    )
    writer = _Writer(exchange.id, body.max_tokens, body.shows_thinking)
    if body.stream:
        exchange.will_stream(_last_event)
    async with mesh.call(request) as events:
        async for event in events:
            if isinstance(event, Started):
                written = [*writer.start(event)]
                if body.stream:
                    await exchange.stream(
                        _last_event,
                        keep_alive=lambda: sse({"type": "ping"}, "ping"),
                    )
            elif isinstance(event, Delta):
                written = [*writer.add(event)]
            elif isinstance(event, Finished):
                written = [*writer.finish(event)]
            if body.stream:
                await exchange.send(b"".join(sse(each, each["type"]) for each in written))
    if not body.stream:
        await exchange.reply(writer.whole())


class _Writer:
    def __init__(self, request_id: str, max_tokens: int | None, shows_thinking: bool) -> None:
        self._shows_thinking = shows_thinking
        self._max_tokens = max_tokens
        self._blocks: list[tuple[Json, list[str]]] = []
        """Each as it began, and what has been added to it."""
        self._message: Json = {
            "id": f"msg_{request_id}",
            "type": "message",
            "role": "assistant",
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
        }

    def start(self, started: Started) -> Iterator[Json]:
        usage = {"input_tokens": started.prompt_tokens, "output_tokens": 0}
        self._message |= {"model": started.model, "usage": usage}
        yield {"type": "message_start", "message": self._message}

    def add(self, delta: Delta) -> Iterator[Json]:
        yield from (self._extend(call.arguments) for call in delta.calls if not call.name)
        for kind, text in (("thinking", delta.reasoning), ("text", delta.text)):
            if text:
                if not self._blocks or self._blocks[-1][0]["type"] != kind:
                    unsigned = {"signature": ""} if kind == "thinking" else {}
                    yield from self._begin({"type": kind, kind: "", **unsigned})
                extended = self._extend(text)
                if kind == "text" or self._shows_thinking:
                    yield extended
        for call in delta.calls:
            if call.name:
                block = {"type": "tool_use", "id": call.id, "name": call.name, "input": {}}
                yield from self._begin(block)
                yield self._extend(call.arguments)

    def finish(self, finished: Finished) -> Iterator[Json]:
        timings, reason = finished.timings, _STOP_REASONS[finished.reason]
        if reason == "end_turn" and finished.stop:
            reason = "stop_sequence"
        elif reason == "max_tokens" and timings.predicted_n != self._max_tokens:
            reason = "model_context_window_exceeded"
        ending = {"stop_reason": reason, "stop_sequence": finished.stop}
        usage = {
            "input_tokens": timings.prompt_n,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": timings.cache_n,
            "output_tokens": timings.predicted_n,
        }
        self._message |= {**ending, "usage": usage}
        if not self._blocks and self._max_tokens != 0:  # clients read the first without looking
            yield from self._begin({"type": "text", "text": ""})
        yield from self._end_block()
        yield {"type": "message_delta", "delta": ending, "usage": usage}
        yield {"type": "message_stop"}

    def whole(self) -> Json:
        content = [self._filled(block, "".join(parts)) for block, parts in self._blocks]
        return self._message | {"content": content}

    def _begin(self, block: Json) -> Iterator[Json]:
        yield from self._end_block()
        yield {"type": "content_block_start", "index": len(self._blocks), "content_block": block}
        self._blocks.append((block, []))

    def _extend(self, text: str) -> Json:
        block, parts = self._blocks[-1]
        parts.append(text)
        kind, field = _DELTAS[block["type"]]
        delta = {"type": kind, field: text}
        return {"type": "content_block_delta", "index": len(self._blocks) - 1, "delta": delta}

    def _end_block(self) -> Iterator[Json]:
        if not self._blocks:
            return
        index, (block, parts) = len(self._blocks) - 1, self._blocks[-1]
        if block["type"] == "thinking":
            signature = sign("".join(parts), shown=self._shows_thinking)
            delta = {"type": "signature_delta", "signature": signature}
            yield {"type": "content_block_delta", "index": index, "delta": delta}
        yield {"type": "content_block_stop", "index": index}

    def _filled(self, block: Json, text: str) -> Json:
        if block["type"] == "thinking":
            shown = self._shows_thinking
            return block | {"thinking": text * shown, "signature": sign(text, shown=shown)}
        if block["type"] == "text":
            return block | {"text": text}
        try:
            return block | {"input": msgspec.json.decode(text, type=dict)}
        except msgspec.DecodeError:  # the token limit fell inside the call
            return block


def _last_event(error: RequestError) -> bytes:
    return sse(error_body(error), "error")
