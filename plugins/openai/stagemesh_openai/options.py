"""The fields that every generating route shares. Null always means the default."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from stagemesh import Chat, Exchange, Generate, RequestError, Sampling
from stagemesh_openai.conversation import Part, text_of
from stagemesh_openai.errors import unsupported

Int = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
TokenId = Annotated[int, Meta(ge=0, lt=2**31)]


class Prediction(Struct):
    content: str | list[Part | str]
    type: Literal["content"] = "content"

    def text(self) -> str:
        """Its parts are one text, with nothing between them."""
        return text_of(self.content, "prediction.content", asked=True, between="")


class Options(Struct, kw_only=True):
    model: str | None = None
    stream: bool | None = None
    stop: str | list[str] | None = None
    seed: Int | None = None
    temperature: float | None = None
    top_p: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    logit_bias: dict[TokenId, float | bool] | list[tuple[TokenId, float | bool]] | None = None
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

    def generate(
        self,
        exchange: Exchange,
        prompt: Chat | str | tuple[int, ...],
        max_tokens: int | None,
        logprobs: int | None,
        choice: int = 0,
    ) -> Generate:
        biases = self.logit_bias.items() if isinstance(self.logit_bias, dict) else self.logit_bias
        given: dict[str, Any] = {
            "temperature": self.temperature,
            "top_k": self.top_k and max(self.top_k, 0),
            "top_p": self.top_p,
            "min_p": self.min_p,
            "repeat_penalty": self.repetition_penalty or self.repeat_penalty,
            "repeat_last_n": self.repeat_last_n,
            "frequency_penalty": self.frequency_penalty,
            "presence_penalty": self.presence_penalty,
            "logit_bias": tuple((token, _bias(bias)) for token, bias in biases or ()),
            "seed": None if self.seed in (None, -1) else (self.seed or 0) + choice,
            "logprobs": logprobs,
            "ignore_eos": self.ignore_eos,
        }
        given = {key: value for key, value in given.items() if value is not None}
        limit = max_tokens if self.n_predict is None else self.n_predict
        return Generate(
            model=self.model or None,
            # A caller that nobody has been before finds nothing in the cache.
            caller=exchange.id if self.cache_prompt is False else exchange.caller,
            id=exchange.id,
            prompt=prompt,
            sampling=Sampling(**given),
            chosen=frozenset(given),
            max_tokens=None if limit == -1 else limit,
            stop=(self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ()),
            prediction=self.prediction.text() if self.prediction else "",
        )


_OTHER_SAMPLERS: Mapping[str, object] = {
    "grammar": "",
    "json_schema": None,
    "mirostat": 0,
    "typical_p": 1,
    "dry_multiplier": 0,
    "xtc_probability": 0,
    "dynatemp_range": 0,
    "top_n_sigma": -1,
    "min_tokens": 0,
    "lora": None,
}


def refuse_unsupported(exchange: Exchange, harmless: Mapping[str, object]) -> None:
    """Refuses these fields, and other servers' samplers, unless they ask for nothing."""
    body = exchange.parse(dict[str, Any])
    for field, value in {**_OTHER_SAMPLERS, **harmless}.items():
        if body.get(field) not in (None, [], value):
            raise unsupported(field)


def _bias(bias: float | bool) -> float:
    """llama.cpp's clients ban a token with `false`."""
    if bias is True:
        raise RequestError("A value in logit_bias must be a number or false.", param="logit_bias")
    return -math.inf if bias is False else bias
