"""A conversation's turns and their blocks, and the messages that they make."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal

import msgspec
from msgspec import Struct

from stagemesh import Image, Message, RequestError, Tool, ToolCall, check_count
from stagemesh_anthropic.signatures import carried_by

_BILLING_NOTE = "x-anthropic-billing-header:"
"""Starts a system block that changes with each request, and would defeat the prefix cache."""


def unsupported(param: str, why: str) -> RequestError:
    message = f"{param} is not supported: {why}."
    return RequestError(message, code="unsupported_parameter", param=param)


class Definition(Struct):
    type: str | None = None
    name: str = ""
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    input_examples: list[dict[str, Any]] | None = None
    strict: bool | None = None
    allowed_callers: list[str] | None = None

    @property
    def callable(self) -> bool:
        """False for a tool that only Anthropic's servers run or call, or only its models know."""
        direct = not self.allowed_callers or "direct" in self.allowed_callers
        return direct and self.type in (None, "custom")

    def tool(self) -> Tool:
        description = self.description or ""
        if self.input_examples:
            examples = msgspec.json.encode(self.input_examples).decode()
            description = f"{description}\n\nExamples of its input: {examples}".lstrip()
        return Tool(self.name, description, self.input_schema or {}, strict=bool(self.strict))


class _Changed(Struct):
    """The tool that a block adds or removes: by its name, or by its definition."""

    name: str = ""
    definition: Definition | None = None

    @property
    def called(self) -> str:
        return (self.definition or self).name


class _Source(Struct):
    type: str
    data: str | None = None
    url: str | None = None
    content: "str | list[Block] | None" = None


class _Citing(Struct):
    enabled: bool | None = None


class _Transformations(Struct):
    oversized_image: str | None = None


class Block(Struct):
    type: str
    text: str | None = None
    thinking: str | None = None
    id: str | None = None
    name: str | None = None
    input: dict[str, Any] | None = None
    tool: _Changed | None = None
    tool_use_id: str | None = None
    tool_name: str | None = None
    content: "str | list[Block] | dict[str, Any] | None" = None
    is_error: bool | None = None
    title: str | None = None
    source: str | _Source | None = None
    context: str | None = None
    signature: str | None = None
    status: str | None = None
    citations: _Citing | list[Any] | None = None
    transformations: _Transformations | None = None
    tool_changes: "list[Block] | None" = None

    def parts(self, param: str, *, asked: bool = False) -> list[str | Image]:
        """A block that no model reads is refused in the turn that is `asked`, and noted elsewhere.

        Its sender can still take that turn back, but not what is already history.
        """
        if asked and isinstance(self.citations, _Citing) and self.citations.enabled:
            raise unsupported(f"{param}.citations", "answers here cite nothing")
        if asked and self.transformations and self.transformations.oversized_image == "error":
            raise unsupported(f"{param}.transformations", "an image is always scaled to fit")
        match self.type, self.source:
            case "text", _ if self.text is not None:
                return [self.text]
            case "tool_reference", _ if self.tool_name:
                return [f"The tool {self.tool_name} is available."]
            case "tool_addition", _ if self.tool:
                return [f"The tool {self.tool.called} is available."]
            case "tool_removal", _ if self.tool:
                return [f"The tool {self.tool.called} is no longer available."]
            case "text", _:
                raise RequestError(f"{param} has no text.", param=param)
            case "image", _Source() as source:
                return [Image(source.data or source.url or "", param)]
            case "image", _:
                return [Image("", param)]
            case "document", _Source(type="text" | "content") as source:
                inner = parts_of(source.data or source.content, f"{param}.source", asked=asked)
            case (("search_result" | "compaction"), _):
                inner = parts_of(self.content, f"{param}.content", asked=asked)
            case _ if asked:
                raise unsupported(param, f"it is {self.type}, and only text and images are read")
            case _:
                return [f"[The {self.type} here was left out: this model reads only text.]"]
        origin = self.source if isinstance(self.source, str) else None
        return [part for part in (self.title, origin, self.context, *inner) if part] or [""]


def check_size(turns: "Sequence[Turn]", system: str | list[Block] | None) -> None:
    """Before any work is done on them."""
    check_count("messages", len(turns), "messages")
    count = 0
    contents: list[object] = [system, *(turn.content for turn in turns)]
    for content in contents:
        if isinstance(content, list):
            check_count("parts", count := count + len(content), "messages")
            for block in content:
                inner = block.source.content if isinstance(block.source, _Source) else None
                contents += filter(None, (block.content, block.tool_changes, inner))


def parts_of(
    content: str | list[Block] | dict[str, Any] | None, param: str, *, asked: bool = False
) -> list[str | Image]:
    if isinstance(content, dict):
        return [msgspec.json.encode(content).decode()]
    if not isinstance(content, list):
        return [content or ""]
    return [
        part
        for index, block in enumerate(content)
        for part in block.parts(f"{param}[{index}]", asked=asked)
        if isinstance(part, Image) or not part.startswith(_BILLING_NOTE)
    ]


class _Effort(Struct):
    effort: str | None = None


class Turn(Struct):
    role: Literal["system", "user", "assistant"]
    content: str | list[Block] | None = None
    clear_at: str | None = None
    output_config: _Effort | None = None

    def blocks(self) -> list[Block]:
        content = self.content
        return [Block("text", content)] if isinstance(content, str) else content or []


def messages_of(turns: Sequence[Turn]) -> Iterator[Message]:
    """Neighbouring turns of one role are one turn. A tool's result is a message of its own."""
    newest = max((index for index, turn in enumerate(turns) if turn.role == "user"), default=-1)
    answered = any(turn.role == "assistant" for turn in turns[newest + 1 : -1])
    parts: list[str | Image] = []
    thoughts: list[str] = []
    calls: list[ToolCall] = []
    for index, turn in enumerate(turns):
        if turn.content is None and turn.output_config is None:
            param = f"messages[{index}].content"
            raise RequestError(f"messages[{index}] has no content.", param=param)
        cleared = turn.clear_at == "next_user_message" and index < newest
        for position, block in enumerate(() if cleared else turn.blocks()):
            param = f"messages[{index}].content[{position}]"
            match turn.role, block.type:
                case "assistant", "thinking" | "redacted_thinking":
                    thoughts.append(block.thinking or carried_by(block.signature or ""))
                case "assistant", "tool_use" if block.name:
                    arguments = msgspec.json.encode(block.input or {}).decode()
                    calls.append(ToolCall(block.id or "", block.name, arguments))
                case "user", "tool_result":
                    result = Message("tool", tool_call_id=block.tool_use_id or "")
                    result = result.holding(parts_of(block.content, f"{param}.content"))
                    if block.status == "running":
                        raise unsupported(f"{param}.status", "a call has one result here")
                    failed = block.is_error or block.status == "failed"
                    yield result.holding(["Error: ", *result.parts], "") if failed else result
                case _:
                    parts += block.parts(param, asked=index == newest and not answered)
        last_of_role = index + 1 == len(turns) or turns[index + 1].role != turn.role
        if last_of_role and (parts or thoughts or calls):
            yield Message(turn.role, "", "".join(thoughts), tuple(calls)).holding(parts)
            parts, thoughts, calls = [], [], []


def tools_after(turns: Sequence[Turn], declared: Sequence[Definition]) -> list[Definition]:
    """The tools that are on offer once the turns' additions and removals have been made."""
    defined: dict[str, Definition] = {}
    removed: set[str] = set()
    blocks = (block for turn in turns for block in turn.blocks())
    for block in (change for each in blocks for change in each.tool_changes or (each,)):
        if block.tool and block.type == "tool_removal":
            removed.add(block.tool.called)
        elif block.tool and block.type == "tool_addition":
            removed.discard(block.tool.called)
            if block.tool.definition:
                defined[block.tool.called] = block.tool.definition
    tools = [defined.pop(tool.name, tool) for tool in declared]
    return [tool for tool in (*tools, *defined.values()) if tool.name not in removed]
