"""Content, tools and schemas, which chat completions and responses write in nearly the same way."""

from collections.abc import Sequence
from typing import Any, Literal

from msgspec import Struct

from stagemesh import RequestError, Tool
from stagemesh_openai.errors import unsupported


class Part(Struct):
    type: str = "text"
    text: str | None = None
    refusal: str | None = None


Content = str | list[Part | str] | None

_TEXT_PARTS = {"text", "input_text", "output_text", "reasoning_text", "summary_text", "refusal"}


def text_of(content: Content, param: str) -> str:
    if not isinstance(content, list):
        return content or ""
    texts = []
    for index, part in enumerate(content):
        if isinstance(part, str):
            texts.append(part)
        elif part.type not in _TEXT_PARTS:
            raise unsupported(f"{param}[{index}]", f"it is {part.type}, and only text is read")
        elif (text := part.refusal if part.type == "refusal" else part.text) is not None:
            texts.append(text)
        else:
            raise RequestError(f"{param}[{index}] has no text.", param=f"{param}[{index}]")
    return "\n".join(texts)


class Function(Struct):
    name: str = ""
    description: str | None = None
    parameters: dict[str, Any] | None = None


class ToolEntry(Function):
    """Chat completions nest the function, and responses do not."""

    type: str = "function"
    function: Function | None = None

    def tool(self, param: str) -> Tool:
        if self.type != "function":
            raise unsupported(param, f"its type is {self.type}, and only functions can be called")
        function = self.function or self
        return Tool(function.name, function.description or "", function.parameters or {})


class Allowed(Struct):
    mode: Literal["auto", "required"] = "auto"
    tools: list[ToolEntry] = []


class NamedChoice(ToolEntry):
    """One function, or a list of them. Again, only chat completions nest it."""

    allowed_tools: Allowed | None = None
    mode: Literal["auto", "required"] = "auto"
    tools: list[ToolEntry] = []


ToolChoice = Literal["auto", "none", "required"] | NamedChoice | None


def tool_fields(
    entries: Sequence[ToolEntry] | None, choice: ToolChoice, parallel: bool | None
) -> dict[str, Any]:
    """The fields of a `Chat` that concern tools."""
    tools = [entry.tool(f"tools[{index}]") for index, entry in enumerate(entries or ())]
    mode = choice or "auto"
    if isinstance(choice, NamedChoice):
        if choice.type == "allowed_tools":
            allowed = choice.allowed_tools or choice
            mode, names = allowed.mode, {entry.tool("tool_choice").name for entry in allowed.tools}
        else:
            mode, names, parallel = "required", {choice.tool("tool_choice").name}, False
        tools = [tool for tool in tools if tool.name in names]
        if missing := names - {tool.name for tool in tools}:
            message = f"tool_choice names {min(missing)!r}, which is not in tools."
            raise RequestError(message, param="tool_choice")
    parallel = parallel is not False
    return {"tools": tuple(tools), "tool_choice": mode, "parallel_tool_calls": parallel}


class NamedSchema(Struct):
    schema: dict[str, Any] | None = None


class Format(NamedSchema):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: NamedSchema | None = None


def schema_of(given: Format | None, param: str) -> dict[str, Any] | None:
    if given is None or given.type == "text":
        return None
    if given.type == "json_object":
        return given.schema or {"type": "object"}
    schema = (given.json_schema or given).schema
    if schema is None:
        raise RequestError(f"{param} has the type json_schema, but no schema.", param=param)
    return schema
