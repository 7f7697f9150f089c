"""A preset: a name for a model, with what a request by that name gets unless it says otherwise."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Annotated, Any, TypeVar, get_origin

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from stagemesh.callers import Limits
from stagemesh.config.sampling import RANGES
from stagemesh.config.spelling import match, suggest
from stagemesh.counts import check_stops
from stagemesh.errors import RequestError
from stagemesh.requests import Adapter, Chat, Generate, Message, Request, Sampling, Tokenize

ANY = "*"
"""The alias that answers to every unknown name."""
LATEST = ":latest"
"""Ollama's clients add it to a name that has no tag."""

MAX_NAME_CHARACTERS = 256
MAX_BYTES = 1 << 20

_INSTRUCTIONS = {
    "TEMPLATE": "the model's own chat template is, or a Jinja one from --chat-template-file",
    "RENDERER": "the model's own chat template is",
    "PARSER": "answers are read as the model's chat template writes them",
    "DRAFT": "name a draft model with --speculative-draft-model",
    "REQUIRES": "it is a version of Ollama",
    "LICENSE": "a preset keeps no licence text",
}
UNUSED_INSTRUCTIONS = {key: f"{key} is not used: {why}." for key, why in _INSTRUCTIONS.items()}
"""Those of a Modelfile that a preset has no place for, each with a sentence that says why."""

Whole = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]

PARAMETERS: dict[str, Any] = {
    field.name: Whole if field.type in (int, int | None) else field.type
    for field in msgspec.structs.fields(Sampling)
    if field.name not in ("logprobs", "infill", "logit_bias", "order")  # only a request's
} | {"max_tokens": Whole, "stop": tuple[str, ...]}
"""What a preset may set, with the type of each."""

_NO_LIMIT = 2**31 - 1
_FORMS = {"grammar", "json_schema"}
"""An answer has one form."""
_SYNONYMS = {
    "num_predict": "max_tokens",
    "reasoning_budget_tokens": "reasoning_budget",
    "thinking_budget_tokens": "reasoning_budget",
}
_OTHER_SAMPLERS = {"mirostat": 0, "tfs_z": 1}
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

    @property
    def changes_nothing(self) -> bool:
        return not (self.system or self.messages or self.parameters or self.adapters)

    def bare(self) -> "Preset":
        """For callers, who are not told where its adapters are."""
        return replace(self, adapters=tuple(each.bare() for each in self.adapters))

    def does_as(self, other: "Preset") -> bool:
        return replace(self, name=other.name, modified=other.modified) == other

    def over(self, base: "Preset") -> "Preset":
        """With that one's model, and whatever else this one leaves unsaid."""
        return replace(
            self,
            model=base.model,
            system=self.system or base.system,
            messages=self.messages or base.messages,
            parameters=base.parameters | self.parameters,
            adapters=self.adapters or base.adapters,
        )

    def checked(self) -> "Preset":
        """With its name as it is kept. Raises `RequestError` if it may not be."""
        name = self.name.removesuffix(LATEST)
        if not (0 < len(name) <= MAX_NAME_CHARACTERS and name.isprintable()) or name == ANY:
            problem = f"from 1 to {MAX_NAME_CHARACTERS} printable characters, and not be *"
        elif name != name.strip():
            problem = "no space at either end"
        else:
            try:
                size = len(msgspec.json.encode(self))
            except UnicodeEncodeError:
                raise RequestError(f"The text of {name} is not UTF-8.") from None
            if size <= MAX_BYTES:
                return replace(self, name=name)
            message = f"{name} has {size:,} bytes, and a preset's limit is {MAX_BYTES >> 20} MiB."
            raise RequestError(message, code="limit_exceeded")
        raise RequestError(f"A preset's name must have {problem}.", param="model")

    def tuned(
        self, given: Mapping[str, object], *, options: bool = False
    ) -> "tuple[Preset, list[str]]":
        """With these parameters too, and a sentence for each that cannot be honoured.

        They may be spelt as Ollama's are, and be text. Raises `RequestError` for a mistake.
        A request's `options` may hold anything else, but no sampler that would not run.
        """
        parameters, notes = dict(self.parameters), []
        for typed, raw in given.items():
            name = parameter_named(typed)
            if raw is None or (typed.endswith("budget_tokens") and raw == -1):
                continue
            if name in PARAMETERS:
                parameters[name] = _value(typed, name, raw)
            elif name in _OTHER_SAMPLERS and _number(raw) == _OTHER_SAMPLERS[name]:
                continue
            elif options and name in _OTHER_SAMPLERS:
                message = f"{typed} is not supported: {_UNUSED[name]}."
                raise RequestError(message, code="unsupported_parameter", param=typed)
            elif name in _UNUSED:
                notes.append(f"{typed} is not used: {_UNUSED[name]}.")
            elif not options:
                advice = suggest(name[:100], [*PARAMETERS, *_SYNONYMS])
                raise RequestError(f"{typed[:100]} is not a parameter. {advice}", param=typed[:100])
        return replace(self, parameters=parameters), notes

    def applied(self, request: R) -> R:
        """What the request says itself comes first."""
        if self.changes_nothing:
            return request
        changes: dict[str, Any] = {"preset": self.name, "adapters": self.adapters}
        if isinstance(request, Generate | Tokenize) and isinstance(request.prompt, Chat):
            changes["prompt"] = self._chat(request.prompt)
        if isinstance(request, Generate):
            changes |= self._defaults(request)
        return replace(request, **changes)

    def _chat(self, chat: Chat) -> Chat:
        if not (own := chat.messages):
            return chat
        count = next((n for n, message in enumerate(own) if message.role != "system"), len(own))
        texts = self.system, *(each.content for each in self.messages if each.role == "system")
        text = "\n\n".join(dict.fromkeys(filter(None, texts)))
        system = own[:count] or (Message("system", text),) * bool(text)
        turns = (each for each in self.messages if each.role != "system")
        return replace(chat, messages=(*system, *turns, *own[count:]))

    def _defaults(self, request: Generate) -> dict[str, Any]:
        given, chosen = self.parameters, request.chosen
        names = set(Sampling.__struct_fields__).intersection(given)
        names -= names if chosen is None else chosen
        names -= set() if request.sampling.seed is None else {"seed"}
        chat = request.prompt if isinstance(request.prompt, Chat) else Chat(messages=())
        if _FORMS & (chosen or set()) or chat.tools or chat.schema is not None:
            names -= _FORMS
        values = {name: msgspec.convert(given[name], PARAMETERS[name]) for name in names}
        if values.get("seed") == -1:
            values["seed"] = None
        if (limit := given.get("max_tokens")) is not None and limit < 1:
            limit = _NO_LIMIT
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


def look_up(name: str, presets: Sequence[Preset]) -> Preset | None:
    """In any letter case, and with Ollama's tag or without."""
    found = {each.name: each for each in reversed(presets) if each.name != ANY}
    return found.get(match(name, found) or match(name.removesuffix(LATEST), found) or "")


def plain(model: str, presets: Iterable[Preset]) -> Preset:
    """What the model's own id gives."""
    own = (each for each in presets if each.name == each.model == model)
    return next(own, Preset(name=model, model=model))


def aliases(presets: Sequence[Preset]) -> dict[str, tuple[str, ...]]:
    """By model, the other names that give just what its id gives."""
    own = {each.model: each for each in presets if each.name == each.model}
    found: dict[str, tuple[str, ...]] = {}
    for each in (each for each in presets if each.name != each.model):
        if each.does_as(own[each.model]) if each.model in own else each.changes_nothing:
            found[each.model] = (*found.get(each.model, ()), each.name)
    return found


def permitted(limits: Limits, presets: Sequence[Preset]) -> tuple[Preset, ...]:
    """A model's id and its aliases stand for each other. Any other preset must be named."""
    others = aliases(presets)

    def allowed(preset: Preset) -> bool:
        alike = preset.model, *others.get(preset.model, ())
        return limits.allows(preset.name, alike if preset.name in alike else ())

    return tuple(filter(allowed, presets))


def _value(typed: str, name: str, raw: object) -> object:
    """As JSON would give it back."""
    kind = PARAMETERS[name]
    if takes_many(name):
        raw = [raw] if isinstance(raw, str) else raw
    elif kind in (Whole, float):
        raw = _number(raw)
    try:
        value: Any = msgspec.convert(raw, kind, strict=False)
    except msgspec.ValidationError:
        noun = {Whole: "a whole number", float: "a number", bool: "true or false"}.get(kind, "text")
        message = f"{typed} is {raw!r:.100}, but must be {noun}."
        raise RequestError(message, param=typed) from None
    if name == "top_k" and value < 0:
        return 0
    if name in RANGES and not RANGES[name][0] <= value <= RANGES[name][1]:
        message = f"{typed} is {value}, but must be from {RANGES[name][0]} to {RANGES[name][1]}."
        raise RequestError(message, param=typed)
    if name == "stop":
        check_stops(value)
    return list(value) if takes_many(name) else value


def _number(raw: object) -> object:
    for kind in (int, float) if isinstance(raw, str) else ():
        with suppress(ValueError):
            return kind(str(raw))
    return raw
