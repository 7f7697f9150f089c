"""Reads the grammars that llama.cpp makes of a template's format, in which schemas are holes."""

import re
from collections.abc import Iterator, Mapping
from functools import cache

from stagemesh_llama.grammar.rules import (
    ANY,
    Mark,
    Node,
    Ref,
    Scan,
    Series,
    Writer,
    character,
    parse,
)

_WORD = re.compile(
    r'"(?P<literal>(?:\\.|[^"\\])*)"'
    r"|\[(?P<members>(?:\\.|[^]\\])+)\]"
    r"|(?P<tokens>!?<\[[\d,-]+\]>)"
    r"|(?P<mark>[()|*+?]|\{[\d,]+\})"
    r"|(?P<name>[A-Za-z0-9-]+)"
    r"|\.",
    re.DOTALL,
)
_ESCAPE = re.compile(r"\\(?:x..|u.{4}|U.{8}|.)|.", re.DOTALL)
_SCAN = re.compile(r"until-\d+|trigger")
"""llama.cpp's names for its automata. Their other states add a number."""


def named_tokens(rules: Mapping[str, str]) -> set[int]:
    bodies = (body for body in rules.values() if "<[" in body)
    words = (word["tokens"] for body in bodies for word in _WORD.finditer(body))
    return {token for word in words if word for token in _ids(word)}


class Gbnf:
    """`holes` gives what stands for the rules that `rules` lacks."""

    def __init__(self, rules: Mapping[str, str], holes: Mapping[str, Node], writer: Writer) -> None:
        self._rules = rules
        self._holes = holes
        self._named = sorted(named_tokens(rules))
        self._writer = writer
        self.rule = cache(self._read)
        self._literal = cache(self._spell)

    def _read(self, name: str) -> Node:
        if name in self._holes:
            return self._holes[name]
        if not _SCAN.fullmatch(name):
            return parse(self._words(name))
        states: dict[str, tuple[tuple[Series, str | None], ...]] = {}
        unread = [name]
        while unread:
            if (state := unread.pop()) not in states:
                ways = [_way(option, name) for option in parse(self._words(state)).options]
                states[state] = tuple(ways)
                unread += [target for _, target in ways if target]
        return Scan(states)

    def _words(self, name: str) -> Iterator[Node | Mark]:
        for word in _WORD.finditer(self._rules[name]):
            match word.lastgroup:
                case "literal":
                    yield self._literal(word["literal"])
                case "members":
                    yield _class(word["members"])
                case "tokens":
                    yield self._tokens(word["tokens"])
                case "mark":
                    yield Mark(word[0])
                case "name":
                    yield Ref(word[0])
                case _:
                    yield ANY

    def _spell(self, literal: str) -> Node:
        characters = [character(unescaped(each)) for each in _ESCAPE.findall(literal)]
        return (
            Series(tuple(characters))
            if len(characters) < 2
            else self._writer.define(" ".join(characters))
        )

    def _tokens(self, word: str) -> str:
        """Of two terminals that hold one token, llguidance follows only one. So none overlap."""
        ids = set(_ids(word))
        negated = word.startswith("!")
        options = [f"<[{token}]>" for token in self._named if (token in ids) != negated]
        if negated:
            options.append(f"<[^{','.join(map(str, self._named))}]>")
        return self._writer.define(" | ".join(map(self._writer.define, options)))


def _way(option: Series, scan: str) -> tuple[Series, str | None]:
    match option.items:
        case (*before, Ref(name)) if re.fullmatch(rf"{scan}(-\d+)?", name):
            return Series(tuple(before)), name
    return option, None


def _ids(word: str) -> Iterator[int]:
    for run in word.strip("!<[]>").split(","):
        first, _, last = run.partition("-")
        yield from range(int(first), int(last or first) + 1)


@cache
def _class(members: str) -> str:
    negation = "^" if members.startswith("^") else ""
    parts = _ESCAPE.findall(members.removeprefix("^"))
    if len(parts) == 1 and not negation:
        return character(unescaped(parts[0]))
    written = [
        "-" if part == "-" and 0 < index < len(parts) - 1 else f"\\x{{{ord(unescaped(part)):x}}}"
        for index, part in enumerate(parts)
    ]
    return f"/[{negation}{''.join(written)}]/"


def unescaped(written: str) -> str:
    """One character, as a literal or a class has it."""
    if not (escape := written[1:]):
        return written
    if len(escape) > 1:
        return chr(int(escape[1:], 16))
    return {"n": "\n", "r": "\r", "t": "\t"}.get(escape, escape)
