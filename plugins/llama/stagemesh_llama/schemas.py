"""Rewrites a JSON schema into the part of the standard that llama.cpp compiles faithfully.

What cannot be enforced is refused in an answer's schema. In a tool's it stays, as advice to the
model: agents send the schemas of tools that they did not write, and check the arguments anyway.
"""

import re
from typing import Any

from stagemesh import RequestError

MAX_OPTIONAL_PROPERTIES = 128
"""In one object. llama.cpp's cost grows faster than the square of their number."""

_MAX_REPEATS = 2000
"""The longest run that a llama.cpp grammar counts."""

_SCHEMAS_BY_NAME = ("properties", "$defs", "definitions")
_SCHEMAS = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")
_BOUNDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}
_UNENFORCED = {
    *("not", "if", "contains", "uniqueItems", "multipleOf", "minProperties", "maxProperties"),
    *("patternProperties", "propertyNames", "dependentRequired", "dependentSchemas"),
}
_ROOT = "whole-schema"


def compilable(schema: dict[str, Any], param: str, *, strict: bool) -> dict[str, Any]:
    rewriter = _Rewriter(param, strict)
    rewritten: dict[str, Any] = rewriter.rewrite(schema, "#")
    # llama.cpp follows only references to a part of the schema.
    return rewritten | {_ROOT: rewritten} if rewriter.refers_to_root else rewritten


class _Rewriter:
    def __init__(self, param: str, strict: bool) -> None:
        self._param = param
        self._strict = strict
        self.refers_to_root = False

    def rewrite(self, given: Any, path: str) -> Any:
        if isinstance(given, list):
            return [self.rewrite(each, f"{path}/{index}") for index, each in enumerate(given)]
        if not isinstance(given, dict):
            return {} if given is True else given
        schema = dict(given)
        for key, value in given.items():
            if key in _SCHEMAS_BY_NAME and isinstance(value, dict):
                schema[key] = {
                    name: self.rewrite(each, f"{path}/{key}/{name}")
                    for name, each in value.items()
                    if each is not False
                }
            elif key in _SCHEMAS and not (key == "additionalProperties" and value is True):
                schema[key] = self.rewrite(value, f"{path}/{key}")
        if schema.get("$ref") == "#":
            schema["$ref"], self.refers_to_root = f"#/{_ROOT}", True
        if isinstance(pattern := schema.get("pattern"), str):
            if plain := plain_pattern(pattern):
                schema["pattern"] = plain
            else:
                self._unenforced("pattern", path)
                schema["regex"] = schema.pop("pattern")
        self._check(schema, path)
        return schema

    def _check(self, schema: dict[str, Any], path: str) -> None:
        kind = schema.get("type")
        kinds = [str(each) for each in kind] if isinstance(kind, list) else [str(kind)]
        if len(set(kinds)) < len(kinds):
            raise self._refusal(path, "names a type twice")
        for key in sorted(schema.keys() & _UNENFORCED):
            if schema[key] not in (False, {"type": "string"}) or key == "not":
                self._unenforced(key, path)
        for key in sorted(schema.keys() & _BOUNDS):
            if "number" in kinds:
                self._unenforced(f"{key} on a number that is not an integer", path)
            elif _is_number(schema[key]) and abs(schema[key]) >= 2**63 - 1:
                del schema[key]  # llama.cpp writes no integer that long, and would overflow

        for low, high in (
            ("minimum", "maximum"),
            ("minLength", "maxLength"),
            ("minItems", "maxItems"),
        ):
            least, most = schema.get(low), schema.get(high)
            if _is_number(least) and _is_number(most) and schema[low] > schema[high]:
                raise self._refusal(path, f"has {low} above {high}, so nothing fits it")
            if low != "minimum" and _is_number(least) and schema[low] > _MAX_REPEATS:
                raise self._refusal(path, f"has {low} above the limit of {_MAX_REPEATS}")

        properties, required = schema.get("properties"), schema.get("required")
        needed = set(map(str, required)) if isinstance(required, list) else set()
        if (
            isinstance(properties, dict)
            and len(properties.keys() - needed) > MAX_OPTIONAL_PROPERTIES
        ):
            raise self._refusal(path, f"has over {MAX_OPTIONAL_PROPERTIES} optional properties")

    def _unenforced(self, what: str, path: str) -> None:
        if self._strict:
            raise self._refusal(path, f"has {what}, which cannot be enforced. Leave it out")

    def _refusal(self, path: str, problem: str) -> RequestError:
        message = f"The schema of {self._param} cannot be compiled: {path} {problem}."
        return RequestError(message, code="invalid_schema", param=self._param)


def _is_number(value: object) -> bool:
    return isinstance(value, int | float)


_NEEDS_ESCAPING = r'"\\\x00-\x1f'
"""llama.cpp matches a pattern against a string's JSON, which these would break."""
_SETS = {"d": "0-9", "w": "0-9A-Za-z_", "s": " "}
_ELEMENT = re.compile(
    r"(?P<repeat>[*+?]|\{\d{1,3}(?:,\d{0,3})?\})\??"
    r"|\[(?P<negated>\^?)(?P<members>(?:\\.|[^]\\])+)\]"
    r"|\\(?P<set>[dwsDWS])"
    r"""|\(\?:|\((?!\?)|\\u[0-9a-fA-F]{4}|\\[^\w"\\\n]|[^]\\[({}^$"\x00-\x1f]"""
)


def plain_pattern(pattern: str) -> str | None:
    """A pattern that llama.cpp reads, and whose matches all match this one, if there is one."""
    body = pattern.removeprefix("^")
    body = body if body.endswith("\\$") else body.removesuffix("$")
    elements = list(_ELEMENT.finditer(body))
    if sum(len(element[0]) for element in elements) < len(body):
        return None
    try:
        plain = "".join(map(_plain_element, elements))
        re.compile(plain)
    except (ValueError, re.error, RecursionError):
        return None
    before = "" if pattern.startswith("^") else f"[^{_NEEDS_ESCAPING}]*"
    after = "" if pattern.endswith(body + "$") else f"[^{_NEEDS_ESCAPING}]*"
    return f"^{before}({plain}){after}$" if before or after else f"^{plain}$"


def _plain_element(element: re.Match[str]) -> str:
    text = element[0]
    if members := element["members"]:
        members = re.sub(r"\\(.)", _plain_member, members)
        if element["negated"]:
            return f"[^{_NEEDS_ESCAPING}{members}]"
        if re.search(f"[{members}]", '"\\\n'):
            raise ValueError(members)
        return f"[{members}]"
    if name := element["set"]:
        return (
            f"[{_SETS[name]}]" if name.islower() else f"[^{_NEEDS_ESCAPING}{_SETS[name.lower()]}]"
        )
    if text == ".":
        return f"[^{_NEEDS_ESCAPING}]"
    if len(text) == 2 and text[0] == "\\" and text[1] not in "$^.[]()|{}*+?":
        return text[1]
    return element["repeat"] or text


def _plain_member(escape: re.Match[str]) -> str:
    character = escape[1]
    if character in _SETS:
        return _SETS[character]
    if character in "nrtux":
        return escape[0]
    if character.isalnum() or not character.isascii():
        raise ValueError(character)
    return f"\\x{ord(character):02x}"
