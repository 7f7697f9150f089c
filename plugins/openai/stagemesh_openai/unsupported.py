"""Fields that would change the answer and are not honoured. Each is a 400 unless it is off."""

from collections.abc import Callable, Iterable, Mapping
from functools import cache

import msgspec
from msgspec import Raw, Struct

from stagemesh import Exchange, take_turn
from stagemesh_openai.errors import unsupported

_decode = msgspec.json.Decoder(float_hook=float).decode
"""A number that is too large for a float is still no error here."""
NULL = Raw(b"null")

Off = Callable[[object], bool]
"""Whether a value asks for nothing. Null and an empty list always do."""


def only(*values: object) -> Off:
    return lambda given: given in values


def at_most(limit: float) -> Off:
    return lambda given: isinstance(given, int | float) and given <= limit


EVERYWHERE: Mapping[str, Off] = {
    "grammar_lazy": only(False),
    "mirostat": only(0),
    "adaptive_target": lambda given: at_most(0)(given) and given != 0,
    "min_tokens": only(0),
    "post_sampling_probs": only(False),
    "preserved_tokens": only(),
    "reasoning_format": only("auto", "deepseek"),
    "reasoning_budget_message": only(""),
    "reasoning_budget_start_tag": only(""),
    "reasoning_budget_end_tag": only(""),
    "reasoning_budget_end_tags": only(),
}
ON_OPENAIS_ROUTES: Mapping[str, Off] = {
    "n_probs": only(0),
    "return_tokens": only(False),
    "n_indent": only(0),
    "t_max_predict_ms": at_most(0),
    "response_fields": only(),
}
WITHOUT_TEMPLATE: Mapping[str, Off] = {
    "reasoning_budget_tokens": only(-1),
    "thinking_budget_tokens": only(-1),
    "response_format": only({"type": "text"}),
}
ONE_CHOICE: Mapping[str, Off] = {"n": only(1), "n_cmpl": only(1), "logprobs": only(0)}


async def as_written(exchange: Exchange, names: Iterable[str]) -> dict[str, Raw]:
    """These fields, and those that no route has. The others, however many, become no objects.

    It comes before the body is parsed in full, and leaves that a turn of its own.
    """
    fields = exchange.parse(_only_these(tuple(dict.fromkeys((*EVERYWHERE, *names)))))
    await take_turn()
    return msgspec.structs.asdict(fields)


def refuse(written: Mapping[str, Raw], fields: Mapping[str, Off]) -> None:
    """Refuses these, and what no route has."""
    for field, is_off in {**EVERYWHERE, **fields}.items():
        if (value := _decode(written[field])) not in (None, []) and not is_off(value):
            raise unsupported(field)


@cache
def _only_these(names: tuple[str, ...]) -> type[Struct]:
    return msgspec.defstruct("Fields", [(name, Raw, NULL) for name in names])
