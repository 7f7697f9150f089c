"""llama.cpp's `samplers`: the steps of sampling that apply, in their order."""

from typing import Any

from stagemesh import Sampling
from stagemesh_openai.errors import unsupported

_NAMES = {
    "e": "penalties",
    "d": "dry",
    "s": "top_n_sigma",
    "k": "top_k",
    "y": "typ_p",
    "p": "top_p",
    "m": "min_p",
    "x": "xtc",
    "i": "infill",
    "t": "temperature",
}
"""By llama.cpp's letter for each."""
_ABSENT = "af"
"""The field that turns adaptive-p on is refused, and llama.cpp has dropped tail-free sampling."""
_LETTERS = {name.replace("_", ""): letter for letter, name in _NAMES.items()}
_LETTERS |= {"nucleus": "p", "temp": "t", "typ": "y", "typical": "y", "typicalp": "y"}
_LETTERS |= {"adaptivep": "a", "tfsz": "f", "tfs": "f"}


def settings_for(samplers: str | list[str]) -> dict[str, Any]:
    """Fields of `Sampling`. SillyTavern's lists may have a step under its old name and its new."""
    letters = list(samplers[: len(_LETTERS)])
    if isinstance(samplers, list):
        names = (name.lower().replace("_", "").replace("-", "") for name in letters)
        letters = [_LETTERS.get(name, "?") for name in names]
    order = "".join(letter for letter in dict.fromkeys(letters) if letter not in _ABSENT)
    if len(samplers) > len(letters) or set(order) - _NAMES.keys():
        raise unsupported("samplers", f"it may list only {', '.join(_NAMES.values())}")
    return {"order": order, "infill": "i" in order}


def names_in(sampling: Sampling) -> list[str]:
    return [_NAMES[letter] for letter in sampling.order if letter != "i" or sampling.infill]
