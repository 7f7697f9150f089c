"""The body of a request to /v1/messages, and the `Chat` that it means."""

from functools import lru_cache
from itertools import accumulate
from typing import Annotated, Any, Literal

import structlog
from msgspec import Meta, Struct
from msgspec.structs import replace

from stagemesh import Chat, Message, RequestError, Tool, check_count
from stagemesh_anthropic.turns import (
    Block,
    Definition,
    Turn,
    check_size,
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
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: Annotated[int, Meta(ge=0, lt=2**31)] | None = None
    display: str | None = None


class _Kept(Struct):
    type: str
    value: Annotated[int, Meta(ge=0)] = 1


class _Edit(Struct):
    type: str
    keep: _Kept | str | None = None

    def apply(self, messages: list[Message], param: str) -> list[Message]:
        if not self.type.startswith("clear_thinking_"):
            raise unsupported(
                param, "only thinking can be cleared, so shorten the history yourself"
            )
        keep = self.keep or _Kept("thinking_turns")
        if not isinstance(keep, _Kept) or keep.type == "all":
            return messages
        # A turn lasts through its tools' results, until the user speaks again.
        turns = list(accumulate(message.role == "user" for message in messages))
        thinking = sorted({turn for turn, m in zip(turns, messages, strict=True) if m.reasoning})
        cleared = set(thinking[: max(len(thinking) - keep.value, 0)])
        return [
            replace(message, reasoning="") if turn in cleared else message
            for turn, message in zip(turns, messages, strict=True)
        ]


class _Management(Struct):
    edits: Annotated[list[_Edit], Meta(max_length=4)] | None = None


class _Resumption(Struct):
    type: str


class _Format(Struct):
    schema: dict[str, Any]


class _Output(Struct):
    effort: str | None = None
    format: _Format | None = None
    task_budget: Any = None


class Body(Struct):
    messages: list[Turn]
    model: str | None = None
    max_tokens: Annotated[int, Meta(ge=0, le=2**63 - 1)] | None = None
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
    context_management: _Management | None = None
    compaction: Any = None
    thread: Any = None
    resumption: _Resumption | None = None

    @property
    def shows_thinking(self) -> bool:
        return self.thinking is None or self.thinking.display != "omitted"

    def sampling(self) -> dict[str, Any]:
        """The fields of `Sampling` that it sets."""
        given = {name: getattr(self, name) for name in ("temperature", "top_p", "top_k")}
        given["reasoning_budget"] = self.thinking and self.thinking.budget_tokens
        return {name: value for name, value in given.items() if value is not None}

    def chat(self) -> Chat:
        self._refuse_unsupported()
        check_size(self.messages, self.system)
        system = Message("system").holding(parts_of(self.system, "system"))
        messages = list(messages_of(self.messages))
        for index, edit in enumerate((self.context_management or _Management()).edits or ()):
            messages = edit.apply(messages, f"context_management.edits[{index}]")
        choice = self.tool_choice or _ToolChoice()
        tools = self._tools(choice)

        output = self.output_config or _Output()
        form = output.format or self.output_format
        when = self.thinking.type if self.thinking else "disabled"
        spoken = (each.role for each in reversed(messages) if each.role in ("tool", "assistant"))
        thinks = next(spoken, None) == "tool" if when == "between_tools" else when != "disabled"
        kwargs: dict[str, Any] = {"enable_thinking": thinks}
        effort = output.effort
        for turn in self.messages:  # a system message may set it for the turn that it is in
            if turn.output_config or turn.role == "assistant":
                effort = (turn.output_config and turn.output_config.effort) or output.effort
        if effort:
            kwargs["reasoning_effort"] = effort
        return Chat(
            messages=(system, *messages) if system.parts and messages else tuple(messages),
            tools=tuple(tools),
            tool_choice="required"
            if choice.type == "any" or choice.type == "tool"
            else choice.type,
            parallel_tool_calls=not choice.disable_parallel_tool_use and choice.type != "tool",
            schema=form.schema if form else None,
            template_kwargs=kwargs | (self.chat_template_kwargs or {}),
        )

    def _refuse_unsupported(self) -> None:
        no_tools, no_state = "this server runs no tools", "nothing is stored here"
        for param, given, why in (
            ("container", self.container, no_tools),
            ("mcp_servers", self.mcp_servers, no_tools),
            ("thread", self.thread, no_state),
            ("resumption", self.resumption and self.resumption.type != "disabled", no_state),
            ("compaction", self.compaction, "ask the model for a summary in a message"),
            (
                "output_config.task_budget",
                (self.output_config or _Output()).task_budget,
                "use max_tokens",
            ),
        ):
            if given:
                raise unsupported(param, why)

    def _tools(self, choice: _ToolChoice) -> list[Tool]:
        check_count("tools", len(self.tools or ()), "tools")
        given = tools_after(self.messages, self.tools or [])
        check_count("tools", len(given), "tools")
        if choice.type == "tool" and not (given := [t for t in given if t.name == choice.name]):
            message = f"tool_choice names {choice.name!r}, which is not in tools."
            raise RequestError(message, param="tool_choice")
        tools = []
        for each in given:
            if each.callable:
                tools.append(each.tool())
            else:
                _warn_once(str(each.type)[:64])
        # With nothing else to call, a model would make up what the tool had found.
        if given and not tools and choice.type != "none":
            param, how = (
                ("tools", "has only") if choice.type == "auto" else ("tool_choice", "forces")
            )
            name = given[0].type or given[0].name
            raise unsupported(param, f"it {how} {name}, which only Anthropic's service has")
        return tools


@lru_cache(maxsize=64)
def _warn_once(kind: str) -> None:
    log.warning("a tool that only Anthropic's service has is left out of requests", type=kind)
