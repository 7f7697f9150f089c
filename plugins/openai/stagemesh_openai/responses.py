"""/v1/responses. Nothing is stored, so each request carries its whole conversation."""

import time
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from stagemesh import (
    Chat,
    Delta,
    Exchange,
    Finished,
    Mesh,
    Message,
    RequestError,
    Started,
    ToolCall,
)
from stagemesh_openai.conversation import (
    Content,
    Format,
    ToolChoice,
    ToolEntry,
    schema_of,
    text_of,
    tool_fields,
)
from stagemesh_openai.errors import unsupported
from stagemesh_openai.options import Int, Options, refuse_unsupported
from stagemesh_openai.response_events import ResponseEvents

_UNSUPPORTED = {
    "background": False,
    "context_management": None,
    "conversation": None,
    "moderation": None,
    "previous_response_id": "",
    "prompt": None,
}
_ECHOED: dict[str, object] = {
    "instructions": None,
    "max_output_tokens": None,
    "metadata": {},
    "parallel_tool_calls": True,
    "reasoning": None,
    "temperature": 1.0,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
    "top_p": 1.0,
}


class _Item(Struct):
    type: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Content = None
    summary: Content = None
    call_id: str | None = None
    name: str | None = None
    arguments: str | None = None
    output: Content = None

    def message(self, param: str) -> Message:
        match self.type or "message":
            case "message" if self.role and self.content is not None:
                role = "system" if self.role == "developer" else self.role
                return Message(role, text_of(self.content, f"{param}.content"))
            case "reasoning":
                thought = text_of(self.content or self.summary, f"{param}.content")
                return Message("assistant", reasoning=thought)
            case "function_call" if self.name:
                call = ToolCall(self.call_id or "", self.name, self.arguments or "{}")
                return Message("assistant", tool_calls=(call,))
            case "function_call_output":
                output = text_of(self.output, f"{param}.output")
                return Message("tool", output, tool_call_id=self.call_id or "")
            case "message" | "function_call":
                message = f"{param} needs a role and content, or else be a call with a name."
                raise RequestError(message, param=param)
        raise unsupported(param, f"its type is {self.type}")


class _Text(Struct):
    format: Format | None = None


class _Reasoning(Struct):
    effort: str | None = None


class _Body(Options, kw_only=True):
    input: str | list[_Item]
    instructions: str | None = None
    max_output_tokens: Int | None = None
    tools: list[ToolEntry] | None = None
    tool_choice: ToolChoice = None
    parallel_tool_calls: bool | None = None
    text: _Text | None = None
    reasoning: _Reasoning | None = None
    include: list[str] | None = None
    top_logprobs: Int | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    def chat(self) -> Chat:
        messages = [Message("system", self.instructions)] if self.instructions else []
        items = (
            [_Item(role="user", content=self.input)] if isinstance(self.input, str) else self.input
        )
        for index, item in enumerate(items):
            message = item.message(f"input[{index}]")
            if messages and messages[-1].role == message.role in ("system", "assistant"):
                message = _joined(messages.pop(), message)
            messages.append(message)
        effort = self.reasoning and self.reasoning.effort
        kwargs = {"reasoning_effort": effort} if effort else {}
        return Chat(
            messages=tuple(messages),
            schema=schema_of(self.text.format if self.text else None, "text.format"),
            template_kwargs=kwargs | (self.chat_template_kwargs or {}),
            **tool_fields(self.tools, self.tool_choice, self.parallel_tool_calls),
        )


def _joined(first: Message, second: Message) -> Message:
    """Templates expect one message where this API has an item for each part of a turn."""
    return replace(
        first,
        content="\n\n".join(filter(None, (first.content, second.content))),
        reasoning=first.reasoning + second.reasoning,
        tool_calls=first.tool_calls + second.tool_calls,
    )


async def respond(mesh: Mesh, exchange: Exchange) -> None:
    body = exchange.parse(_Body)
    refuse_unsupported(exchange, _UNSUPPORTED)
    scored = body.top_logprobs or "message.output_text.logprobs" in (body.include or ())
    top = (body.top_logprobs or 0) if scored else None
    request = body.generate(exchange, body.chat(), body.max_output_tokens, top)

    given = exchange.parse(dict[str, Any])
    echoed = {
        key: usual if given.get(key) is None else given[key] for key, usual in _ECHOED.items()
    }
    writer = ResponseEvents(exchange.id, {"created_at": int(time.time()), **echoed})
    async with mesh.call(request) as events:
        async for event in events:
            if isinstance(event, Delta):
                writer.add(event)
            elif isinstance(event, Started):
                writer.start(event)
                if body.stream:
                    await exchange.stream(writer.fail)
            elif isinstance(event, Finished):
                writer.finish(event)
            written = writer.take()
            if body.stream:
                await exchange.send(written)
    if not body.stream:
        await exchange.reply(writer.response)
