"""llama.cpp's `samplers`: the steps of sampling that apply, in their order."""

from typing import Any

from stagemesh_openai.errors import unsupported

_OFF: dict[str, dict[str, Any]] = {
    "e": {"repeat_penalty": 1.0, "frequency_penalty": 0.0, "presence_penalty": 0.0},
    "k": {"top_k": 0},
    "p": {"top_p": 1.0},
    "m": {"min_p": 0.0},
    "i": {},
    "t": {"temperature": 1.0},
}
"""By llama.cpp's letter for each step, in the order that they have here."""
_ABSENT = "dsyxa"
"""These do nothing, since the fields that would turn them on are refused."""
_LETTERS = {
    "penalties": "e",
    "topk": "k",
    "topp": "p",
    "nucleus": "p",
    "minp": "m",
    "infill": "i",
    "temperature": "t",
    "temp": "t",
    "dry": "d",
    "topnsigma": "s",
    "typp": "y",
    "typ": "y",
    "xtc": "x",
    "adaptivep": "a",
}


def settings_for(samplers: str | list[str]) -> dict[str, Any]:
    """The fields of `Sampling` that they overrule."""
    letters = list(samplers[: len(_LETTERS)])
    if isinstance(samplers, list):
        names = (name.lower().replace("_", "").replace("-", "") for name in letters)
        letters = [_LETTERS.get(name, "?") for name in names]
    ours = [letter for letter in letters if letter not in _ABSENT]
    if len(samplers) > len(letters) or ours != [letter for letter in _OFF if letter in ours]:
        order = "penalties, top_k, top_p, min_p, infill and temperature"
        raise unsupported("samplers", f"it may leave out any of {order}, but not reorder them")
    settings = {"infill": "i" in ours}
    for letter in _OFF.keys() - ours:
        settings |= _OFF[letter]
    return settings
