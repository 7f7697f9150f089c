"""The body of a request to /v1/messages, and the `Chat` that it means."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from stagemesh import Chat, Message, RequestError, Sampling, Tool, ToolCall

_BILLING_NOTE = "x-anthropic-billing-header:"
"""Starts a system block that changes with each request, and would defeat the prefix cache."""


def _unsupported(param: str, why: str) -> RequestError:
    message = f"{param} is not supported: {why}."
    return RequestError(message, code="unsupported_parameter", param=param)


class _Source(Struct):
    type: str
    data: str | None = None
    content: "str | list[_Block] | None" = None


class _Block(Struct):
    type: str
    text: str | None = None
    thinking: str | None = None
    id: str | None = None
    name: str | None = None
    input: dict[str, Any] | None = None
    tool_use_id: str | None = None
    tool_name: str | None = None
    content: "str | list[_Block] | None" = None
    is_error: bool | None = None
    title: str | None = None
    source: str | _Source | None = None

    def as_text(self, param: str) -> str:
        match self.type, self.source:
            case "text", _ if self.text is not None:
                return self.text
            case "tool_reference", _ if self.tool_name:
                return f"The tool {self.tool_name} is available."
            case "text", _:
                raise RequestError(f"{param} has no text.", param=param)
            case "document", _Source(type="text" | "content") as source:
                parts = self.title, source.data or _text_of(source.content, f"{param}.source")
            case "search_result", _:
                parts = self.title, _text_of(self.content, f"{param}.content")
            case _:
                raise _unsupported(param, f"it is {self.type}, and only text is read")
        return "\n".join(filter(None, parts))


def _text_of(content: str | list[_Block] | None, param: str) -> str:
    if not isinstance(content, list):
        return content or ""
    texts = (block.as_text(f"{param}[{index}]") for index, block in enumerate(content))
    return "\n".join(text for text in texts if not text.startswith(_BILLING_NOTE))


class _Turn(Struct):
    role: Literal["system", "user", "assistant"]
    content: str | list[_Block]

    def blocks(self) -> list[_Block]:
        return [_Block("text", self.content)] if isinstance(self.content, str) else self.content


def _messages(turns: list[_Turn]) -> Iterator[Message]:
    """Neighbouring turns of one role are one turn. A tool's result is a message of its own."""
    texts: list[str] = []
    thoughts: list[str] = []
    calls: list[ToolCall] = []
    for index, turn in enumerate(turns):
        for position, block in enumerate(turn.blocks()):
            param = f"messages[{index}].content[{position}]"
            match turn.role, block.type:
                case "assistant", "thinking" | "redacted_thinking":
                    thoughts.append(block.thinking or "")
                case "assistant", "tool_use" if block.name:
                    arguments = msgspec.json.encode(block.input or {}).decode()
                    calls.append(ToolCall(block.id or "", block.name, arguments))
                case "user", "tool_result":
                    result = _text_of(block.content, f"{param}.content")
                    result = f"Error: {result}" if block.is_error else result
                    yield Message("tool", result, tool_call_id=block.tool_use_id or "")
                case _:
                    texts.append(block.as_text(param))
        last_of_role = index + 1 == len(turns) or turns[index + 1].role != turn.role
        if last_of_role and (texts or thoughts or calls):
            yield Message(turn.role, "\n".join(texts), "".join(thoughts), tuple(calls))
            texts, thoughts, calls = [], [], []


class _Tool(Struct):
    type: str | None = None
    name: str = ""
    description: str | None = None
    input_schema: dict[str, Any] | None = None

    def tool(self, param: str) -> Tool:
        if self.type not in (None, "custom"):
            raise _unsupported(param, f"{self.type} is one of Anthropic's own tools")
        return Tool(self.name, self.description or "", self.input_schema or {})


class _ToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class _Thinking(Struct):
    type: str


class _Format(Struct):
    schema: dict[str, Any]


class _Output(Struct):
    effort: str | None = None
    format: _Format | None = None


class Body(Struct):
    messages: list[_Turn]
    model: str | None = None
    max_tokens: Annotated[int, Meta(ge=1, le=2**63 - 1)] | None = None
    system: str | list[_Block] | None = None
    stream: bool | None = None
    stop_sequences: list[str] | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: Annotated[int, Meta(ge=0, lt=2**31)] | None = None
    tools: list[_Tool] | None = None
    tool_choice: _ToolChoice | None = None
    thinking: _Thinking | None = None
    output_config: _Output | None = None
    output_format: _Format | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    container: Any = None
    mcp_servers: Any = None

    def sampling(self) -> Sampling:
        given = {name: getattr(self, name) for name in ("temperature", "top_p", "top_k")}
        return Sampling(**{name: value for name, value in given.items() if value is not None})

    def chat(self) -> Chat:
        if self.container or self.mcp_servers:
            param = "container" if self.container else "mcp_servers"
            raise _unsupported(param, "this server runs no tools")
        system = _text_of(self.system, "system")
        messages = tuple(_messages(self.messages))

        choice = self.tool_choice or _ToolChoice()
        tools = [each.tool(f"tools[{index}]") for index, each in enumerate(self.tools or ())]
        if choice.type == "tool" and not (tools := [t for t in tools if t.name == choice.name]):
            message = f"tool_choice names {choice.name!r}, which is not in tools."
            raise RequestError(message, param="tool_choice")

        output = self.output_config or _Output()
        form = output.format or self.output_format
        thinks = self.thinking is not None and self.thinking.type != "disabled"
        kwargs: dict[str, Any] = {"enable_thinking": thinks}
        if output.effort:
            kwargs["reasoning_effort"] = output.effort
        return Chat(
            messages=(Message("system", system), *messages) if system and messages else messages,
            tools=tuple(tools),
            tool_choice="required"
            if choice.type == "any" or choice.type == "tool"
            else choice.type,
            parallel_tool_calls=not choice.disable_parallel_tool_use and choice.type != "tool",
            schema=form.schema if form else None,
            template_kwargs=kwargs | (self.chat_template_kwargs or {}),
        )
