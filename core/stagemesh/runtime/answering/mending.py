"""Completes a request at its head, so that every backend is given one that is whole."""

import secrets
from typing import Any

import msgspec
from msgspec.structs import replace

from stagemesh.requests import Chat, Generate, Sampling, ToolCall
from stagemesh.runtime.models.served import Served

_SEEDS = 2**64
"""Seeds are taken modulo this, so a backend gets an unsigned 64-bit one."""


def sampling_of(request: Generate, served: Served) -> Sampling:
    """What the caller chose beats the node's settings, which beat what the model recommends."""
    defaults = dict[str, Any](served.tokenizer.sampling)
    for name in ("temperature", "top_k", "top_p", "min_p", "reasoning_budget"):
        if (value := getattr(served.settings, name)) is not None:
            defaults[name] = value
    chosen = defaults if request.chosen is None else request.chosen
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
