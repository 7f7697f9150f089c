"""The benchmark's prompts. No two in one run are alike, so no cache can replay an answer."""

import ast
import json
import random
import textwrap
from collections.abc import Callable, Iterator
from itertools import product
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

import stagemesh
from stagemesh.cli.completion import Messages
from stagemesh.config.values import read_text
from stagemesh.errors import UsageError

_NOUNS = ("invoice", "sensor", "garden", "ledger", "ticket", "parcel", "recipe", "lesson", "permit")
_SUBJECTS = ("lighthouse", "bicycle", "library", "volcano", "telescope", "glacier", "windmill")
_READERS = ("a child", "an engineer", "a historian", "a traveller", "a painter", "a shopkeeper")
_FORMS = ("a letter to", "a short lecture for", "a magazine article for", "a radio talk for")
_LONG_CHARACTERS = 11_000


def edit(dice: random.Random) -> Iterator[Messages]:
    """Small changes to real functions, which are stagemesh's own."""
    for file in _sources(dice):
        lines = file.read_text(encoding="utf-8").splitlines()
        for node in ast.walk(ast.parse("\n".join(lines))):
            if isinstance(node, ast.FunctionDef):
                code = textwrap.dedent("\n".join(lines[node.lineno - 1 : node.end_lineno]))
                if 500 <= len(code) <= 900:
                    task = f"Repeat this function in full, but call it `new_{node.name}`."
                    yield [_user(f"```python\n{code}\n```\n\n{task}")]


def long(dice: random.Random) -> Iterator[Messages]:
    """An edit after some 3,000 tokens of other code, as in an agent's first request."""
    code = "".join(file.read_text(encoding="utf-8") for file in _sources(dice))
    starts = range(0, len(code) - _LONG_CHARACTERS, _LONG_CHARACTERS)
    for start, (task,) in zip(starts, edit(dice), strict=False):
        shown = code[start : start + _LONG_CHARACTERS]
        yield [_user(f"{shown}\n\nThat was background.\n\n{task['content']}")]


def _sources(dice: random.Random) -> list[Path]:
    files = sorted(Path(stagemesh.__file__).parent.rglob("*.py"))
    dice.shuffle(files)
    return files


def tools(dice: random.Random) -> Iterator[Messages]:
    """An agent's second turn, whose calls repeat the first one's shape and a result's values."""

    def calls(names: list[str]) -> str:
        moves = ({"source": f"inbox/{name}", "target": f"archive/{name}"} for name in names)
        return "\n".join(json.dumps({"tool": "move_file", "arguments": move}) for move in moves)

    def listing(names: list[str]) -> dict[str, str]:
        return _user(f"list_files returned {json.dumps(names)}. Archive each of these files.")

    while True:
        names = [f"{noun}-{dice.randrange(100, 1000)}.csv" for noun in dice.sample(_NOUNS, 7)]
        yield [
            {"role": "system", "content": "You reply only with tool calls, as JSON, one a line."},
            listing(names[:2]),
            {"role": "assistant", "content": calls(names[:2])},
            listing(names[2:]),
        ]


def chat(dice: random.Random) -> Iterator[Messages]:
    """Free prose, in which there is little to guess."""
    choices = list(product(_FORMS, _READERS, _SUBJECTS))
    dice.shuffle(choices)
    for form, reader, subject in choices:
        yield [_user(f"Write {form} {reader} on how a {subject} works, and why it matters.")]


WORKLOADS: dict[str, Callable[[random.Random], Iterator[Messages]]] = {
    "edit": edit,
    "tools": tools,
    "chat": chat,
    "long": long,
}


class _Conversation(Struct):
    messages: Annotated[list[dict[str, Any]], Meta(min_length=1)]


def read_prompts(path: Path) -> list[Messages]:
    """One on each line: plain text or, in a `.jsonl` file, `{"messages": [...]}`."""
    prompts: list[Messages] = []
    seen: dict[str, int] = {}
    for number, line in enumerate(read_text(path, "prompt file").split("\n"), 1):
        if not (line := line.strip()):
            continue
        if (first := seen.setdefault(line, number)) != number:
            raise UsageError(
                f"Line {number} of {path} repeats line {first}, so a cache could replay its "
                "answer. Remove one."
            )
        if path.suffix.lower() != ".jsonl":
            prompts.append([_user(line)])
            continue
        try:
            prompts.append(msgspec.json.decode(line, type=_Conversation).messages)
        except (msgspec.DecodeError, RecursionError) as error:
            raise UsageError(
                f'Line {number} of {path} is not {{"messages": [...]}}: {error}.'
            ) from error
    if not prompts:
        raise UsageError(f"The prompt file {path} is empty. Write one prompt on each line.")
    return prompts


def _user(content: str) -> dict[str, str]:
    return {"role": "user", "content": content}
