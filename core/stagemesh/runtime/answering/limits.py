"""What a request may hold. Past a limit it is refused quickly, before any costly work."""

import math
from collections.abc import Sequence

import msgspec

from stagemesh.config.sampling import MAX_BREAKER_BYTES, MAX_BREAKERS, RANGES
from stagemesh.counts import at_most, check_count, check_stops
from stagemesh.decoding.steps import Step
from stagemesh.errors import RequestError
from stagemesh.requests import Chat, Embed, Generate, Request, Rerank, Sampling
from stagemesh.runtime.answering.shape import Shape
from stagemesh.runtime.faults import unavailable
from stagemesh.turns import take_turn

MAX_BODY_BYTES = 96 << 20
MAX_TEXT_BYTES = 16 << 20
"""Of a body, all but its images."""
MAX_SCHEMA_BYTES = 256 << 10
MAX_LOGPROBS = 20
MAX_IMAGES = 256
MAX_IMAGE_BYTES = 64 << 20

_RANGES = RANGES | {"logprobs": (0, MAX_LOGPROBS), "min_keep": (0, 2**31 - 1)}


async def check_request(request: Request, vocabulary: int) -> None:
    prompts = request.inputs if isinstance(request, Embed) else (request.prompt,)
    param = "documents" if isinstance(request, Rerank) else "input"
    check_count("inputs", len(prompts), param)
    await take_turn(sum(len(each) for each in prompts if not isinstance(each, Chat | str)))
    for prompt in prompts:
        if isinstance(prompt, Chat):
            await _check_chat(prompt)
        elif not isinstance(prompt, str):
            _check_tokens(prompt, vocabulary, "input" if isinstance(request, Embed) else "prompt")
    if isinstance(request, Generate):
        _check_sampling(request.sampling, vocabulary)
        _check_tokens(request.context or (), vocabulary, "context")
        check_stops(request.stop)
        if request.max_tokens is not None and request.max_tokens < 0:
            raise RequestError("max_tokens must be at least 0.", param="max_tokens")


async def check_steps(steps: Sequence[Step], vocabulary: int, context: int) -> None:
    """Those of an answer that another head began, as the node that asks tells them."""
    await take_turn(len(steps))
    if len(steps) >= context or sum(len(step.tokens) for step in steps) >= context:
        raise unavailable("The model's head was lost, and the next has too short a context.")
    for step in steps:
        rows = [len(row) for row in step.logprobs]
        whole = len(rows) in (0, len(step.tokens)) and all(0 < n <= MAX_LOGPROBS + 1 for n in rows)
        if not (whole and step.tokens):
            raise RequestError("The answer so far has a step that no head could have made.")
        likely = (token for row in step.logprobs for token, _ in row)
        _check_tokens([*step.tokens, *likely], vocabulary, "The answer so far")


def too_much_text() -> RequestError:
    message = f"The body is larger than {MAX_TEXT_BYTES >> 20} MiB, apart from its images."
    return RequestError(message, status=413, code="request_too_large")


def check_images(count: int) -> None:
    """Only for a model that can see. To any other, each is a few words."""
    at_most(count, MAX_IMAGES, "images", "messages")


def _check_tokens(tokens: Sequence[int], vocabulary: int, param: str) -> None:
    for token in (min(tokens, default=0), max(tokens, default=0)):
        if not 0 <= token < vocabulary:
            message = f"{param} holds token {token}, but ids run from 0 to {vocabulary - 1}."
            raise RequestError(message, param=param)


def _check_sampling(sampling: Sampling, vocabulary: int) -> None:
    for name, (low, high) in _RANGES.items():
        value = getattr(sampling, name)
        if value is not None and not low <= value <= high:
            raise RequestError(f"{name} is {value}, but must be from {low} to {high}.", param=name)
    steps, known = sampling.order, Sampling().order
    if len(steps) > len(known) or len(set(steps) & set(known)) < len(steps):
        raise RequestError(f"order must have only the letters {known}, each once.", param="order")
    for name in ("grammar", "json_schema"):
        at_most(len(getattr(sampling, name).encode()), MAX_SCHEMA_BYTES, f"bytes in {name}", name)
    breakers, param = sampling.dry_sequence_breakers, "dry_sequence_breakers"
    at_most(len(breakers), MAX_BREAKERS, "sequence breakers", param)
    longest = max((len(each.encode()) for each in breakers), default=0)
    at_most(longest, MAX_BREAKER_BYTES, "bytes in a sequence breaker", param)
    at_most(len(sampling.logit_bias), vocabulary, "biases", "logit_bias")
    _check_tokens([token for token, _ in sampling.logit_bias], vocabulary, "logit_bias")
    for token, bias in sampling.logit_bias:
        if not (abs(bias) <= 100 or bias == -math.inf):
            message = f"logit_bias for token {token} is {bias}, but must be from -100 to 100."
            raise RequestError(message, param="logit_bias")


async def _check_chat(chat: Chat) -> None:
    if not chat.messages:
        raise RequestError("messages is empty. Send at least one.", param="messages")
    check_count("messages", len(chat.messages), "messages")
    arguments = Shape()
    for index, message in enumerate(chat.messages):
        for call in message.tool_calls:
            param = f"messages[{index}]"
            await arguments.read_another(call.arguments.encode(), f"A tool call in {param}", param)

    check_count("tools", len(chat.tools), "tools")
    if chat.tool_choice == "required" and not chat.tools:
        raise RequestError("tool_choice asks for a call, but tools is empty.", param="tool_choice")
    names = set()
    for index, tool in enumerate(chat.tools):
        param = f"tools[{index}]"
        if not tool.name or tool.name in names:
            raise RequestError(f"{param} needs a name that no other tool has.", param=param)
        names.add(tool.name)
        size = len(msgspec.json.encode(tool.parameters))
        at_most(size, MAX_SCHEMA_BYTES, "bytes in one schema", param)
    size = len(msgspec.json.encode(chat.schema))
    at_most(size, MAX_SCHEMA_BYTES, "bytes in one schema", "response_format")
