"""/v1/chat/completions"""

from collections.abc import Sequence
from typing import Any, Literal

import anyio.lowlevel
import msgspec
from msgspec import Raw, Struct

from stagemesh import (
    CallDelta,
    Chat,
    Delta,
    Exchange,
    Finished,
    Mesh,
    Message,
    RequestError,
    ToolCall,
    check_count,
)
from stagemesh_openai import free_form, logprobs
from stagemesh_openai.choices import ChoiceOptions, Completion, Json, as_choice
from stagemesh_openai.conversation import (
    Content,
    Format,
    Verbosity,
    asked_at,
    count_parts,
    is_strict,
    left_out,
    parts_of,
    schema_of,
    with_style,
)
from stagemesh_openai.options import Int
from stagemesh_openai.tools import NamedChoice, Toolbox, ToolChoice, ToolEntry
from stagemesh_openai.unsupported import ON_OPENAIS_ROUTES, as_written, only, refuse

_UNSUPPORTED = {
    "audio": only(),
    "modalities": only(["text"]),
    "moderation": only(),
    "web_search_options": only(),
    "echo": only(False),
    **ON_OPENAIS_ROUTES,
}
_CONTINUE, _BEGIN = "continue_final_message", "add_generation_prompt"


class _Invocation(Struct):
    name: str
    arguments: str | dict[str, Any] | None = None
    input: str | None = None

    def text(self) -> str:
        if self.input is not None:
            return free_form.arguments(self.input)
        arguments = self.arguments or "{}"
        return arguments if isinstance(arguments, str) else msgspec.json.encode(arguments).decode()


class _Call(Struct):
    function: _Invocation | None = None
    custom: _Invocation | None = None
    id: str | None = None

    def call(self, param: str) -> ToolCall:
        if (given := self.function or self.custom) is None:
            raise RequestError(f"{param} has no function.", param=f"{param}.function")
        return ToolCall(self.id or "", given.name, given.text())


class _Message(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Content = None
    name: str | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: Any = None
    """As vLLM and OpenRouter name it."""
    tool_calls: list[_Call] | None = None
    tool_call_id: str | None = None
    function_call: _Invocation | None = None
    audio: Any = None

    def message(self, param: str, *, asked: bool) -> Message:
        if self.content is None and self.role in ("system", "developer", "user"):
            raise RequestError(f"{param} has no content.", param=f"{param}.content")
        calls = [_Call(self.function_call)] if self.function_call else self.tool_calls or ()
        parts = parts_of(self.content, f"{param}.content", asked=asked)
        message = Message(
            "system"
            if self.role == "developer"
            else "tool"
            if self.role == "function"
            else self.role,
            self.refusal or ("" if self.audio is None else left_out("audio")),
            self.reasoning_content or (self.reasoning if isinstance(self.reasoning, str) else ""),
            tuple(call.call(f"{param}.tool_calls[{i}]") for i, call in enumerate(calls)),
            self.tool_call_id or "",
            self.name or "",
        )
        return message.holding(parts) if any(parts) else message


class _Body(ChoiceOptions, kw_only=True):
    messages: list[_Message]
    logprobs: bool | None = None
    top_logprobs: Int | None = None
    tools: list[ToolEntry] | None = None
    tool_choice: ToolChoice = None
    parallel_tool_calls: bool | None = None
    functions: list[ToolEntry] | None = None
    function_call: Literal["auto", "none"] | NamedChoice | None = None
    response_format: Format | None = None
    reasoning_effort: str | None = None
    verbosity: Verbosity = None
    chat_template_kwargs: dict[str, Any] | None = None

    def chat(self, toolbox: Toolbox) -> Chat:
        check_count("messages", len(self.messages), "messages")
        parts = sum(count_parts(each.content, each.tool_calls) for each in self.messages)
        check_count("parts", parts, "messages")
        if self.functions:
            tools = toolbox.fields(self.function_call, parallel=False)
        else:
            tools = toolbox.fields(self.tool_choice, self.parallel_tool_calls)
        effort = {"reasoning_effort": self.reasoning_effort} if self.reasoning_effort else {}
        asked = asked_at([each.role for each in self.messages])
        messages = [
            each.message(f"messages[{index}]", asked=index == asked)
            for index, each in enumerate(self.messages)
        ]
        return Chat(
            messages=with_style(messages, self.response_format, self.verbosity),
            schema=schema_of(self.response_format, "response_format"),
            strict=is_strict(self.response_format),
            template_kwargs=effort | (self.chat_template_kwargs or {}),
            **tools,
        )


async def read(exchange: Exchange) -> tuple[_Body, Toolbox, Chat]:
    written = await as_written(exchange, (*_UNSUPPORTED, _CONTINUE, _BEGIN))
    body = exchange.parse(_Body)
    continued = bool(body.messages) and body.messages[-1].role == "assistant"
    refuse(written, _UNSUPPORTED | {_CONTINUE: only(continued), _BEGIN: only(not continued)})
    if body.functions and body.tools:
        raise RequestError("Send tools or functions, but not both.", param="functions")
    toolbox = Toolbox(body.functions or body.tools)
    return body, toolbox, body.chat(toolbox)


async def complete(mesh: Mesh, exchange: Exchange) -> None:
    body, toolbox, chat = await read(exchange)
    if body.top_logprobs and not body.logprobs:
        raise RequestError("top_logprobs needs logprobs to be true.", param="top_logprobs")
    top = (body.top_logprobs or 0) if body.logprobs else None
    request = body.generate(exchange, chat, top)
    requests = [as_choice(request, choice) for choice in range(body.choices())]
    await Completion(exchange, body, _Shape(body, toolbox)).run(mesh, requests)


class _Shape:
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, body: _Body, toolbox: Toolbox) -> None:
        self._toolbox = toolbox
        self._inputs: dict[tuple[int, int], free_form.InputReader] = {}
        """For each call of a custom tool, by its choice and its index."""
        self._scored = body.logprobs
        self._old_calls = bool(body.functions)
        """Who sends the deprecated `functions` expects `function_call` back."""

    def opening(self, index: int) -> Json:
        return _choice(index, delta={"role": "assistant", "content": ""})

    def chunk(self, index: int, delta: Delta) -> Json:
        fields: Json = {"content": delta.text} if delta.text else {}
        if delta.reasoning:
            fields["reasoning_content"] = delta.reasoning
        if delta.calls:
            calls = [{"index": call.index, **self._call(index, call)} for call in delta.calls]
            fields |= self._calls(calls)
        drafted = {"drafted": delta.drafted} if delta.drafted else {}
        scores = self._logprobs(logprobs.entries(delta.logprobs))
        return _choice(index, delta=fields, logprobs=scores, **drafted)

    def closing(self, index: int, finished: Finished) -> Json:
        return _choice(index, delta={}, finish_reason=self._reason(finished))

    async def whole(self, index: int, deltas: Sequence[Delta], finished: Finished) -> Json:
        text = "".join(delta.text for delta in deltas)
        message: Json = {"role": "assistant", "content": text, "refusal": None}
        if reasoning := "".join(delta.reasoning for delta in deltas):
            message["reasoning_content"] = reasoning
        parts: dict[int, list[CallDelta]] = {}
        scores: list[Raw] = []
        for delta in deltas:
            if delta.logprobs:
                scores += logprobs.entries(delta.logprobs)
                await anyio.lowlevel.checkpoint()
            for call in delta.calls:
                parts.setdefault(call.index, []).append(call)
        if parts:
            calls = [self._call(index, *of_one_call) for of_one_call in parts.values()]
            message |= {"content": text or None, **self._calls(calls)}
        reason = self._reason(finished)
        return _choice(
            index, message=message, logprobs=self._logprobs(scores), finish_reason=reason
        )

    def _call(self, choice: int, first: CallDelta, *rest: CallDelta) -> Json:
        arguments = "".join(part.arguments for part in (first, *rest))
        if first.name and self._toolbox.origin_of(first.name).kind == "custom":
            self._inputs[choice, first.index] = free_form.InputReader()
        if reader := self._inputs.get((choice, first.index)):
            kind, fields = "custom", {"input": reader.read(arguments)}
        else:
            kind, fields = "function", {"arguments": arguments}
        if not first.name:
            return {kind: fields}
        return {"id": first.id, "type": kind, kind: {"name": first.name, **fields}}

    def _calls(self, calls: list[Json]) -> Json:
        return {"function_call": calls[0]["function"]} if self._old_calls else {"tool_calls": calls}

    def _reason(self, finished: Finished) -> str:
        called = finished.reason == "tool_calls"
        return "function_call" if called and self._old_calls else finished.reason

    def _logprobs(self, scores: list[Raw]) -> Json | None:
        return {"content": scores, "refusal": None} if self._scored else None


def _choice(index: int, **fields: object) -> Json:
    return {"index": index, "logprobs": None, "finish_reason": None, **fields}
