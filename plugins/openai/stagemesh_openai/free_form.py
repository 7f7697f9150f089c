"""A custom tool takes free text. To the model it is a function of one string, `input`."""

import json
import re
from typing import Literal

from msgspec import Struct

from stagemesh import RequestError, Tool, mend_surrogates

MAX_GRAMMAR = 256 << 10

_PARAMETERS = {
    "type": "object",
    "properties": {"input": {"type": "string"}},
    "required": ["input"],
    "additionalProperties": False,
}
_OPENING = re.compile(r'\s*\{\s*"input"\s*:\s*"')
_WHOLE_CHARACTERS = re.compile(
    r"""(?: [^"\\]+
          | \\["\\/bfnrt]
          | \\u[dD][89abAB][0-9a-fA-F]{2} \\u[dD][c-fC-F][0-9a-fA-F]{2}
          | \\u[dD][89abAB][0-9a-fA-F]{2} (?= [^\\] | \\[^u] | \\u[^dD] | \\u[dD][^c-fC-F] )
          | \\u(?![dD][89abAB]) [0-9a-fA-F]{4}
        )*+""",
    re.VERBOSE,
)
"""Of a JSON string. The first half of a surrogate pair waits to see whether the second follows."""


class Grammar(Struct):
    syntax: Literal["lark", "regex"] = "lark"
    definition: str = ""


class Format(Grammar):
    """Chat completions nest the grammar, and responses do not."""

    type: Literal["text", "grammar"] = "text"
    grammar: Grammar | None = None


def tool(name: str, description: str, form: Format | None) -> Tool:
    given = (form.grammar or form) if form and form.type == "grammar" else Grammar()
    lark = given.definition
    if len(lark) > MAX_GRAMMAR:
        message = f"The grammar of the tool {name!r} is over the limit of {MAX_GRAMMAR >> 10} KiB."
        raise RequestError(message, code="limit_exceeded", param="tools")
    if lark and given.syntax == "regex":
        # Once escaped backslashes are spelt another way, any that is left begins an escape.
        pattern = lark.replace("\\\\", r"\x5c").replace(r"\/", "/").replace("\\\n", "\n")
        lark = "start: /{}/".format(pattern.replace("/", r"\/").replace("\n", r"\n"))
    description += "\n\nPut the tool's whole text in the argument `input`."
    if lark:
        description += f" It must match this {given.syntax} grammar:\n{given.definition}"
    return Tool(name, description.lstrip(), _PARAMETERS, lark)


def arguments(text: str) -> str:
    return json.dumps({"input": text}, ensure_ascii=False)


class InputReader:
    """Takes a call's arguments piece by piece, and gives the text of `input` as it comes."""

    def __init__(self) -> None:
        self._unread = ""
        self._opened = False

    def read(self, piece: str) -> str:
        self._unread += piece
        if not self._opened:
            if not (opening := _OPENING.match(self._unread)):
                return ""
            self._opened, self._unread = True, self._unread[opening.end() :]
        whole = _WHOLE_CHARACTERS.match(self._unread)
        assert whole is not None
        self._unread = self._unread[whole.end() :]
        text: str = json.loads(mend_surrogates(f'"{whole[0]}"'.encode()).decode(), strict=False)
        return text
