"""What a conversation needs before llama.cpp's template and grammar see it."""

from itertools import count

import msgspec
from msgspec.structs import asdict, replace

from stagemesh import Chat, Image, Message, RequestError, ToolCall

_CALLS = 'calls to these functions, as [{"name": ..., "arguments": {...}}]:\n'
_INSTRUCTIONS = {
    "required": f"Answer only with {_CALLS}",
    "auto": f"Answer as usual or, if you need to, only with {_CALLS}",
}


def without_files(chat: Chat) -> Chat:
    """A template needs only the places of its images."""
    messages = (
        replace(m, images=tuple(replace(image, source="") for image in m.images)) if m.images else m
        for m in chat.messages
    )
    return replace(chat, messages=tuple(messages))


def with_marks(chat: Chat, mark: str) -> Chat:
    """Each image becomes the mark and its number: text, which any joining of messages keeps."""
    numbers = count()

    def marked(message: Message) -> Message:
        parts = (f"{mark}{next(numbers):04}" if isinstance(p, Image) else p for p in message.parts)
        return message.holding(parts, between="")

    return replace(chat, messages=tuple(marked(m) if m.images else m for m in chat.messages))


def for_template(chat: Chat, *, describe_tools: bool) -> Chat:
    if not isinstance(chat.template_kwargs.get("enable_thinking", True), bool):
        param = "chat_template_kwargs.enable_thinking"
        raise RequestError(f"{param} must be true or false.", param=param)
    messages = tuple(
        replace(message, tool_calls=tuple(map(_unescaped, message.tool_calls)))
        if message.tool_calls
        else message
        for message in chat.messages
    )
    if len(messages) > 1 and messages[-1] == Message("assistant"):
        messages = messages[:-1]  # there is nothing to continue
    chat = replace(chat, messages=messages)
    chat = _describe_tools(chat) if describe_tools else chat
    return replace(chat, schema=None) if chat.tool_choice == "required" else chat


def _unescaped(call: ToolCall) -> ToolCall:
    """A template may undo an escape, and so spell a control token that was not seen before."""
    if "\\u" not in call.arguments and "\\/" not in call.arguments:
        return call
    return replace(call, arguments=spaced(msgspec.json.decode(call.arguments)))


def _describe_tools(chat: Chat) -> Chat:
    """Tells the model of its tools, as its template would not."""
    shown = ({k: v for k, v in asdict(tool).items() if k != "strict"} for tool in chat.tools)
    described = _INSTRUCTIONS[chat.tool_choice] + "\n".join(map(spaced, shown))
    first, *rest = chat.messages
    if first.role != "system":
        return replace(chat, messages=(Message("system", described), first, *rest))
    return replace(chat, messages=(Message("system", f"{first.content}\n\n{described}"), *rest))


def spaced(value: object) -> str:
    """JSON as a template's `tojson` writes it."""
    return msgspec.json.format(msgspec.json.encode(value), indent=0).decode()
