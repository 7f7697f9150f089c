"""/api/chat and /api/generate"""

import math
from typing import Any, Literal, cast

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from stagemesh import (
    Chat,
    Exchange,
    Generate,
    Image,
    Infill,
    Mesh,
    Message,
    RequestError,
    Tokenize,
    Tool,
    ToolCall,
    check_count,
)
from stagemesh_ollama.lines import Json, Shape, answer, heading
from stagemesh_ollama.models import find
from stagemesh_ollama.options import NEEDS_TEMPLATE, Asking, Int, unsupported

Role = Literal["system", "user", "assistant", "tool"]


class _Invocation(Struct):
    name: str = ""
    arguments: dict[str, Any] | str | None = None


class _Call(Struct):
    function: _Invocation
    id: str | None = None

    def call(self) -> ToolCall:
        given = self.function.arguments or {}
        text = given if isinstance(given, str) else msgspec.json.encode(given).decode()
        return ToolCall(self.id or "", self.function.name, text)


class Said(Struct):
    role: str
    content: str | None = None
    thinking: str | None = None
    images: list[str] | None = None
    tool_calls: list[_Call] | None = None
    tool_name: str | None = None
    tool_call_id: str | None = None

    def message(self, param: str) -> Message:
        role = self.role.lower().replace("developer", "system")
        if role == "thinking":
            return Message("assistant", reasoning=self.content or self.thinking or "")
        if role not in ("system", "user", "assistant", "tool"):
            message = f"{param}.role must be system, user, assistant, thinking or tool."
            raise RequestError(message, param=f"{param}.role")
        return Message(
            cast(Role, role),
            self.content or "",
            self.thinking or "",
            tuple(call.call() for call in self.tool_calls or ()),
            self.tool_call_id or "",
            self.tool_name or "",
            _images(self.images, f"{param}.images"),
        )


def messages_of(given: list[Said]) -> list[Message]:
    """Continue sends an answer's reasoning before it, as a message of its own."""
    check_count("messages", len(given), "messages")
    parts = sum(len(each.images or ()) + len(each.tool_calls or ()) for each in given)
    check_count("parts", parts, "messages")
    messages: list[Message] = []
    thoughts: list[str] = []
    for index, said in enumerate(given):
        message = said.message(f"messages[{index}]")
        if said.role.lower() == "thinking":
            thoughts.append(message.reasoning)
            continue
        if (thought := "".join(thoughts)) and message.role != "assistant":  # it was cut short
            messages.append(Message("assistant", reasoning=thought))
        elif thought and thought != message.reasoning:
            message = replace(message, reasoning=thought + message.reasoning)
        messages.append(message)
        thoughts.clear()
    return messages + [Message("assistant", reasoning="".join(thoughts))] * any(thoughts)


def _images(given: list[str] | None, param: str) -> tuple[Image, ...]:
    """They go before their message's text."""
    return tuple(Image(each, f"{param}[{index}]") for index, each in enumerate(given or ()))


class _Function(Struct):
    name: str = ""
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None

    def tool(self) -> Tool:
        parameters = self.parameters or {}
        return Tool(self.name, self.description or "", parameters, strict=bool(self.strict))


class _Tool(Struct):
    function: _Function


class _ChatBody(Asking, kw_only=True):
    messages: list[Said] | None = None
    tools: list[_Tool] | None = None


class _GenerateBody(Asking, kw_only=True):
    prompt: str | None = None
    suffix: str | None = None
    system: str | None = None
    raw: bool | None = None
    template: str | None = None
    context: list[Int] | None = None
    images: list[str] | None = None
    width: int | None = None
    height: int | None = None
    steps: int | None = None


async def chat(mesh: Mesh, exchange: Exchange) -> None:
    body = exchange.parse(_ChatBody)
    if not body.messages:
        await _load(mesh, exchange, body, _as_message)
        return
    check_count("tools", len(body.tools or ()), "tools")
    messages = messages_of(body.messages)
    asked = body.chat(messages, tuple(each.function.tool() for each in body.tools or ()))
    await _answer(mesh, exchange, body, body.generate(exchange, asked), _as_message)


async def generate(mesh: Mesh, exchange: Exchange) -> None:
    body = exchange.parse(_GenerateBody)
    check_count("parts", len(body.images or ()), "images")
    for param in ("width", "height", "steps"):
        if getattr(body, param):
            raise unsupported(param, "this server makes no images")
    if body.context and (body.raw or body.suffix):
        raise unsupported("context", NEEDS_TEMPLATE)
    if body.template and body.template.replace(" ", "") != "{{.Prompt}}":
        raise unsupported("template", "write the prompt out and set raw")
    if not (body.prompt or body.suffix or body.images):
        await _load(mesh, exchange, body, _as_response)
        return
    prompt: Chat | str = body.prompt or ""
    if body.raw or body.template or body.suffix:
        for param in ("format", "system", "images", "think"):
            if getattr(body, param):
                raise unsupported(param, NEEDS_TEMPLATE)
    else:
        system = [Message("system", body.system)] if body.system else []
        asked = Message("user", body.prompt or "", images=_images(body.images, "images"))
        prompt = body.chat([*system, asked])
    request = replace(
        body.generate(exchange, prompt),
        infill=Infill(body.suffix) if body.suffix else None,
        context=None if body.raw or body.suffix else tuple(body.context or ()),
    )
    await _answer(mesh, exchange, body, request, _as_response)


async def _answer(
    mesh: Mesh, exchange: Exchange, body: Asking, request: Generate, shape: Shape
) -> None:
    stream = body.stream is not False
    await answer(mesh, exchange, request, shape, model=body.model or "", stream=stream)


async def _load(mesh: Mesh, exchange: Exchange, body: Asking, shape: Shape) -> None:
    """A request with nothing to answer loads its model or, with no time to live, unloads it."""
    if body.seconds in (0, math.inf):
        exchange.require_operator()
    request = Tokenize(model=body.id, id=exchange.id, keep_alive=body.seconds, prompt=())
    if body.seconds != 0 or find(mesh, body.id).model.state == "ready":
        async with mesh.call(request) as events:
            await anext(events)
    ending = {"done": True, "done_reason": "unload" if body.seconds == 0 else "load"}
    await exchange.reply(heading(body.model or "") | shape("", "", []) | ending)


def _as_message(text: str, thought: str, calls: list[Json]) -> Json:
    more = {key: value for key, value in (("thinking", thought), ("tool_calls", calls)) if value}
    return {"message": {"role": "assistant", "content": text, **more}}


def _as_response(text: str, thought: str, calls: list[Json]) -> Json:
    return {"response": text} | ({"thinking": thought} if thought else {})
