"""What it takes to hold a strict tool to all of its schema in a template's format of calls.

Where the arguments are one JSON object, the schema fills one hole. In a format of tags, the format
itself names the arguments, those that are JSON are holes, and a string is free text.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import msgspec

from stagemesh_llama.grammar.outline import Outline, Path
from stagemesh_llama.grammar.rules import Node, refs
from stagemesh_llama.grammar.schemas import Schema, is_checked_format

Holes = Mapping[str, tuple[int | None, Path]]

_LOGIC = {"not", "if", "allOf", "oneOf", "$ref"}
_OF_OBJECTS = {
    *("anyOf", "enum", "const", "patternProperties", "propertyNames", "unevaluatedProperties"),
    *("minProperties", "maxProperties", "dependencies", "dependentRequired", "dependentSchemas"),
}
_OF_STRINGS = {"minLength", "maxLength", "pattern"}
_ASSERTIONS = _LOGIC | _OF_OBJECTS | _OF_STRINGS | {"type", "properties", "required"}
_DEPTH = 12
_SHAPELESS = "this model's format of calls does not hold arguments to a schema"


class UnenforcedError(Exception):
    """A call in this format could break the schema."""


class Calls:
    """One format's rules, as far as an answer can reach them."""

    def __init__(self, rule: Callable[[str], Node], rules: Mapping[str, str], holes: Holes) -> None:
        self._rule = rule
        self._rules = rules
        self._holes = holes
        self._reached = self._reach("root")

    def texts(self, tool: int, outline: Outline) -> dict[str, str]:
        """Lark for each argument that needs less than free text, by the name of its rule."""
        if (tool, ()) in self._holes_in(self._reached):
            return {}
        whole = _resolved(outline.parts[()], outline)
        properties = outline.schema.get("properties", {})
        if keywords := whole.keys() & (_LOGIC | _OF_OBJECTS):
            raise UnenforcedError(f"this model's format of calls cannot enforce {min(keywords)}")
        if not properties.keys() >= set(map(str, whole.get("required", []))):
            raise UnenforcedError("it requires a property that it does not describe")
        # Another rule may take a call of any name, with any arguments.
        if "tool-undeclared" in self._reached or not (properties or self._is_closed(tool)):
            raise UnenforcedError(_SHAPELESS)
        texts = {}
        for index, name in enumerate(properties):
            if not (rules := argument_rules(tool, index) & self._reached):
                raise UnenforcedError(_SHAPELESS)
            (rule,) = rules
            if (tool, (name,)) in self._holes_in(inside := self._reach(rule)):
                continue
            # Only the parsers of these rules read the word as null, and not as a string.
            nulls = any(each.endswith("-arg-string") for each in inside)
            if lark := _text(outline.parts[name,], outline, name, nulls=nulls):
                texts[rule] = lark
        return texts

    def _reach(self, start: str) -> set[str]:
        found, unread = {start}, [start]
        for name in unread:
            new = set(refs(self._rule(name))) - found
            found |= new
            unread += new
        return found

    def _holes_in(self, names: set[str]) -> set[tuple[int | None, Path]]:
        return {self._holes[name] for name in names & self._holes.keys()}

    def _is_closed(self, tool: int) -> bool:
        """Whether it has a rule of its own, in which no free text fits."""
        own = {f"tool-{tool}", f"ling3-tool-{tool}"} & self._reached
        bodies = (self._rules.get(name, "") for rule in own for name in self._reach(rule))
        return bool(own) and not any(re.search(r"\[\^|!<\[", body) for body in bodies)


def argument_rules(tool: int, argument: int) -> set[str]:
    """llama.cpp's names for one argument in a format of tags."""
    return {f"tool-{tool}-arg-{argument}", f"ling3-arg-{tool}-{argument}"}


def _text(given: Schema, outline: Outline, name: str, *, nulls: bool) -> str:
    """Lark for an argument that is written as it is. Empty if any text fits the schema."""
    words: list[str] = []
    free = nullable = False
    for option in _options(given, outline, 0):
        kinds = option.get("type", [])
        kinds = set(map(str, kinds)) if isinstance(kinds, list) else {str(kinds)}
        values = [option["const"]] if "const" in option else option.get("enum")
        keywords = option.keys() & (_LOGIC | _OF_STRINGS | {"anyOf"})
        if is_checked_format(option.get("format")):
            keywords.add("format")
        if keywords:
            raise UnenforcedError(_as_text(name, min(keywords)))
        if isinstance(values, list) and all(map(_can_be_written, values)):
            words += (v for v in values if v is not None and (not kinds or "string" in kinds))
            nullable = nullable or (None in values and (not kinds or "null" in kinds))
        elif values is not None:
            raise UnenforcedError(_as_text(name, "these values"))
        elif kinds - {"string", "null"} or (not kinds and option.keys() & _ASSERTIONS):
            raise UnenforcedError(_as_text(name, "types other than string and null"))
        else:
            free, nullable = free or kinds != {"null"}, nullable or "null" in kinds
    words += ["null"] * (nullable and nulls)
    if not (free or words):
        raise UnenforcedError(_as_text(name, "these values"))
    return "" if free else "start: " + " | ".join(msgspec.json.encode(w).decode() for w in words)


def _can_be_written(value: object) -> bool:
    """A parser may strip a text, and ends it at a closing tag."""
    return value is None or (isinstance(value, str) and value == value.strip() and "<" not in value)


def _as_text(name: str, what: str) -> str:
    return f"this model does not write {name!r} as JSON, so {what} cannot be enforced"


def _options(given: Any, outline: Outline, depth: int) -> Iterator[Schema]:
    node = _resolved(given, outline)
    if _only(node, "anyOf") and isinstance(node["anyOf"], list) and depth < 2:
        for each in node["anyOf"]:
            yield from _options(each, outline, depth + 1)
    else:
        yield node


def _resolved(node: Any, outline: Outline) -> Schema:
    """Through references that add nothing to what they refer to."""
    for _ in range(_DEPTH):
        if not isinstance(node, dict):
            break
        if _only(node, "$ref"):
            node = outline.target(str(node["$ref"]))
        elif _only(node, "allOf") and isinstance(node["allOf"], list) and len(node["allOf"]) == 1:
            node = node["allOf"][0]
        else:
            break
    return node if isinstance(node, dict) else {} if node is True else {"not": {}}


def _only(node: Schema, keyword: str) -> bool:
    return node.keys() & _ASSERTIONS == {keyword}
