"""Makes a chat's grammar: its template's format, with its schemas in the holes."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from stagemesh import Chat, RequestError
from stagemesh_llama.binding import NativeError
from stagemesh_llama.grammar.custom import UnreadableError, as_arguments, as_text, with_text
from stagemesh_llama.grammar.gbnf import Gbnf, named_tokens
from stagemesh_llama.grammar.outline import Outline, Path
from stagemesh_llama.grammar.rules import Node, Writer
from stagemesh_llama.grammar.schemas import Rigour, Schema, compilable, counts_keys, part_of
from stagemesh_llama.grammar.strict import Calls, UnenforcedError, argument_rules

COMPILE_SECONDS = 0.15
"""For one schema. The last stage compiles inside a frame, while the other sequences wait."""
SCHEMAS_AT_ONCE = 4
"""A request's tools may take as long as this many schemas."""
_BLIND_TRIGGER = ">>>(?!all)"
"""Functionary 3.2's. It is in the prompt and not in the grammar, so no call ever starts that."""


class Format(Struct, frozen=True):
    rules: dict[str, str]
    """GBNF, by name."""
    holes: dict[str, tuple[int | None, Path]]
    """The rules that are left out: a tool's number and a part of its outline, or the answer."""


class Thinking(Struct, frozen=True):
    """Where the answer's parser reads reasoning: see `native/grammar/thinking.cpp`."""

    start: str
    ends: Sequence[str]
    open: bool
    """The answer begins inside it."""
    repeats: bool
    """It may start again later. If not, it can start only where the answer does."""
    answer: str
    """If it repeats: the text that ends it and also begins an answer in words."""


class Constraint(Struct, frozen=True, kw_only=True):
    """What travels to the last stage: see `native/grammar/constraint.cpp`."""

    grammars: Sequence[str] = ()
    """In llguidance's dialect of Lark. The answer must fit one. They are followed side by side,
    because one lexer could not tell a JSON answer from a call that is bare JSON."""
    opening: Sequence[int] = ()
    """The end of the prompt, with which the grammar begins."""
    words: Sequence[str] = ()
    patterns: Sequence[str] = ()
    """If there are any words or patterns, the answer is free until it has one of them."""
    visible: Sequence[int] | None = None
    """The only control tokens that it may have. Others would be missing from its text."""
    thinking: Thinking | None = None
    """No word or pattern counts inside it, and `Sampling.reasoning_budget` ends it."""


Rehearse = Callable[[Constraint], float]
"""Compiles as the last stage will. It returns the seconds taken, or raises `NativeError`."""


class Compiler:
    def __init__(
        self,
        chat: Chat,
        outlines: Sequence[Outline],
        rehearse: Rehearse,
        param: str = "response_format",
    ) -> None:
        """`param` is the request's name for the answer's form."""
        self._param = param
        self._chat = chat
        self._outlines = outlines
        self._rehearse = rehearse
        self._outlined: set[int] = set()
        """Tools that are held only to their outlines."""
        self._shallow = False
        """Each hole has only its type, so that all share a few schemas."""
        self._narrow: dict[int, bool] = {}
        """For each strict tool: whether its objects get only the properties that they list."""
        self.warnings: list[str] = []

    def compile(self, formats: Sequence[Format], rest: Constraint) -> Constraint:
        """`rest` with a grammar for each of the formats."""
        if rest.visible is not None:
            named = (named_tokens(each.rules) for each in formats)
            rest = replace(rest, visible=sorted(set(rest.visible).union(*named)))
        answer = self._answer()
        for number, tool in enumerate(self._chat.tools[: len(self._outlines)]):
            if tool.strict and _BLIND_TRIGGER in rest.patterns:
                raise self._refused(number, "in this model's format only forced calls are checked")
            if tool.strict:
                whole = {"type": "object"} | self._outlines[number].parts[()]
                self._narrow[number] = self._narrows(
                    whole, "strict", partial(self._refused, number)
                )
        for ease in (self._outline_faulty_tools, self._outline_all_tools, None):
            constraint = replace(rest, grammars=[self._grammar(each, answer) for each in formats])
            if not (fault := self._fault(constraint, SCHEMAS_AT_ONCE if self._outlines else 1)):
                return constraint
            if ease:
                ease(fault)
        assert fault
        param = self._param if answer else "tools"
        if fault != _TOO_SLOW and not self._fault(replace(constraint, opening=()), SCHEMAS_AT_ONCE):
            message = f"The last message cannot be continued in the format asked for: {fault}."
            raise RequestError(message, param=param)
        if self._narrow:
            names = ", ".join(repr(self._chat.tools[number].name) for number in self._narrow)
            raise refusal_of("tools", fault, f"the strict tools {names} together")
        raise refusal_of(param, fault)

    def _answer(self) -> Schema | None:
        if (given := self._chat.schema) is None:
            return None
        rigour: Rigour = "strict" if self._chat.strict else "loose"
        narrow = self._narrows(given, rigour, partial(refusal_of, self._param))
        return compilable(given, rigour, narrow=narrow)

    def _narrows(self, given: Schema, rigour: Rigour, refusal: Callable[[str], Exception]) -> bool:
        """Whether it compiles when it is narrowed. It must do so one way or the other."""
        if rigour == "strict" and counts_keys(given):
            raise refusal("minProperties cannot be enforced. List the properties in required")
        narrow, wide = (compilable(given, rigour, narrow=each) for each in (True, False))
        # Only the true branches of a oneOf can show that they exclude each other.
        doubtful = rigour == "strict" and '"oneOf"' in _json(given)
        if not doubtful and not self._fault_of(narrow):
            return True
        if fault := self._fault_of(wide):
            raise refusal(fault)
        return doubtful and not self._fault_of(narrow)

    def _refused(self, tool: int, fault: str) -> RequestError:
        return refusal_of("tools", fault, f"the strict tool {self._chat.tools[tool].name!r}")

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
        plain = Gbnf(form.rules, dict(holes), writer).rule
        if self._narrow and not is_answer:
            holes |= self._strict_texts(Calls(plain, form.rules, form.holes), plain, writer)
        for tool in sorted(unplaced):
            for name in form.rules.keys() & argument_rules(tool, 0):
                holes[name] = with_text(plain(name), plain, as_text(custom[tool], writer))
                if holes[name] != plain(name):
                    break
            else:
                self._outline(tool, "this model's format of calls has no place for its grammar")
        writer.add("start", writer.write("root", Gbnf(form.rules, holes, writer).rule))
        return "\n".join(writer.lines)

    def _strict_texts(
        self, calls: Calls, plain: Callable[[str], Node], writer: Writer
    ) -> dict[str, Node]:
        """The rules of arguments that would otherwise be any text."""
        rules = {}
        for tool in self._narrow:
            try:
                for name, lark in calls.texts(tool, self._outlines[tool]).items():
                    rules[name] = with_text(plain(name), plain, as_text(lark, writer))
                    if rules[name] == plain(name):
                        raise UnenforcedError("this model's format of calls has no place for enum")
            except (UnenforcedError, UnreadableError) as error:
                raise self._refused(tool, str(error)) from None
        return rules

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
        strict = tool in self._narrow
        if tool in self._outlined:
            outline = Outline(outline.schema)
        if self._shallow and not strict:
            kind = outline.parts.get(path, {}).get("type") if path else "object"
            return compilable({"type": kind} if kind else {}, "advice")
        part = part_of(outline.parts[()], outline.parts.get(path, {}))
        part = part if path else {"type": "object"} | part
        return compilable(
            part, "strict" if strict else "advice", narrow=self._narrow.get(tool, True)
        )

    def _outline_faulty_tools(self, _: str) -> None:
        for number in range(len(self._outlines)):
            if number in self._narrow:
                continue
            if fault := self._fault_of(self._part(number, ())):
                self._outline(number, fault)
        for number, lark in self._custom().items():
            writer = Writer()
            writer.add("start", as_text(lark, writer))
            if fault := self._fault(Constraint(grammars=["\n".join(writer.lines)])):
                self._outline(number, fault)

    def _outline_all_tools(self, fault: str) -> None:
        self._shallow, self._outlined = True, set(range(len(self._outlines))) - self._narrow.keys()
        self.warnings = [f"tools that are not strict are held to no schema or grammar: {fault}"]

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
        return fault_in(constraint, self._rehearse, schemas)


def fault_in(constraint: Constraint, rehearse: Rehearse, schemas: int = 1) -> str | None:
    try:
        seconds = rehearse(constraint)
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


def refusal_of(param: str, fault: str, what: str = "") -> RequestError:
    code = "limit_exceeded" if fault == _TOO_SLOW else "invalid_schema"
    subject = "The grammar" if param == "grammar" else f"The schema of {what or param}"
    return RequestError(f"{subject} cannot be compiled: {fault}.", code=code, param=param)


def _json(value: object) -> str:
    return msgspec.json.encode(value).decode()
