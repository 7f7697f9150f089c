"""Answers as Ollama writes them: one JSON object, or a stream with one on each line."""

from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

import anyio
import msgspec

from stagemesh import (
    CallDelta,
    Delta,
    Exchange,
    Finished,
    Generate,
    Logprob,
    Mesh,
    RequestError,
    Started,
)

_LINES = "application/x-ndjson"

Json = dict[str, Any]
Shape = Callable[[str, str, list[Json]], Json]
"""Writes text, reasoning and calls in a route's own fields."""


def error_body(error: RequestError) -> object:
    return {"error": str(error)}


def line(value: object) -> bytes:
    return msgspec.json.encode(value) + b"\n"


def heading(model: str) -> Json:
    return {"model": model, "created_at": datetime.now(UTC), "done": False}


def nanoseconds_since(start: float) -> int:
    return int((anyio.current_time() - start) * 1e9)


def _last_line(error: RequestError) -> bytes:
    return line(error_body(error))


async def open_stream(exchange: Exchange, filler: Callable[[], Json]) -> None:
    await exchange.stream(_last_line, keep_alive=lambda: line(filler()), content_type=_LINES)


async def answer(
    mesh: Mesh, exchange: Exchange, request: Generate, shape: Shape, *, model: str, stream: bool
) -> None:
    start, deltas = anyio.current_time(), []
    unsent: list[msgspec.Raw] = []
    """Scores, each encoded as it comes, so that a long answer's reply has only to copy them."""

    def part(deltas: list[Delta], calls: list[Json]) -> Json:
        text, thought = "".join(d.text for d in deltas), "".join(d.reasoning for d in deltas)
        scores, unsent[:] = unsent[:], []
        return (
            heading(model) | shape(text, thought, calls) | ({"logprobs": scores} if scores else {})
        )

    if stream:
        exchange.will_stream(_last_line, keep_alive=lambda: line(part([], [])), content_type=_LINES)
    async with mesh.call(request) as events:
        async for event in events:
            if isinstance(event, Started):
                model, waited = model or event.model, nanoseconds_since(start)
                if stream:
                    await open_stream(exchange, lambda: part([], []))
            elif isinstance(event, Delta):
                deltas.append(msgspec.structs.replace(event, logprobs=()))
                unsent += (msgspec.Raw(msgspec.json.encode(_scored(e))) for e in event.logprobs)
                if stream and (event.text or event.reasoning or event.logprobs):
                    await exchange.send(line(part([event], [])))
            elif isinstance(event, Finished):
                ending = _ending(event)
    ending |= {"total_duration": nanoseconds_since(start), "load_duration": waited}
    calls = _whole_calls(deltas)
    if stream:
        await exchange.send(line(part([], calls)) * bool(calls) + line(part([], []) | ending))
    else:
        await exchange.reply(part(deltas, calls) | ending)


def _whole_calls(deltas: list[Delta]) -> list[Json]:
    """This API has no form for part of a call, so one that the token limit cut off is left out."""
    parts: dict[int, list[CallDelta]] = {}
    for call in (call for delta in deltas for call in delta.calls):
        parts.setdefault(call.index, []).append(call)
    calls = []
    for index, (first, *rest) in parts.items():
        with suppress(msgspec.DecodeError):
            text = "".join(each.arguments for each in (first, *rest))
            function = {"index": index, "name": first.name, "arguments": msgspec.json.decode(text)}
            calls.append({"id": first.id, "function": function})
    return calls


def _ending(finished: Finished) -> Json:
    timings = finished.timings
    more = {"context": finished.context, "dropped_messages": finished.dropped_messages}
    return {
        "done": True,
        "done_reason": "length" if finished.reason == "length" else "stop",
        "prompt_eval_count": timings.prompt_n + timings.cache_n,
        "prompt_eval_cached_count": timings.cache_n,
        "prompt_eval_duration": int(timings.prompt_ms * 1e6),
        "eval_count": timings.predicted_n,
        "eval_duration": int(timings.predicted_ms * 1e6),
    } | {key: value for key, value in more.items() if value}


def _scored(own: Logprob) -> Json:
    entry = {
        "token": own.piece.decode(errors="backslashreplace"),
        "logprob": max(own.logprob, -9999.0),  # JSON has no infinity
        "bytes": list(own.piece),
    }
    return entry | ({"top_logprobs": [*map(_scored, own.top)]} if own.top else {})
