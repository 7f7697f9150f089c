"""The items of a response's input, and the conversation that they make."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from stagemesh import Message, RequestError, ToolCall, check_count
from stagemesh_openai import free_form
from stagemesh_openai.conversation import (
    Content,
    Format,
    Verbosity,
    asked_at,
    count_parts,
    left_out,
    parts_of,
    text_of,
)
from stagemesh_openai.errors import unsupported
from stagemesh_openai.tools import Origin, Toolbox, ToolEntry, ToolUpdate


class Text(Struct):
    format: Format | None = None
    verbosity: Verbosity = None


class Reasoning(Struct):
    effort: str | None = None
    context: Literal["auto", "current_turn", "all_turns"] | None = None
    mode: str | None = None
    experimental: dict[str, Any] | None = None

    def check(self, param: str) -> None:
        if self.mode not in (None, "standard"):
            raise unsupported(f"{param}.mode")
        if any((self.experimental or {}).values()):
            raise unsupported(f"{param}.experimental")


class Item(Struct):
    type: str | None = None
    id: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Content = None
    summary: Content = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: str | dict[str, Any] | None = None
    input: Any = None
    output: Content | dict[str, Any] = None
    tools: list[ToolEntry] | ToolUpdate | None = None
    current_time: str | None = None
    reasoning: Reasoning | None = None
    text: Text | str | None = None

    @property
    def kind(self) -> str:
        return self.type or ("item_reference" if self.id and not self.role else "message")

    @property
    def speaker(self) -> str | None:
        return "assistant" if self.kind.endswith("_call") else self.role

    def message(self, param: str, toolbox: Toolbox, *, asked: bool, last: bool) -> Message | None:
        match self.kind:
            case "message" if self.role and self.content is not None:
                role = "system" if self.role == "developer" else self.role
                return Message(role).holding(
                    parts_of(self.content, f"{param}.content", asked=asked)
                )
            case "agent_message":
                return Message("user").holding(parts_of(self.content, f"{param}.content"))
            case "reasoning":
                thought = text_of(self.content or self.summary, f"{param}.content")
                return Message("assistant", reasoning=thought) if thought else None
            case "function_call" if self.name:
                return self._call(toolbox, "function", self.name, self.arguments)
            case "custom_tool_call" if self.name and isinstance(self.input, str):
                return self._call(toolbox, "custom", self.name, free_form.arguments(self.input))
            case "tool_search_call":
                return self._call(toolbox, "tool_search", "tool_search", self.arguments)
            case "function_call_output" | "custom_tool_call_output":
                given = _json(self.output) if isinstance(self.output, dict) else self.output
                return self._result("").holding(parts_of(given, f"{param}.output"))
            case "tool_search_output":
                return self._result(self._offer_tools(toolbox))
            case "additional_tools":
                return Message("system", self._offer_tools(toolbox))
            case "current_time_reminder":
                return Message("system", f"The time is {self.current_time}.")
            case "configuration_update":
                (self.reasoning or Reasoning()).check(f"{param}.reasoning")
                toolbox.update(self.tools if isinstance(self.tools, ToolUpdate) else ToolUpdate())
                return None
            case "item_reference":
                why = "nothing is stored here, so send the item itself (set store to false)"
                raise unsupported(param, f"it is an item_reference, and {why}")
            case "message" | "function_call" | "custom_tool_call":
                message = f"{param} needs a role and content, or else be a call with a name."
                raise RequestError(message, param=param)
        if last and not self.kind.endswith("_output"):
            raise unsupported(param, f"its type is {self.kind}")
        return Message("system", left_out(self.kind))

    def _call(self, toolbox: Toolbox, kind: str, name: str, arguments: object) -> Message:
        name = toolbox.name_of(Origin(kind, name, self.namespace or ""))
        text = arguments if isinstance(arguments, str) and arguments else _json(arguments or {})
        return Message("assistant", tool_calls=(ToolCall(self.call_id or "", name, text),))

    def _result(self, text: str) -> Message:
        return Message("tool", text, tool_call_id=self.call_id or "")

    def _offer_tools(self, toolbox: Toolbox) -> str:
        offered = toolbox.add(self.tools if isinstance(self.tools, list) else [])
        names = [toolbox.name_of(origin) for origin in offered]
        return f"These tools can now be called: {', '.join(names) or 'none'}."


def messages_of(items: Sequence[Item], instructions: str | None, toolbox: Toolbox) -> list[Message]:
    """The tools that items bring are added to `toolbox`."""
    check_count("messages", len(items), "input")
    check_count("parts", sum(count_parts(i.content, i.summary, i.output) for i in items), "input")
    asked = asked_at([item.speaker for item in items])
    messages = [Message("system", instructions)] if instructions else []
    for index, item in enumerate(items):
        last = index + 1 == len(items)
        if message := item.message(f"input[{index}]", toolbox, asked=index == asked, last=last):
            messages.append(message)
    return list(_turns(messages))


def without_old_reasoning(messages: Sequence[Message]) -> list[Message]:
    newest = max((n for n, each in enumerate(messages) if each.role == "user"), default=0)
    return [*(replace(each, reasoning="") for each in messages[:newest]), *messages[newest:]]


def _turns(messages: Sequence[Message]) -> Iterator[Message]:
    """This API has an item for each part of what is one message to a template."""
    for role, group in groupby(messages, lambda message: message.role):
        parts = list(group)
        if role in ("user", "tool"):
            yield from parts
        else:
            yield Message(
                role,
                reasoning="".join(part.reasoning for part in parts),
                tool_calls=tuple(call for part in parts for call in part.tool_calls),
            ).holding((each for part in parts for each in part.parts), between="\n\n")


def _json(value: object) -> str:
    return msgspec.json.encode(value).decode()
