"""The fields that every generating route shares. Null always means the default."""

import math
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from stagemesh import Chat, Exchange, Generate, RequestError, Sampling, check_count
from stagemesh_openai import adapters, samplers
from stagemesh_openai.conversation import Part, count_parts, text_of

T = TypeVar("T")

Int = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
Budget = Annotated[int, Meta(ge=-1, lt=2**31)]
TokenId = Annotated[int, Meta(ge=0, lt=2**31)]
Biases = dict[TokenId, float | bool] | list[tuple[TokenId, float | bool]]

_AS_GIVEN = (
    *("temperature", "top_p", "min_p", "typical_p", "min_keep", "ignore_eos"),
    *("repeat_last_n", "frequency_penalty", "presence_penalty"),
    *("xtc_probability", "xtc_threshold", "dynatemp_exponent"),
    *("dry_multiplier", "dry_allowed_length", "dry_penalty_last_n"),
)
_OFF_BELOW_ZERO = "top_k", "top_n_sigma", "dynatemp_range"


class Prediction(Struct):
    content: str | list[Part | str]
    type: Literal["content"] = "content"

    def text(self) -> str:
        """Its parts are one text, with nothing between them."""
        check_count("parts", count_parts(self.content), "prediction.content")
        return text_of(self.content, "prediction.content", asked=True, between="")


class Options(Struct, kw_only=True):
    model: str | None = None
    stream: bool | None = None
    max_tokens: Int | None = None
    max_completion_tokens: Int | None = None
    stop: str | list[str] | None = None
    seed: Int | None = None
    temperature: float | None = None
    top_p: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    logit_bias: Biases | None = None
    prediction: Prediction | None = None

    # As llama.cpp and vLLM name them.
    top_k: Int | None = None
    min_p: float | None = None
    repeat_penalty: float | None = None
    repetition_penalty: float | None = None
    repeat_last_n: Int | None = None
    n_predict: Int | None = None
    ignore_eos: bool | None = None
    cache_prompt: bool | None = None
    samplers: str | list[str] | None = None
    typical_p: float | None = None
    top_n_sigma: float | None = None
    xtc_probability: float | None = None
    xtc_threshold: float | None = None
    dynatemp_range: float | None = None
    dynatemp_exponent: float | None = None
    min_keep: Int | None = None
    dry_multiplier: float | None = None
    dry_base: float | None = None
    dry_allowed_length: Int | None = None
    dry_penalty_last_n: Int | None = None
    dry_sequence_breakers: tuple[str, ...] | str | None = None
    grammar: str | None = None
    json_schema: dict[str, Any] | None = None
    lora: adapters.Lora = None
    reasoning_budget_tokens: Budget | None = None
    thinking_budget_tokens: Budget | None = None

    def generate(
        self,
        exchange: Exchange,
        prompt: Chat | str | tuple[int, ...],
        logprobs: int | None,
        max_tokens: int | None = None,
    ) -> Generate:
        """`max_tokens` is the route's own name for the limit, if it has one."""
        budget = _first(self.reasoning_budget_tokens, self.thinking_budget_tokens)
        schema = self.json_schema
        given: dict[str, Any] = {
            **{name: getattr(self, name) for name in _AS_GIVEN},
            **{name: (n := getattr(self, name)) and max(n, 0) for name in _OFF_BELOW_ZERO},
            "repeat_penalty": _first(self.repetition_penalty, self.repeat_penalty),
            "dry_base": self.dry_base if (self.dry_base or 0) >= 1 else None,  # as in llama.cpp
            "dry_sequence_breakers": _breakers(self.dry_sequence_breakers) or None,
            "grammar": self.grammar or None,
            "json_schema": None if schema is None else msgspec.json.encode(schema).decode(),
            "logit_bias": _biases(self.logit_bias or []),
            "seed": self.seed,
            "logprobs": logprobs,
            "reasoning_budget": None if budget == -1 else budget,  # as in llama.cpp: the node's
        }
        given |= samplers.settings_for(self.samplers) if self.samplers else {}
        given = {key: value for key, value in given.items() if value is not None}
        given |= {"seed": None} if self.seed == -1 else {}  # a random one, whatever a preset has
        limit = _first(self.n_predict, max_tokens, self.max_completion_tokens, self.max_tokens)
        return Generate(
            model=self.model or None,
            # A caller that nobody has been before finds nothing in the cache.
            caller=exchange.caller,
            reuse=self.cache_prompt is not False,
            id=exchange.id,
            prompt=prompt,
            lora=adapters.chosen(self.lora),
            sampling=Sampling(**given),
            chosen=frozenset(given),
            max_tokens=None if limit == -1 else limit,
            stop=(self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ()),
            prediction=self.prediction.text() if self.prediction else "",
        )


def _first(*values: T | None) -> T | None:
    return next((value for value in values if value is not None), None)


def _breakers(given: tuple[str, ...] | str | None) -> tuple[str, ...] | None:
    """To most servers SillyTavern sends the list as JSON, in a string."""
    if not isinstance(given, str):
        return given
    try:
        return msgspec.json.decode(given or "[]", type=tuple[str, ...])
    except msgspec.DecodeError:
        param = "dry_sequence_breakers"
        raise RequestError(f"{param} must be a list of strings.", param=param) from None


def _biases(given: Biases) -> tuple[tuple[int, float], ...]:
    """llama.cpp's clients ban a token with `false`."""
    check_count("biases", len(given), "logit_bias")
    pairs = tuple(given.items() if isinstance(given, dict) else given)
    if any(bias is True for _, bias in pairs):
        raise RequestError("A value in logit_bias must be a number or false.", param="logit_bias")
    return tuple([(pair[0], -math.inf) if pair[1] is False else pair for pair in pairs])
