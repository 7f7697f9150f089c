"""The sampling that a GGUF recommends, under its keys `general.sampling.*`."""

import math
from collections.abc import Mapping

import structlog

log = structlog.get_logger()

_FIELDS: dict[str, tuple[str, float, float]] = {
    "temp": ("temperature", 0, 100),
    "top_k": ("top_k", 0, 2**31 - 1),
    "top_p": ("top_p", 0, 1),
    "min_p": ("min_p", 0, 1),
    "xtc_probability": ("xtc_probability", 0, 1),
    "xtc_threshold": ("xtc_threshold", 0, 1),
    "penalty_repeat": ("repeat_penalty", 0.01, 100),
    "penalty_last_n": ("repeat_last_n", -1, 2**31 - 1),
}
"""For each key, a field of `Sampling` and its range."""


def recommended(keys: Mapping[str, str]) -> dict[str, float]:
    fields, unused = {}, {}
    for key, text in keys.items():
        name, low, high = _FIELDS.get(key, ("", 0, 0))
        value = _number(text)
        if key in ("temp", "top_k") and value < 0:  # to llama.cpp, the same as 0
            value = 0
        if name and low <= value <= high:
            fields[name] = int(value) if key in ("top_k", "penalty_last_n") else value
        elif name or value != 0:
            unused[f"general.sampling.{key}"] = text
    if unused:
        log.warning("some of the model's own sampling settings cannot be used", settings=unused)
    return fields


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan
