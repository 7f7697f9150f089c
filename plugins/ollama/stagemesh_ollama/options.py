"""The fields that Ollama's routes share. Null always means the default."""

import math
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from stagemesh import (
    Chat,
    Exchange,
    Generate,
    Message,
    Preset,
    RequestError,
    Sampling,
    Tool,
    parse_duration,
)

Int = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]

NEEDS_TEMPLATE = "it needs the chat template, which raw and suffix leave out"


def unsupported(param: str, why: str) -> RequestError:
    message = f"{param} is not supported: {why}."
    return RequestError(message, code="unsupported_parameter", param=param)


class Named(Struct, kw_only=True):
    model: str | None = None
    name: str | None = None
    keep_alive: float | str | None = None

    @property
    def id(self) -> str | None:
        return self.model or self.name or None

    @property
    def required(self) -> str:
        if not self.id:
            raise RequestError("The request names no model.", param="model")
        return self.id

    @property
    def seconds(self) -> float | None:
        """`keep_alive` is seconds or a duration as Go writes one. Below zero it is for ever."""
        given = self.keep_alive
        if isinstance(given, str):
            try:
                return parse_duration(given)
            except ValueError:
                message = 'keep_alive must be seconds, or a duration such as "5m" or "1h30m".'
                raise RequestError(message, param="keep_alive") from None
        return math.inf if given is not None and given < 0 else given


class Asking(Named, kw_only=True):
    stream: bool | None = None
    format: Literal["", "json"] | dict[str, Any] | None = None
    think: bool | str | None = None
    options: dict[str, Any] | None = None
    """Those for Ollama's runner, such as `num_ctx`, are the node's settings here."""
    truncate: bool | None = None
    logprobs: bool | None = None
    top_logprobs: Int | None = None
    render_only: bool | None = field(name="_debug_render_only", default=None)

    def chat(self, messages: list[Message], tools: tuple[Tool, ...] = ()) -> Chat:
        kwargs: dict[str, Any] = {}
        if self.think is not None:
            kwargs["enable_thinking"] = self.think not in (False, "none")
        if self.think and isinstance(self.think, str):
            kwargs["reasoning_effort"] = self.think
        schema = {"type": "object"} if self.format == "json" else self.format
        return Chat(
            messages=tuple(messages),
            tools=tools,
            schema=schema if isinstance(schema, dict) else None,
            template_kwargs=kwargs,
        )

    def generate(self, exchange: Exchange, prompt: Chat | str) -> Generate:
        try:
            options, _ = Preset(name="", model="").tuned(self.options or {}, options=True)
        except RequestError as error:
            param = f"options.{error.param}"
            raise RequestError(f"{param}: {error}", code=error.code, param=param) from None
        if self.render_only:
            raise unsupported("_debug_render_only", "this server always answers")
        if "reasoning_budget" in options.parameters and not isinstance(prompt, Chat):
            raise unsupported("options.reasoning_budget_tokens", NEEDS_TEMPLATE)
        formed = isinstance(prompt, Chat) and (prompt.tools or prompt.schema is not None)
        for name in options.parameters.keys() & {"grammar", "json_schema"} if formed else ():
            raise unsupported(f"options.{name}", "format or tools give the answer another form")
        request = Generate(
            model=self.id,
            caller=exchange.caller,
            id=exchange.id,
            keep_alive=self.seconds,
            prompt=prompt,
            sampling=Sampling(logprobs=(self.top_logprobs or 0) if self.logprobs else None),
            chosen=frozenset(),
            truncate=self.truncate is not False,
        )
        return options.applied(request)
