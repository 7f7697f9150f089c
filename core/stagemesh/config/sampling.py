"""A model's settings for sampling. Their ranges hold for requests too."""

from pathlib import Path
from typing import Annotated, Any, Self

from msgspec import Struct
from msgspec.structs import replace

from stagemesh.config.options import Option, Topic, declared
from stagemesh.config.values import read_text
from stagemesh.errors import UsageError
from stagemesh.requests import Sampling

MAX_BREAKERS, MAX_BREAKER_BYTES = 64, 40
"""llama.cpp's DRY would drop the rest."""

_MOST = 2**31 - 1
_IN_GGUF = "temperature top_k top_p min_p repeat_penalty repeat_last_n"
_IN_GGUF += " xtc_probability xtc_threshold"
_GRAMMARS = "grammar", "grammar_file", "json_schema", "json_schema_file"


def _number(name: str, summary: str, low: float, high: float | None, alias: str = "") -> Option:
    unset = "the model's, or else " * (name in _IN_GGUF.split()) + f"{getattr(Sampling(), name):g}"
    return Option(Topic.SAMPLING, "N", summary, unset, low, high, f"sampling.{name}", alias)


def _text(name: str, metavar: str, summary: str) -> Option:
    return Option(Topic.SAMPLING, metavar, summary, key=f"sampling.{name}")


def _parse_breaker(text: str) -> str:
    text = text.replace("\\n", "\n").replace("\\t", "\t")
    if len(text.encode()) > MAX_BREAKER_BYTES:
        raise ValueError(f"at most {MAX_BREAKER_BYTES} bytes")
    return text


class SamplingSettings(Struct, frozen=True, kw_only=True):
    temperature: Annotated[float | None, _number("temperature", "0 is greedy.", 0, 100)] = None
    top_k: Annotated[
        int | None, _number("top_k", "Sample among this many tokens. 0 is all.", 0, None)
    ] = None
    top_p: Annotated[
        float | None, _number("top_p", "Among the likeliest that sum to this chance.", 0, 1)
    ] = None
    min_p: Annotated[
        float | None, _number("min_p", "The least share of the best token's chance.", 0, 1)
    ] = None
    typical_p: Annotated[
        float | None,
        _number("typical_p", "Among the most typical that sum to this chance.", 0, 1, "typical"),
    ] = None
    top_n_sigma: Annotated[
        float | None,
        _number(
            "top_n_sigma",
            "Among those within so many standard deviations of the best logit. 0 is all.",
            -1,
            100,
            "top_nsigma",
        ),
    ] = None
    xtc_probability: Annotated[
        float | None, _number("xtc_probability", "How often XTC drops the top choices.", 0, 1)
    ] = None
    xtc_threshold: Annotated[
        float | None, _number("xtc_threshold", "The chance that makes a top choice.", 0, 1)
    ] = None
    dynatemp_range: Annotated[
        float | None,
        _number("dynatemp_range", "How far entropy may move the temperature.", 0, 100),
    ] = None
    dynatemp_exponent: Annotated[
        float | None,
        _number("dynatemp_exponent", "The power of that entropy.", 0, 100, "dynatemp_exp"),
    ] = None
    repeat_penalty: Annotated[
        float | None, _number("repeat_penalty", "Divides the logits of recent tokens.", 0.01, 100)
    ] = None
    repeat_last_n: Annotated[
        int | None, _number("repeat_last_n", "How many are recent. -1 is all.", -1, None)
    ] = None
    frequency_penalty: Annotated[
        float | None, _number("frequency_penalty", "For each use of a token in the answer.", -2, 2)
    ] = None
    presence_penalty: Annotated[
        float | None, _number("presence_penalty", "For any use of it.", -2, 2)
    ] = None
    dry_multiplier: Annotated[
        float | None,
        _number("dry_multiplier", "DRY's penalty for a token that extends a repeat.", 0, 100),
    ] = None
    dry_base: Annotated[
        float | None, _number("dry_base", "Its factor for each further token.", 1, 100)
    ] = None
    dry_allowed_length: Annotated[
        int | None, _number("dry_allowed_length", "The longest repeat that is free.", 0, None)
    ] = None
    dry_penalty_last_n: Annotated[
        int | None,
        _number("dry_penalty_last_n", "How many tokens DRY looks at. -1 is all.", -1, None),
    ] = None
    dry_sequence_breakers: Annotated[
        tuple[str, ...],
        Option(
            Topic.SAMPLING,
            "STRING",
            "Text that no repeat crosses, or `none`. `\\n` is a line break.",
            "a line break, colon, quote and asterisk",
            key="sampling.dry_sequence_breakers",
            alias="dry_sequence_breaker",
            parse=_parse_breaker,
        ),
    ] = ()
    grammar: Annotated[str | None, _text("grammar", "GBNF", "A grammar for answers.")] = None
    grammar_file: Annotated[
        Path | None, _text("grammar_file", "FILE", "The same, from a file.")
    ] = None
    json_schema: Annotated[
        str | None, _text("json_schema", "JSON", "A JSON schema for answers.")
    ] = None
    json_schema_file: Annotated[
        Path | None, _text("json_schema_file", "FILE", "The same, from a file.")
    ] = None
    reasoning_budget: Annotated[
        int | None,
        _number(
            "reasoning_budget",
            "The most tokens of reasoning before the answer. -1 is no limit.",
            -1,
            _MOST,
        ),
    ] = None

    def read(self) -> Self:
        """With its file's text in the file's place. It blocks, and may raise `UsageError`."""
        if len(given := [name for name in _GRAMMARS if getattr(self, name)]) > 1:
            flags = " and ".join(SAMPLING_SETTINGS[name].flags[0] for name in given)
            raise UsageError(f"{flags} each give the answers a form. Keep one.")
        if (count := len(self.dry_sequence_breakers)) > MAX_BREAKERS:
            raise UsageError(f"DRY has {count} sequence breakers. Give at most {MAX_BREAKERS}.")
        if not (path := self.grammar_file or self.json_schema_file):
            return self
        name = given[0].removesuffix("_file")
        if not (text := read_text(path, "grammar" if self.grammar_file else "schema")).strip():
            raise UsageError(f"{path} is empty. Is it the right file?")
        return replace(self, **{name: text, given[0]: None})

    def chosen(self) -> dict[str, Any]:
        """The fields of `Sampling` that it sets, once it has been read."""
        values = {name: getattr(self, name) for name in SAMPLING_SETTINGS if "_file" not in name}
        chosen = {name: value for name, value in values.items() if value not in (None, ())}
        none = self.dry_sequence_breakers == ("none",)
        return chosen | ({"dry_sequence_breakers": ()} if none else {})


SAMPLING_SETTINGS = {setting.name: setting for setting in declared(SamplingSettings)}
RANGES = {
    name: (setting.option.low, setting.option.high or _MOST)
    for name, setting in SAMPLING_SETTINGS.items()
    if setting.option.low is not None
}
