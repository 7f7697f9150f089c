"""The fields that Ollama's routes share. Null always means the default."""

import math
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from stagemesh import (
    Chat,
    Exchange,
    Generate,
    Infill,
    Message,
    RequestError,
    Sampling,
    Tool,
    parse_duration,
)

Int = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
Budget = Annotated[int, Meta(ge=-1, lt=2**31)]

_SAMPLING = (
    *("temperature", "top_k", "top_p", "min_p", "repeat_penalty", "repeat_last_n"),
    *("frequency_penalty", "presence_penalty"),
)
_OTHER_SAMPLERS = {"mirostat": 0, "typical_p": 1, "tfs_z": 1}
"""Each with the value that turns it off."""
NEEDS_TEMPLATE = "it needs the chat template, which raw and suffix leave out"


def unsupported(param: str, why: str) -> RequestError:
    message = f"{param} is not supported: {why}."
    return RequestError(message, code="unsupported_parameter", param=param)


class Options(Struct):
    """Those for Ollama's runner, such as `num_ctx` and `num_gpu`, are the node's settings here."""

    seed: Int | None = None
    num_predict: Int | None = None
    stop: list[str] | None = None
    temperature: float | None = None
    top_k: Int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repeat_penalty: float | None = None
    repeat_last_n: Int | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    mirostat: float | None = None
    typical_p: float | None = None
    tfs_z: float | None = None
    reasoning_budget_tokens: Budget | None = None
    thinking_budget_tokens: Budget | None = None

    def sampling(self) -> dict[str, Any]:
        for name, off in _OTHER_SAMPLERS.items():
            if getattr(self, name) not in (None, off):
                raise unsupported(f"options.{name}", "this server has no such sampler")
        given = {name: value for name in _SAMPLING if (value := getattr(self, name)) is not None}
        if "top_k" in given:
            given["top_k"] = max(given["top_k"], 0)
        budgets = self.reasoning_budget_tokens, self.thinking_budget_tokens, -1
        if (budget := next(each for each in budgets if each is not None)) >= 0:
            given["reasoning_budget"] = budget
        return given


class Named(Struct, kw_only=True):
    model: str | None = None
    name: str | None = None
    keep_alive: float | str | None = None

    @property
    def id(self) -> str | None:
        """Clients add Ollama's default tag to a name that has none."""
        return (self.model or self.name or "").removesuffix(":latest") or None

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
    options: Options | None = None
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

    def generate(
        self, exchange: Exchange, prompt: Chat | str, infill: Infill | None = None
    ) -> Generate:
        options = self.options or Options()
        given = options.sampling()
        if self.render_only:
            raise unsupported("_debug_render_only", "this server always answers")
        if "reasoning_budget" in given and not isinstance(prompt, Chat):
            raise unsupported("options.reasoning_budget_tokens", NEEDS_TEMPLATE)
        return Generate(
            model=self.id,
            caller=exchange.caller,
            id=exchange.id,
            keep_alive=self.seconds,
            prompt=prompt,
            infill=infill,
            sampling=Sampling(
                seed=None if options.seed == -1 else options.seed,
                logprobs=(self.top_logprobs or 0) if self.logprobs else None,
                **given,
            ),
            chosen=frozenset(given),
            max_tokens=max(options.num_predict or 0, 0) or None,
            stop=tuple(options.stop or ()),
        )
