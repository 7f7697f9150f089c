"""/v1/responses. Nothing is stored, so each request carries its whole conversation."""

import time
from typing import Any

import msgspec
from msgspec import Raw, Struct

from stagemesh import Chat, Delta, Exchange, Finished, Mesh, Started
from stagemesh_openai.conversation import is_strict, schema_of, with_style
from stagemesh_openai.errors import unsupported
from stagemesh_openai.options import Int, Options
from stagemesh_openai.response_events import ResponseEvents
from stagemesh_openai.response_items import (
    Item,
    Reasoning,
    Text,
    messages_of,
    without_old_reasoning,
)
from stagemesh_openai.tools import Toolbox, ToolChoice, ToolEntry
from stagemesh_openai.unsupported import (
    NULL,
    ON_OPENAIS_ROUTES,
    ONE_CHOICE,
    as_written,
    only,
    refuse,
)

_UNSUPPORTED = {
    "background": only(False),
    "context_management": only(),
    "conversation": only(),
    "moderation": only(),
    "previous_response_id": only(""),
    "prompt": only(),
    "response_format": only({"type": "text"}),
    "echo": only(False),
    **ONE_CHOICE,
    **ON_OPENAIS_ROUTES,
}
_ECHOED: dict[str, object] = {
    "instructions": None,
    "max_output_tokens": None,
    "metadata": {},
    "parallel_tool_calls": True,
    "reasoning": None,
    "temperature": None,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
    "top_p": None,
}


class _Caching(Struct):
    prewarm: bool | None = None


class _Images(Struct):
    context_compression: str | None = None


class _Body(Options, kw_only=True):
    input: str | list[Item]
    instructions: str | None = None
    max_output_tokens: Int | None = None
    tools: list[ToolEntry] | None = None
    tool_choice: ToolChoice = None
    parallel_tool_calls: bool | None = None
    text: Text | None = None
    reasoning: Reasoning | None = None
    include: list[str] | None = None
    top_logprobs: Int | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    prompt_cache_options: _Caching | None = None
    image: _Images | None = None

    def check(self) -> None:
        (self.reasoning or Reasoning()).check("reasoning")
        if self.prompt_cache_options and self.prompt_cache_options.prewarm:
            raise unsupported("prompt_cache_options.prewarm")
        if self.image and self.image.context_compression == "enabled":
            raise unsupported("image.context_compression")

    def chat(self, toolbox: Toolbox) -> Chat:
        given = self.input
        items = [Item(role="user", content=given)] if isinstance(given, str) else given
        messages = messages_of(items, self.instructions, toolbox)
        if self.reasoning and self.reasoning.context == "current_turn":
            messages = without_old_reasoning(messages)
        effort = self.reasoning.effort if self.reasoning else None
        form = self.text.format if self.text else None
        for item in items:
            if item.type == "configuration_update":
                effort = (item.reasoning and item.reasoning.effort) or effort
                form = item.text.format if isinstance(item.text, Text) else form
        kwargs = {"reasoning_effort": effort} if effort else {}
        return Chat(
            messages=with_style(messages, form, self.text.verbosity if self.text else None),
            schema=schema_of(form, "text.format"),
            strict=is_strict(form),
            template_kwargs=kwargs | (self.chat_template_kwargs or {}),
            **toolbox.fields(self.tool_choice, self.parallel_tool_calls),
        )


async def respond(mesh: Mesh, exchange: Exchange) -> None:
    asked = await as_written(exchange, (*_UNSUPPORTED, *_ECHOED))
    body = exchange.parse(_Body)
    refuse(asked, _UNSUPPORTED)
    body.check()
    scored = body.top_logprobs or "message.output_text.logprobs" in (body.include or ())
    top = (body.top_logprobs or 0) if scored else None
    toolbox = Toolbox(body.tools)
    request = body.generate(exchange, body.chat(toolbox), top, body.max_output_tokens)

    # Each is copied as it came, but on one line, as an event must be.
    given = ((key, asked[key]) for key in _ECHOED if asked[key] != NULL)
    echoed = _ECHOED | {key: Raw(msgspec.json.format(text, indent=-1)) for key, text in given}
    writer = ResponseEvents(exchange.id, toolbox, {"created_at": int(time.time()), **echoed})
    if body.stream:
        exchange.will_stream(writer.fail)
    async with mesh.call(request) as events:
        async for event in events:
            if isinstance(event, Delta):
                writer.add(event)
            elif isinstance(event, Started):
                writer.start(event)
                if body.stream:
                    await exchange.stream(writer.fail, keep_alive=writer.keep_alive)
            elif isinstance(event, Finished):
                writer.finish(event)
            written = writer.take()
            if body.stream:
                await exchange.send(written)
    if not body.stream:
        await exchange.reply(writer.response)
