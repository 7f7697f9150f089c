"""Reads Ollama's Modelfile as a preset."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from stagemesh.config.settings import SETTINGS
from stagemesh.config.spelling import suggest
from stagemesh.config.values import convert, read_text
from stagemesh.errors import RequestError, UsageError
from stagemesh.presets import UNUSED_INSTRUCTIONS, Preset, parameter_named, takes_many
from stagemesh.requests import Adapter, Message

_INSTRUCTIONS = "FROM", "SYSTEM", "PARAMETER", "MESSAGE", "ADAPTER", *UNUSED_INSTRUCTIONS
_BLANK = re.compile(r"(?:\s+|#.*)*")
_WORD = re.compile(r'([^\s"]*)[^\S\n]*')
_END = r"[^\S\n]*(?:#[^\n]*)?(?=\n|\Z)"
_QUOTED = {q: re.compile(f"{q}(.*?){q}{_END}", re.DOTALL) for q in ('"""', '"')}
_BARE = re.compile(".*")
_COMMENT = re.compile(r"\s#(?:\s|$)")
_SWALLOWED = re.compile(rf'\n(?:{"|".join(_INSTRUCTIONS)}) [^\n]*"', re.IGNORECASE)


class _Line(NamedTuple):
    number: int
    instruction: str
    key: str
    """A parameter's name, or a message's role."""
    value: str


def read_modelfile(path: Path) -> tuple[Preset, list[str]]:
    """A preset with no name, whose `model` is a REF, and a sentence for each thing left out."""
    text, folder = read_text(path, "Modelfile"), path.absolute().parent
    fields: dict[str, Any] = {"model": "", "messages": (), "adapters": ()}
    parameters: dict[str, Any] = {}
    notes: list[str] = []
    for number, instruction, key, value in _lines(text, path):
        where = f"{path}, line {number}"
        if instruction == "SYSTEM":
            fields["system"] = value
        elif instruction == "MESSAGE":
            if key not in ("system", "user", "assistant"):
                raise UsageError(f"{where}: a MESSAGE's role must be system, user or assistant.")
            fields["messages"] += (Message(key, value),)  # type: ignore[arg-type]
        elif instruction == "PARAMETER":
            try:
                Preset(name="", model="").tuned({key: value})
            except RequestError as error:
                raise UsageError(f"{where}: {error}") from None
            many = takes_many(parameter_named(key))
            parameters[key] = [*parameters.get(key, ()), value] if many else value
        elif instruction in UNUSED_INSTRUCTIONS:
            notes.append(UNUSED_INSTRUCTIONS[instruction])
        else:
            ref = convert(SETTINGS["model"], value, f"{where}: {instruction}", folder)
            if instruction == "ADAPTER":
                fields["adapters"] += (Adapter(ref),)
            elif fields["model"]:
                notes.append(f"FROM {value} is not used: name a projector with --mmproj.")
            else:
                fields["model"] = ref
    preset, unused = Preset(name="", **fields).tuned(parameters)
    return preset, [*dict.fromkeys(notes), *unused]


def _lines(text: str, path: Path) -> Iterator[_Line]:
    at, number = 0, 1

    def take(pattern: re.Pattern[str]) -> re.Match[str] | None:
        nonlocal at, number
        if found := pattern.match(text, at):
            at, number = found.end(), number + found[0].count("\n")
        return found

    def word() -> str:
        return found[1] if (found := take(_WORD)) else ""

    while take(_BLANK) and at < len(text):
        first, instruction = number, word().upper()
        where = f"{path}, line {first}"
        if instruction not in _INSTRUCTIONS:
            raise UsageError(
                f"{where}: {instruction[:40]!r} is not an instruction. "
                f'{suggest(instruction[:40], _INSTRUCTIONS)} Text of several lines goes in """.'
            )
        key = word().lower() if instruction in ("PARAMETER", "MESSAGE") else ""
        if quote := next((each for each in _QUOTED if text.startswith(each, at)), ""):
            found = take(_QUOTED[quote])
            if not found or (quote == '"' and _SWALLOWED.search(found[1])):
                raise UsageError(f"{where}: its {quote} is not closed at the end of a line.")
            value = found[1]
        else:
            value = found[0] if (found := take(_BARE)) else ""
            if instruction in ("FROM", "ADAPTER", "PARAMETER"):  # in prose, a # is text
                value = _COMMENT.split(value)[0]
            if not (value := value.strip()):
                raise UsageError(f"{where}: {instruction} has no value.")
        yield _Line(first, instruction, key, value)
