"""Completes a request at its head, so that every backend is given one that is whole."""

import secrets
from typing import Any

import msgspec
from msgspec.structs import replace

from stagemesh.requests import Chat, Generate, Sampling, ToolCall
from stagemesh.runtime.models.served import Served

_SEEDS = 2**64
"""Seeds are taken modulo this, so a backend gets an unsigned 64-bit one."""
_FORMS = {"grammar", "json_schema"}


def defaults_of(served: Served) -> dict[str, Any]:
    """Fields of `Sampling`. The node's settings beat what the model recommends."""
    return {**served.tokenizer.sampling, **served.settings.chosen()}


def sampling_of(request: Generate, served: Served) -> Sampling:
    """What the caller chose, and otherwise the defaults."""
    defaults = defaults_of(served)
    chosen = set(defaults if request.chosen is None else request.chosen)
    chat = request.prompt if isinstance(request.prompt, Chat) else Chat(messages=())
    if chosen & _FORMS or chat.tools or chat.schema is not None:  # an answer has one form
        chosen |= _FORMS
    seed = request.sampling.seed
    return replace(
        request.sampling,
        seed=secrets.randbelow(_SEEDS) if seed is None else seed % _SEEDS,
        **{name: value for name, value in defaults.items() if name not in chosen},
    )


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
