"""Holds a custom tool's `input` to its Lark grammar.

In most formats that input stands inside a JSON string. llguidance cannot escape a grammar, so it is
read here, down to single characters, each of which is then written as JSON would write it.
"""

import re
from collections.abc import Callable, Iterator
from functools import cache

import msgspec

from stagemesh_llama.grammar.rules import (
    Choice,
    Mark,
    Node,
    Ref,
    Repeat,
    Scan,
    Series,
    Writer,
    character,
    parse,
)

_LARK = re.compile(
    r"[ \t\r]+|(?://|#)[^\n]*|->[ \t]*\w+"
    r"|(?P<defined>^[ \t]*[?!]?(?P<new>[\w-]+)[ \t]*:)"
    r"|^[ \t]*%import[ \t]+common(?:\.(?P<one>\w+)(?![ \t]*->)|[ \t]*\((?P<several>[\w, ]+)\))"
    r'|"(?P<low>.)"[ \t]*\.\.[ \t]*"(?P<high>.)"'
    r'|(?P<literal>"(?:\\.|[^"\\])*")(?!i\b)'
    r"|/(?P<regex>(?:\\.|[^/\\])+)/(?P<flags>[a-z]*)"
    r"|~[ \t]*(?P<least>\d+)(?:[ \t]*\.\.[ \t]*(?P<most>\d+))?"
    r"|(?P<mark>[][()|*+?]|\{\d*,?\d*\})"
    r"|(?P<name>[\w-]+)|\n|(?P<unknown>.)",
    re.MULTILINE,
)
_REGEX = re.compile(
    r"(?P<count>[*+?]|\{\d+,?\d*\})\??"
    r"|(?P<open>\((?:\?:|\?P?<\w+>|(?!\?)))|(?P<mark>[)|])"
    r"|\A\^|\$\Z"
    r"|(?P<set>\[\^?\]?(?:\\.|[^]\\])*\]|\\[dwsDWS]|\.)"
    r"|(?P<single>\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\[nrtf]|\\\W|[^\\(^$])"
    r"|(?P<unknown>.)",
    re.DOTALL,
)
_UNSIGNED = r"(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?".replace(r"\d", "[0-9]")
_COMMON = {
    "CR": r"\r",
    "LF": r"\n",
    "NEWLINE": r"(\r?\n)+",
    "WS": r"[ \t\f\r\n]+",
    "WS_INLINE": r"[ \t]+",
    "DIGIT": "[0-9]",
    "HEXDIGIT": "[0-9a-fA-F]",
    "INT": "[0-9]+",
    "SIGNED_INT": "[+-]?[0-9]+",
    "NUMBER": _UNSIGNED,
    "SIGNED_NUMBER": f"[+-]?{_UNSIGNED}",
    "LETTER": "[A-Za-z]",
    "WORD": "[A-Za-z]+",
    "CNAME": "[A-Za-z_][A-Za-z0-9_]*",
    "ESCAPED_STRING": r'"([^"\\]|\\.)*"',
}
_ESCAPED = '"\\\n\r\t'
_SPACE = Repeat("/[ \\n]/", 0, 8)


class UnreadableError(Exception):
    """The grammar has something that is not read here."""


def as_text(lark: str, writer: Writer) -> str:
    """Lark for the input as it is."""
    return writer.write("start", _Reader(lark, quoted=False).rule)


def as_arguments(lark: str, writer: Writer) -> Node:
    """The call's JSON object."""
    text = writer.write("start", _Reader(lark, quoted=True).rule)
    key = Series(tuple(map(character, '"input"')))
    return Series(
        ('"{"', _SPACE, key, _SPACE, '":"', _SPACE, '"\\""', text, '"\\""', _SPACE, '"}"')
    )


def with_text(argument: Node, rule: Callable[[str], Node], text: str) -> Node:
    """An argument in a format of tags, with `text` where any text was allowed."""
    match argument:
        case Ref(name) if (changed := with_text(rule(name), rule, text)) != rule(name):
            return changed
        case Series(items):
            return Series(tuple(with_text(item, rule, text) for item in items))
        case Choice((only,)):
            return Choice((Series(tuple(with_text(item, rule, text) for item in only.items)),))
        case Scan(states):
            # What ends the text is the shortest way out.
            paths: list[tuple[str | None, tuple[Node, ...]]] = [(next(iter(states)), ())]
            for state, path in paths:
                if state is None:
                    return Series((text, *path))
                seen = {each for each, _ in paths}
                paths += [(to, (*path, way)) for way, to in states[state] if to not in seen]
    return argument


class _Reader:
    def __init__(self, lark: str, *, quoted: bool) -> None:
        self._quoted = quoted
        self._words: dict[str, list[Node | Mark]] = {}
        self.rule = cache(self._parse)
        words: list[Node | Mark] = []
        for word in _LARK.finditer(re.sub(r"(?m)^[ \t]+", "", lark)):
            if word["defined"]:
                words = self._words[word["new"]] = []
            elif imported := word["one"] or word["several"]:
                for name in _COMMON.keys() & imported.replace(",", " ").split():
                    self._words[name] = list(self._regex(_COMMON[name], ""))
            else:
                words += self._word(word)

    def _parse(self, name: str) -> Node:
        if name not in self._words:
            raise UnreadableError(f"{name} is not defined")
        return parse(self._words[name])

    def _word(self, word: re.Match[str]) -> Iterator[Node | Mark]:
        if word["unknown"]:
            raise UnreadableError(f"it has {word.string[word.start() :].split()[0][:20]!r}")
        if word["low"]:
            yield self._set(f"[{re.escape(word['low'])}-{re.escape(word['high'])}]")
        elif word["literal"]:
            try:
                yield Series(tuple(map(self._single, msgspec.json.decode(word["literal"]))))
            except msgspec.DecodeError:
                raise UnreadableError(f"it has the string {word['literal'][:20]}") from None
        elif word["regex"]:
            yield parse(self._regex(word["regex"], word["flags"]))
        elif word["least"]:
            yield Mark(f"{{{word['least']},{word['most'] or word['least']}}}")
        elif word["mark"]:
            yield from map(Mark, {"[": ["("], "]": [")", "?"]}.get(word[0], [word[0]]))
        elif word["name"]:
            yield Ref(word[0])

    def _regex(self, source: str, flags: str) -> Iterator[Node | Mark]:
        if source.startswith("(?s)"):
            source, flags = source.removeprefix("(?s)"), flags + "s"
        if set(flags) - {"s"}:
            raise UnreadableError(f"a regex has the flags {flags}")
        for word in _REGEX.finditer(source):
            match word.lastgroup:
                case "count" | "mark":
                    yield Mark(word[word.lastgroup])
                case "open":
                    yield Mark("(")
                case "set":
                    yield self._set({".": r"[\s\S]" if flags else r"[^\n]"}.get(word[0], word[0]))
                case "single":
                    coded = word[0][1:2].isalpha()
                    text = word[0].encode().decode("unicode_escape") if coded else word[0][-1]
                    yield self._single(text)
                case "unknown":
                    raise UnreadableError(f"a regex has {source[word.start() :][:4]!r}")

    def _single(self, text: str) -> str:
        if not self._quoted or not (text in _ESCAPED or text < " "):
            return character(text)
        return f"/{_json_escape(text)}/"

    def _set(self, source: str) -> str:
        if not self._quoted:
            return f"/{source}/"
        try:
            escapes = [_json_escape(each) for each in _ESCAPED if re.fullmatch(source, each)]
        except re.error:
            raise UnreadableError(f"a regex has {source[:20]!r}") from None
        return "/" + "|".join([rf'[{source}&&[^"\\\x00-\x1f]]', *escapes]) + "/"


def _json_escape(text: str) -> str:
    return msgspec.json.encode(text).decode()[1:-1].replace("\\", "\\\\")
