"""The body of a request to /v1/messages, and the `Chat` that it means."""

from functools import lru_cache
from typing import Annotated, Any, Literal

import structlog
from msgspec import Meta, Struct

from stagemesh import Chat, Message, RequestError, Tool
from stagemesh_anthropic.turns import (
    Block,
    Definition,
    Turn,
    messages_of,
    parts_of,
    tools_after,
    unsupported,
)

log = structlog.get_logger()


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
    messages: list[Turn]
    model: str | None = None
    max_tokens: Annotated[int, Meta(ge=1, le=2**63 - 1)] | None = None
    system: str | list[Block] | None = None
    stream: bool | None = None
    stop_sequences: list[str] | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: Annotated[int, Meta(ge=0, lt=2**31)] | None = None
    tools: list[Definition] | None = None
    tool_choice: _ToolChoice | None = None
    thinking: _Thinking | None = None
    output_config: _Output | None = None
    output_format: _Format | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    container: Any = None
    mcp_servers: Any = None

    def sampling(self) -> dict[str, Any]:
        """The fields of `Sampling` that it sets."""
        given = {name: getattr(self, name) for name in ("temperature", "top_p", "top_k")}
        return {name: value for name, value in given.items() if value is not None}

    def chat(self) -> Chat:
        if self.container or self.mcp_servers:
            param = "container" if self.container else "mcp_servers"
            raise unsupported(param, "this server runs no tools")
        system = Message("system").holding(parts_of(self.system, "system"))
        messages = tuple(messages_of(self.messages))
        choice = self.tool_choice or _ToolChoice()
        tools = self._tools(choice)

        output = self.output_config or _Output()
        form = output.format or self.output_format
        thinks = self.thinking is not None and self.thinking.type != "disabled"
        kwargs: dict[str, Any] = {"enable_thinking": thinks}
        effort = output.effort
        for turn in self.messages:  # a system message may set it for the turn that it is in
            if turn.output_config or turn.role == "assistant":
                effort = (turn.output_config and turn.output_config.effort) or output.effort
        if effort:
            kwargs["reasoning_effort"] = effort
        return Chat(
            messages=(system, *messages) if system.parts and messages else messages,
            tools=tuple(tools),
            tool_choice="required"
            if choice.type == "any" or choice.type == "tool"
            else choice.type,
            parallel_tool_calls=not choice.disable_parallel_tool_use and choice.type != "tool",
            schema=form.schema if form else None,
            template_kwargs=kwargs | (self.chat_template_kwargs or {}),
        )

    def _tools(self, choice: _ToolChoice) -> list[Tool]:
        given = tools_after(self.messages, self.tools or [])
        if choice.type == "tool" and not (given := [t for t in given if t.name == choice.name]):
            message = f"tool_choice names {choice.name!r}, which is not in tools."
            raise RequestError(message, param="tool_choice")
        tools = []
        for each in given:
            if each.type in (None, "custom"):
                tools.append(Tool(each.name, each.description or "", each.input_schema or {}))
            else:
                _warn_once(str(each.type)[:64])
        if given and not tools and choice.type in ("any", "tool"):
            why = f"it forces {given[0].type}, which is one of Anthropic's own tools"
            raise unsupported("tool_choice", why)
        return tools


@lru_cache(maxsize=64)
def _warn_once(kind: str) -> None:
    log.warning("a tool that only Anthropic's service has is left out of requests", type=kind)
