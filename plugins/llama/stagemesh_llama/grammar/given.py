"""A request's own form for its answer: GBNF as people write it, or a bare JSON schema."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import NoReturn

import msgspec

from stagemesh import Chat, RequestError
from stagemesh_llama.grammar.constraint import (
    Compiler,
    Constraint,
    Format,
    Rehearse,
    fault_in,
    refusal_of,
)
from stagemesh_llama.grammar.gbnf import Gbnf, named_tokens, unescaped
from stagemesh_llama.grammar.loops import Loops
from stagemesh_llama.grammar.rules import Writer
from stagemesh_llama.grammar.schemas import Schema

Encode = Callable[[str], Sequence[int]]

_HEX = "[0-9a-fA-F]"
_CHARACTER = rf'\\(?:x{_HEX}{{2}}|(?:u|U000{_HEX}|U0010){_HEX}{{4}}|[]["\\nrt-])|[^\\]'
_MEMBER = re.compile(f"({_CHARACTER})(?:-({_CHARACTER}))?")
_WORD = re.compile(
    r"\s+|#[^\r\n]*"
    r"|(?P<defined>[\w-]+)\s*::="
    r"|(?P<name>[\w-]+)"
    r'|"(?P<literal>(?:\\.|[^"\\])*)"'
    r"|\[(?P<members>(?:\\.|[^]\\])*)\]"
    r"|(?P<tokens>!?<[^>\n]+>)"
    r"|(?P<count>[*+?]|\{\s*(?P<least>\d{1,9})\s*(?:,\s*(?P<most>\d{1,9})?\s*)?\})"
    r"|(?P<mark>[()|.])"
    r"|(?P<unknown>.)",
    re.ASCII | re.DOTALL,
)
_IDS = re.compile(r"<\[(\d{1,9}(?:-\d{1,9})?(?:,\d{1,9}(?:-\d{1,9})?)*)\]>")


def schema_in(text: str) -> Schema:
    """As in llama.cpp, an empty one asks for any object."""
    try:
        return msgspec.json.decode(text, type=Schema) or {"type": "object"}
    except (msgspec.DecodeError, RecursionError) as error:
        message = f"json_schema is not a JSON object: {error}."
        raise RequestError(message, code="invalid_schema", param="json_schema") from None


def constraint_of(
    grammar: str, json_schema: str, encode: Encode, size: int, rehearse: Rehearse
) -> Constraint:
    """It allows no control token that it does not name, since the text would not show one."""
    param = "grammar" if grammar else "json_schema"
    try:
        if grammar:
            return _of_rules(_Reader(grammar, encode, size).rules(), rehearse)
        compiler = Compiler(Chat(messages=(), schema=schema_in(json_schema)), (), rehearse, param)
        return compiler.compile([Format({}, {"root": (None, ())})], Constraint(visible=()))
    except RecursionError:
        message = f"{param} is nested too deeply. Simplify it."
        raise RequestError(message, code="limit_exceeded", param=param) from None


def _of_rules(rules: dict[str, str], rehearse: Rehearse) -> Constraint:
    writer = Writer()
    writer.add("start", writer.write("root", Loops(Gbnf(rules, {}, writer).rule).rule))
    made = Constraint(grammars=["\n".join(writer.lines)], visible=sorted(named_tokens(rules)))
    if fault := fault_in(made, rehearse):
        raise refusal_of("grammar", fault)
    return made


class _Reader:
    """Checks GBNF, and writes its rules as llama.cpp writes those that `Gbnf` takes on trust."""

    def __init__(self, text: str, encode: Encode, size: int) -> None:
        self._text = text.removeprefix("\ufeff")
        self._encode = encode
        self._size = size
        self._at = 0
        self._names = {"root": "root"}
        """Some names mean more to `Gbnf`, so rules are numbered."""
        self._uses: dict[str, int] = {}

    def rules(self) -> dict[str, str]:
        bodies: dict[str, list[re.Match[str]]] = {}
        body = None
        for word in _WORD.finditer(self._text):
            self._at = word.start()
            if word["defined"]:
                body = bodies[word["defined"]] = []
            elif word.lastgroup and body is None:
                self._refuse("a rule must begin with NAME ::=")
            elif word.lastgroup and body is not None:
                body.append(word)
        if "root" not in bodies:
            self._at = 0
            self._refuse("it has no rule named root, which is where an answer starts")
        rules = {self._name(name): " ".join(self._words(each)) for name, each in bodies.items()}
        for name, at in self._uses.items():
            if name not in bodies:
                self._at = at
                self._refuse(f"no rule is named {name[:64]}")
        return rules

    def _name(self, name: str) -> str:
        return self._names.setdefault(name, f"rule{len(self._names)}")

    def _words(self, words: Sequence[re.Match[str]]) -> Iterator[str]:
        opened, previous = [], "|"
        for word in words:
            self._at = word.start()
            if word[0] == "(":
                opened.append(self._at)
            elif word[0] == ")":
                if not opened:
                    self._refuse("this bracket closes nothing")
                opened.pop()
            elif word["count"] and previous in ("(", "|"):
                self._refuse(f"{word[0]} follows nothing that it could repeat")
            yield (previous := self._word(word))
        if opened:
            self._at = opened[-1]
            self._refuse("this bracket is never closed")

    def _word(self, word: re.Match[str]) -> str:
        match word.lastgroup:
            case "name":
                self._uses.setdefault(word[0], self._at)
                return self._name(word[0])
            case "literal":
                self._check_escapes(word["literal"])
            case "members":
                return self._class(word["members"])
            case "tokens":
                return "!" * word[0].startswith("!") + self._tokens(word[0].removeprefix("!"))
            case "count":
                if word["most"] and int(word["most"]) < int(word["least"]):
                    self._refuse(f"the counts in {word[0]} are in the wrong order")
                return "".join(word[0].split())
            case "unknown":
                unclosed = word[0] in '"[<{'
                self._refuse(
                    f"{word[0]!r} is {'not closed as it must be' if unclosed else 'not GBNF'}"
                )
        return word[0]

    def _check_escapes(self, text: str) -> None:
        for found in re.finditer(f"(?s){_CHARACTER}|(..)", text):
            if found[1] or 0xD800 <= ord(unescaped(found[0])) < 0xE000:
                self._refuse(f"{text[found.start() :][:10]} does not start with a valid escape")

    def _class(self, members: str) -> str:
        """Every character is escaped, so that only a range has a hyphen."""
        negation, members = "^" * members.startswith("^"), members.removeprefix("^")
        self._check_escapes(members)
        runs = [[ord(unescaped(end)) for end in ends if end] for ends in _MEMBER.findall(members)]
        if not runs or any(run != sorted(run) for run in runs):
            self._refuse("a class must have characters, and a range must start with its lowest")
        written = ("-".join(f"\\U{end:08x}" for end in run) for run in runs)
        return f"[{negation}{''.join(written)}]"

    def _tokens(self, word: str) -> str:
        if not (found := _IDS.fullmatch(word)):
            if len(ids := self._encode(word)) != 1:
                self._refuse(f"{word[:64]} is not one of this model's tokens")
            return f"<[{ids[0]}]>"
        for run in found[1].split(","):
            first, _, last = run.partition("-")
            if not int(first) <= int(last or first) < self._size:
                self._refuse(f"it names tokens {run}, but ids run from 0 to {self._size - 1}")
        return word

    def _refuse(self, fault: str) -> NoReturn:
        line = self._text.count("\n", 0, self._at) + 1
        message = f"The grammar cannot be read, at line {line}: {fault}."
        raise RequestError(message, code="invalid_schema", param="grammar")
