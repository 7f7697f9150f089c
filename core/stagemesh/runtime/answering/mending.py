"""Mends a history's broken calls, so that no backend is given one."""

import msgspec
from msgspec.structs import replace

from stagemesh.requests import Chat, ToolCall


def with_whole_calls(chat: Chat) -> Chat:
    """A call that the token limit cut off comes back as history, and templates need an object."""
    messages = tuple(
        replace(message, tool_calls=tuple(map(_whole, message.tool_calls)))
        if message.tool_calls
        else message
        for message in chat.messages
    )
    return replace(chat, messages=messages)


def _whole(call: ToolCall) -> ToolCall:
    try:
        msgspec.json.decode(call.arguments, type=dict)
    except msgspec.DecodeError:
        arguments = {"invalid_arguments": call.arguments} if call.arguments.strip() else {}
        return replace(call, arguments=msgspec.json.encode(arguments).decode())
    return call
