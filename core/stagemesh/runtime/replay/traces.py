"""The trace format: JSON Lines, each line a conversation in OpenAI's messages."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import structlog
from msgspec import Meta, Struct
from msgspec.structs import replace

from stagemesh.errors import UsageError
from stagemesh.requests import Chat, Message, Sampling, Tool, ToolCall
from stagemesh.runtime.answering.limits import MAX_TEXT_BYTES

VERSION = 1

log = structlog.get_logger()

_LONGEST_LINE = 2 * MAX_TEXT_BYTES  # the largest request, and its answer
_SHAPE = 'Each line must be one conversation, such as {"messages": [...]}.'


class Conversation(Struct, frozen=True, kw_only=True):
    chat: Chat
    history: int = 0
    """How many of the first messages are only context. The assistant's after them are answers."""
    caller: str = ""
    cut_short: bool = False
    """The last answer did not reach an end token."""
    sampling: Sampling = Sampling()
    prediction: str = ""
    """Both are the last answer's."""


class _Invocation(Struct):
    name: str
    arguments: str | dict[str, Any] = "{}"


class _Call(Struct):
    function: _Invocation
    id: str = ""
    type: Literal["function"] = "function"


class _Function(Struct):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None


class _Tool(Struct):
    function: _Function
    type: Literal["function"] = "function"


class _Text(Struct):
    text: str


class _Message(Struct, omit_defaults=True):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[_Text] | None = None
    reasoning_content: str | None = None
    tool_calls: list[_Call] | None = None
    tool_call_id: str | None = None
    name: str | None = None


class _Version(Struct):
    version: Annotated[int, Meta(ge=1)] = VERSION


class _Line(Struct, omit_defaults=True):
    messages: list[_Message]
    tools: list[_Tool] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    history: Annotated[int, Meta(ge=0)] = 0
    caller: str = ""
    cut_short: bool = False
    # A line of 0.1 may hold anything under these names, so what does not fit is ignored.
    sampling: Any = None
    prediction: Any = None


def read_trace(path: Path) -> Iterator[tuple[str, Conversation]]:
    """Each conversation, after the name of its file and line."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            lines = iter(partial(file.readline, _LONGEST_LINE), "")
            for number, line in enumerate(lines, 1):
                if line.strip():
                    place = f"{path}, line {number}"
                    yield place, _parse(line, place)
    except OSError as error:
        raise UsageError(f"The trace {path} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise UsageError(f"The trace {path} is not UTF-8 text. Save it as UTF-8.") from None


def _parse(text: str, place: str) -> Conversation:
    if len(text) == _LONGEST_LINE:
        raise UsageError(f"{place} is longer than {_LONGEST_LINE >> 20} MiB. {_SHAPE}")
    try:
        version = msgspec.json.decode(text, type=_Version).version
        if version > VERSION:
            raise UsageError(
                f"{place} is of trace version {version}, and this stagemesh reads up to "
                f"{VERSION}. Upgrade stagemesh."
            )
        line = msgspec.json.decode(text, type=_Line)
    except (msgspec.DecodeError, RecursionError) as error:
        raise UsageError(f"{place}: {error}. {_SHAPE}") from None
    functions = [tool.function for tool in line.tools or ()]
    chat = Chat(
        messages=tuple(map(_read_message, line.messages)),
        tools=tuple(Tool(f.name, f.description or "", f.parameters or {}) for f in functions),
        template_kwargs=line.chat_template_kwargs or {},
    )
    if not any(message.role == "assistant" for message in chat.messages[max(line.history, 1) :]):
        raise UsageError(f"{place} has no answer to score. Add the assistant's, or drop the line.")
    sampling = Sampling()
    if line.sampling is not None:
        try:
            sampling = msgspec.convert(line.sampling, Sampling)
        except msgspec.ValidationError as error:
            log.warning("a line's sampling is ignored", place=place, reason=str(error))
    return Conversation(
        chat=chat,
        history=line.history,
        caller=line.caller,
        cut_short=line.cut_short,
        sampling=replace(sampling, seed=sampling.seed and sampling.seed % 2**64),
        prediction=line.prediction if isinstance(line.prediction, str) else "",
    )


def _read_message(message: _Message) -> Message:
    content = message.content or ""
    calls = []
    for call in message.tool_calls or ():
        given = call.function.arguments
        arguments = given if isinstance(given, str) else msgspec.json.encode(given).decode()
        calls.append(ToolCall(call.id, call.function.name, arguments))
    return Message(
        "system" if message.role == "developer" else message.role,
        content if isinstance(content, str) else "\n".join(part.text for part in content),
        message.reasoning_content or "",
        tuple(calls),
        message.tool_call_id or "",
        message.name or "",
    )


def line_of(conversation: Conversation) -> bytes:
    chat = conversation.chat
    # JSON has no infinity.
    bias = tuple((token, max(by, -1e30)) for token, by in conversation.sampling.logit_bias)
    line = _Line(
        [_written_message(message) for message in chat.messages],
        [_Tool(_Function(t.name, t.description, t.parameters)) for t in chat.tools] or None,
        chat.template_kwargs or None,
        conversation.history,
        conversation.caller,
        conversation.cut_short,
        replace(conversation.sampling, logit_bias=bias),
        conversation.prediction or None,
    )
    return msgspec.json.encode({"version": VERSION} | msgspec.to_builtins(line)) + b"\n"


def _written_message(message: Message) -> _Message:
    calls = [_Call(_Invocation(c.name, c.arguments), c.id) for c in message.tool_calls]
    return _Message(
        message.role,
        message.content,
        message.reasoning or None,
        calls or None,
        message.tool_call_id or None,
        message.name or None,
    )
