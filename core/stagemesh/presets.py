"""A preset: a name for a model, with what a request by that name gets unless it says otherwise."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Annotated, Any, TypeVar, get_origin

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from stagemesh.config.spelling import suggest
from stagemesh.errors import RequestError
from stagemesh.requests import Adapter, Chat, Generate, Message, Request, Sampling, Tokenize

Whole = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]

PARAMETERS: dict[str, Any] = {
    field.name: Whole if field.type in (int, int | None) else field.type
    for field in msgspec.structs.fields(Sampling)
    if field.name not in ("logprobs", "infill", "logit_bias")  # which only a request can mean
} | {"max_tokens": Whole, "stop": tuple[str, ...]}
"""What a preset may set, with the type of each."""

_SYNONYMS = {
    "num_predict": "max_tokens",
    "reasoning_budget_tokens": "reasoning_budget",
    "thinking_budget_tokens": "reasoning_budget",
}
_OTHER_SAMPLERS = {"mirostat": 0, "tfs_z": 1, "typical_p": 1}
"""Each with the value that turns it off."""
_UNUSED = dict.fromkeys(_OTHER_SAMPLERS, "there is no such sampler") | {
    "num_ctx": "a model's presets share its context, which --ctx-size sets",
    "num_keep": "instructions always stay",
    **dict.fromkeys(("mirostat_tau", "mirostat_eta", "penalize_newline"), "no sampler reads it"),
    **dict.fromkeys(
        (
            *("num_batch", "num_gpu", "main_gpu", "num_thread", "num_gqa", "numa", "low_vram"),
            *("use_mmap", "use_mlock", "f16_kv", "logits_all", "vocab_only", "draft_num_predict"),
            *("rope_frequency_base", "rope_frequency_scale"),
        ),
        "how a model is run is a setting of its node",
    ),
}

R = TypeVar("R", bound=Request)


class Preset(Struct, frozen=True, kw_only=True):
    """One that changes nothing is an alias. One with its model's name is that model's defaults."""

    name: str
    model: str
    """A model's id."""
    system: str = ""
    """For a chat that does not begin with a system message."""
    messages: tuple[Message, ...] = ()
    """They precede every chat's own turns."""
    parameters: dict[str, Any] = {}
    """Some of `PARAMETERS`."""
    adapters: tuple[Adapter, ...] = ()
    modified: float = 0.0
    """When it was stored, in seconds since 1970. It is 0 for one that settings give."""

    def does_as(self, other: "Preset") -> bool:
        return replace(self, name=other.name, modified=other.modified) == other

    def tuned(self, given: Mapping[str, object]) -> "tuple[Preset, list[str]]":
        """With these parameters too, and a sentence for each that cannot be honoured.

        They may be spelt as Ollama's are, and be text. Raises `RequestError` for a mistake.
        """
        parameters, notes = dict(self.parameters), []
        for typed, raw in given.items():
            name = parameter_named(typed)
            if raw is None:
                continue
            if name in PARAMETERS:
                parameters[name] = _value(typed, name, raw)
            elif name not in _UNUSED:
                advice = suggest(name[:100], [*PARAMETERS, *_SYNONYMS])
                raise RequestError(f"{typed[:100]} is not a parameter. {advice}", param=typed[:100])
            elif name not in _OTHER_SAMPLERS or _number(raw) != _OTHER_SAMPLERS[name]:
                notes.append(f"{typed} is not used: {_UNUSED[name]}.")
        return replace(self, parameters=parameters), notes

    def applied(self, request: R) -> R:
        """What the request says itself comes first."""
        changes: dict[str, Any] = {}
        if isinstance(request, Generate | Tokenize) and isinstance(request.prompt, Chat):
            changes["prompt"] = self._chat(request.prompt)
        if isinstance(request, Generate):
            changes |= self._defaults(request)
        return replace(request, adapters=self.adapters, **changes)

    def _chat(self, chat: Chat) -> Chat:
        if not (own := chat.messages):
            return chat
        count = next((n for n, message in enumerate(own) if message.role != "system"), len(own))
        system = own[:count] or (Message("system", self.system),) * bool(self.system)
        return replace(chat, messages=(*system, *self.messages, *own[count:]))

    def _defaults(self, request: Generate) -> dict[str, Any]:
        given, chosen = self.parameters, request.chosen
        names = set(Sampling.__struct_fields__).intersection(given)
        names -= names if chosen is None else chosen
        names -= set() if request.sampling.seed is None else {"seed"}
        values = {name: msgspec.convert(given[name], PARAMETERS[name]) for name in names}
        if values.get("seed") == -1:
            values["seed"] = None
        limit = max(given.get("max_tokens", 0), 0) or None
        return {
            "sampling": replace(request.sampling, **values),
            "chosen": None if chosen is None else chosen | names,
            "max_tokens": limit if request.max_tokens is None else request.max_tokens,
            "stop": request.stop or tuple(given.get("stop", ())),
        }


def parameter_named(typed: str) -> str:
    return _SYNONYMS.get(typed.lower(), typed.lower())


def takes_many(name: str) -> bool:
    return get_origin(PARAMETERS.get(name)) is tuple


def plain(model: str, presets: Iterable[Preset]) -> Preset:
    """What the model's own id gives."""
    own = (each for each in presets if each.name == each.model == model)
    return next(own, Preset(name=model, model=model))


def _value(typed: str, name: str, raw: object) -> object:
    """As JSON would give it back."""
    kind = PARAMETERS[name]
    if takes_many(name):
        raw = [raw] if isinstance(raw, str) else raw
    elif kind in (Whole, float):
        raw = _number(raw)
    try:
        value = msgspec.convert(raw, kind, strict=False)
    except msgspec.ValidationError:
        noun = {Whole: "a whole number", float: "a number", bool: "true or false"}.get(kind, "text")
        message = f"{typed} is {raw!r:.100}, but must be {noun}."
        raise RequestError(message, param=typed) from None
    if name == "top_k":
        return max(value, 0)
    return list(value) if takes_many(name) else value


def _number(raw: object) -> object:
    for kind in (int, float) if isinstance(raw, str) else ():
        with suppress(ValueError):
            return kind(str(raw))
    return raw
