"""Makes a chat's grammar: its template's format, with its schemas in the holes."""

import re
from collections.abc import Callable, Mapping, Sequence

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from stagemesh import Chat, RequestError
from stagemesh_llama.binding import NativeError
from stagemesh_llama.grammar.custom import UnreadableError, as_arguments, as_text, with_text
from stagemesh_llama.grammar.gbnf import Gbnf, named_tokens
from stagemesh_llama.grammar.outline import Outline, Path
from stagemesh_llama.grammar.rules import Node, Writer
from stagemesh_llama.grammar.schemas import Rigour, Schema, compilable, part_of

COMPILE_SECONDS = 0.15
"""For one schema. The last stage compiles inside a frame, while the other sequences wait."""
SCHEMAS_AT_ONCE = 4
"""A request's tools may take as long as this many schemas."""


class Format(Struct, frozen=True):
    rules: dict[str, str]
    """GBNF, by name."""
    holes: dict[str, tuple[int | None, Path]]
    """The rules that are left out: a tool's number and a part of its outline, or the answer."""


class Constraint(Struct, frozen=True, kw_only=True):
    """What travels to the last stage: see `native/constraint.cpp`."""

    grammars: Sequence[str] = ()
    """In llguidance's dialect of Lark. The answer must fit one. They are followed side by side,
    because one lexer could not tell a JSON answer from a call that is bare JSON."""
    opening: Sequence[int] = ()
    """The end of the prompt, with which the grammar begins."""
    words: Sequence[str] = ()
    patterns: Sequence[str] = ()
    """If there are any words or patterns, the answer is free until it has one of them."""
    thinking_start: str = ""
    thinking_ends: Sequence[str] = ()
    visible: Sequence[int] | None = None
    """The only control tokens that it may have. Others would be missing from its text."""


Rehearse = Callable[[Constraint], float]
"""Compiles as the last stage will. It returns the seconds taken, or raises `NativeError`."""


class Compiler:
    def __init__(self, chat: Chat, outlines: Sequence[Outline], rehearse: Rehearse) -> None:
        self._chat = chat
        self._outlines = outlines
        self._rehearse = rehearse
        self._outlined: set[int] = set()
        """Tools that are held only to their outlines."""
        self._shallow = False
        """Each hole has only its type, so that all share a few schemas."""
        self.warnings: list[str] = []

    def compile(self, formats: Sequence[Format], rest: Constraint) -> Constraint:
        """`rest` with a grammar for each of the formats."""
        if rest.visible is not None:
            named = (named_tokens(each.rules) for each in formats)
            rest = replace(rest, visible=sorted(set(rest.visible).union(*named)))
        answer = self._answer()
        for ease in (self._outline_faulty_tools, self._outline_all_tools, None):
            constraint = replace(rest, grammars=[self._grammar(each, answer) for each in formats])
            if not (fault := self._fault(constraint, SCHEMAS_AT_ONCE if self._outlines else 1)):
                return constraint
            if ease:
                ease(fault)
        assert fault
        param = "response_format" if answer else "tools"
        if fault != _TOO_SLOW and not self._fault(replace(constraint, opening=()), SCHEMAS_AT_ONCE):
            message = f"The last message cannot be continued in the format asked for: {fault}."
            raise RequestError(message, param=param)
        raise _refusal(param, fault)

    def _answer(self) -> Schema | None:
        if (given := self._chat.schema) is None:
            return None
        rigour: Rigour = "strict" if self._chat.strict else "loose"
        narrow, wide = (compilable(given, rigour, narrow=each) for each in (True, False))
        # Only the true branches of a oneOf can show that they exclude each other.
        doubtful = self._chat.strict and '"oneOf"' in _json(given)
        if not doubtful and not self._fault_of(narrow):
            return narrow
        if fault := self._fault_of(wide):
            raise _refusal("response_format", fault)
        return narrow if doubtful and not self._fault_of(narrow) else wide

    def _grammar(self, form: Format, answer: Schema | None) -> str:
        writer, holes = Writer(), dict[str, Node]()
        is_answer = any(tool is None for tool, _ in form.holes.values())
        custom = {} if is_answer else self._custom()
        unplaced = set(custom)
        for name, (tool, path) in form.holes.items():
            if tool in custom and not path:
                holes[name] = as_arguments(custom[tool], writer)
                unplaced.discard(tool)
            else:
                schema = answer if tool is None else self._part(tool, path)
                holes[name] = writer.define(f"%json {_json(schema)}")
        for tool in sorted(unplaced):
            plain = Gbnf(form.rules, dict(holes), writer).rule
            for name in form.rules.keys() & {f"tool-{tool}-arg-0", f"ling3-arg-{tool}-0"}:
                holes[name] = with_text(plain(name), plain, as_text(custom[tool], writer))
                if holes[name] != plain(name):
                    break
            else:
                self._outline(tool, "this model's format of calls has no place for its grammar")
        writer.add("start", writer.write("root", Gbnf(form.rules, holes, writer).rule))
        return "\n".join(writer.lines)

    def _custom(self) -> dict[int, str]:
        """The grammars of custom tools, by the tools' numbers."""
        tools = self._chat.tools[: len(self._outlines)]
        for number, tool in enumerate(tools):
            try:
                if tool.grammar:
                    as_text(tool.grammar, Writer())
            except (UnreadableError, RecursionError) as error:
                self._outline(number, str(error))
        return {
            n: tool.grammar
            for n, tool in enumerate(tools)
            if tool.grammar and n not in self._outlined
        }

    def _part(self, tool: int, path: Path) -> Schema:
        outline = self._outlines[tool]
        if tool in self._outlined:
            outline = Outline(outline.schema)
        if self._shallow:
            kind = outline.parts.get(path, {}).get("type") if path else "object"
            return compilable({"type": kind} if kind else {}, "advice")
        part = part_of(outline.parts[()], outline.parts.get(path, {}))
        return compilable(part if path else {"type": "object"} | part, "advice")

    def _outline_faulty_tools(self, _: str) -> None:
        for number in range(len(self._outlines)):
            if fault := self._fault_of(self._part(number, ())):
                self._outline(number, fault)
        for number, lark in self._custom().items():
            writer = Writer()
            writer.add("start", as_text(lark, writer))
            if fault := self._fault(Constraint(grammars=["\n".join(writer.lines)])):
                self._outline(number, fault)

    def _outline_all_tools(self, fault: str) -> None:
        self._shallow, self._outlined = True, set(range(len(self._outlines)))
        self.warnings = [f"the arguments of calls are held to no schema or grammar: {fault}"]

    def _outline(self, number: int, fault: str) -> None:
        if number not in self._outlined:
            self._outlined.add(number)
            name = self._chat.tools[number].name
            self.warnings.append(
                f"calls of the tool {name!r} are held only to its parameters' names and types, "
                f"and not to its schema or grammar: {fault}"
            )

    def _fault_of(self, schema: Schema) -> str | None:
        return self._fault(Constraint(grammars=[f"start: %json {_json(schema)}"]))

    def _fault(self, constraint: Constraint, schemas: int = 1) -> str | None:
        try:
            seconds = self._rehearse(constraint)
        except NativeError as error:
            return _reworded(str(error))
        return _TOO_SLOW if seconds > schemas * COMPILE_SECONDS else None


_TOO_SLOW = f"it takes more than the limit of {COMPILE_SECONDS} s of processor time. Simplify it"
_WORDING: Mapping[str, str] = {
    r"(?s)^at \d+\(\d+\): (failed to compile JSON schema: )?|\n *\d+ \|.*": "",
    r"Unimplemented keys: \[(.*)\]": r"\1 cannot be enforced. Leave it out",
    r"Unsatisfiable schema: ": "nothing fits it: ",
    r"^NoExtension.*": "nothing fits it",
    r"oneOf constraints are not supported.*": "oneOf cannot be enforced unless a type or a "
    "required constant tells its branches apart. Use anyOf",
    r"\s+": " ",
}


def _reworded(error: str) -> str:
    for theirs, ours in _WORDING.items():
        error = re.sub(theirs, ours, error)
    return error[:300]


def _refusal(param: str, fault: str) -> RequestError:
    code = "limit_exceeded" if fault == _TOO_SLOW else "invalid_schema"
    message = f"The schema of {param} cannot be compiled: {fault}."
    return RequestError(message, code=code, param=param)


def _json(value: object) -> str:
    return msgspec.json.encode(value).decode()
