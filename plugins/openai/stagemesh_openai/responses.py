"""/v1/responses. Nothing is stored, so each request carries its whole conversation."""

import time
from typing import Any

from stagemesh import Chat, Delta, Exchange, Finished, Mesh, Started
from stagemesh_openai.conversation import is_strict, schema_of
from stagemesh_openai.options import Int, Options, refuse_unsupported
from stagemesh_openai.response_events import ResponseEvents
from stagemesh_openai.response_items import Item, Reasoning, Text, messages_of
from stagemesh_openai.tools import Toolbox, ToolChoice, ToolEntry

_UNSUPPORTED = {
    "background": False,
    "context_management": None,
    "conversation": None,
    "moderation": None,
    "previous_response_id": "",
    "prompt": None,
}
_ECHOED: dict[str, object] = {
    "instructions": None,
    "max_output_tokens": None,
    "metadata": {},
    "parallel_tool_calls": True,
    "reasoning": None,
    "temperature": 1.0,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
    "top_p": 1.0,
}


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

    def chat(self, toolbox: Toolbox) -> Chat:
        given = self.input
        items = [Item(role="user", content=given)] if isinstance(given, str) else given
        messages = messages_of(items, self.instructions, toolbox)
        effort = self.reasoning.effort if self.reasoning else None
        form = self.text.format if self.text else None
        for item in items:
            if item.type == "configuration_update":
                effort = (item.reasoning and item.reasoning.effort) or effort
                form = item.text.format if isinstance(item.text, Text) else form
        kwargs = {"reasoning_effort": effort} if effort else {}
        return Chat(
            messages=tuple(messages),
            schema=schema_of(form, "text.format"),
            strict=is_strict(form),
            template_kwargs=kwargs | (self.chat_template_kwargs or {}),
            **toolbox.fields(self.tool_choice, self.parallel_tool_calls),
        )


async def respond(mesh: Mesh, exchange: Exchange) -> None:
    body = exchange.parse(_Body)
    refuse_unsupported(exchange, _UNSUPPORTED)
    scored = body.top_logprobs or "message.output_text.logprobs" in (body.include or ())
    top = (body.top_logprobs or 0) if scored else None
    toolbox = Toolbox(body.tools)
    request = body.generate(exchange, body.chat(toolbox), body.max_output_tokens, top)

    given = exchange.parse(dict[str, Any])
    echoed = {
        key: usual if given.get(key) is None else given[key] for key, usual in _ECHOED.items()
    }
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
