"""Prepares a JSON schema for llguidance, which compiles it.

Nothing here widens an answer's schema, except where the request is not strict.
"""

import re
from collections.abc import Callable
from typing import Any, Literal

Schema = dict[str, Any]
Rigour = Literal["strict", "loose", "advice"]
"""`loose` leaves `uniqueItems` unchecked and reads `oneOf` as `anyOf`. `advice` is for tools that
are not strict, and skips what cannot be enforced: agents send schemas that they did not write."""

_BY_NAME = {"properties", "patternProperties", "$defs", "definitions"}
_BRANCHES = {"anyOf", "oneOf", "allOf", "$ref"}
_NESTED = {"items", "prefixItems", "additionalItems", "additionalProperties"} | _BRANCHES - {"$ref"}
_SHAPES = {"properties", "patternProperties", "additionalProperties", "required", "items"}
_FORMATS = (
    *("date-time", "time", "date", "duration"),
    *("email", "hostname", "ipv4", "ipv6", "uuid", "uri"),
)
_NO_EFFECT = {
    "uniqueItems": False,
    "propertyNames": {"type": "string"},
    "minProperties": 0,
    "dependencies": {},
}
_LARGEST = 10**18
"""llguidance's bounds overflow at 2**63."""
_NOT_REGULAR = re.compile(r"\(\?<?[=!]|\\[1-9bB]")
_SPACE = r" |\n{1,2}[ \t]{0,40}"
"""Between two parts of the JSON. With no bound, a model can write spaces for ever."""


def compilable(schema: Schema, rigour: Rigour, *, narrow: bool = True) -> Schema:
    """With `narrow`, an object that lists its properties gets no others, as its author expects."""
    narrow = narrow and not _intersects(schema)

    def edit(node: Schema) -> Schema:
        node = _enforceable(node, rigour)
        node = _narrowed(node) if narrow else node
        return node if rigour == "advice" else _restated(node)

    options = {
        "whitespace_pattern": _SPACE,
        "lenient": rigour == "advice",
        # Narrowed branches can exclude each other though the true ones do not.
        "coerce_one_of": rigour != "strict" or narrow,
    }
    rewritten: Schema = _rewritten(schema, edit)
    return rewritten | {"x-guidance": options}


def part_of(whole: Schema, part: Schema) -> Schema:
    """`part` as a schema of its own, whose references to the rest of `whole` still lead there."""
    moved = False

    def move(node: Schema) -> Schema:
        nonlocal moved
        if not str(node.get("$ref")).startswith("#"):
            return node
        moved = True
        return node | {"$ref": "#/$defs/whole" + node["$ref"][1:]}

    alone = part if part is whole else _rewritten(part, move)
    return alone | {"$defs": {"whole": _rewritten(whole, move)}} if moved else alone


def is_checked_format(name: object) -> bool:
    return name in _FORMATS or bool(re.fullmatch("uuid[1-8]", str(name)))


def counts_keys(schema: Schema) -> bool:
    """Whether it needs several keys of a map. A grammar would count one that is repeated."""
    found = False

    def look(node: Schema) -> Schema:
        nonlocal found
        least, required = node.get("minProperties"), node.get("required")
        named = len(required) if isinstance(required, list) else 0
        found |= isinstance(least, int | float) and least > named + 1
        return node

    _rewritten(schema, look)
    return found


def _rewritten(given: Any, edit: Callable[[Schema], Schema]) -> Any:
    if isinstance(given, list):
        return [_rewritten(each, edit) for each in given]
    if not isinstance(given, dict):
        return given
    node = dict(given)
    for key, value in given.items():
        if key in _NESTED:
            node[key] = _rewritten(value, edit)
        elif key in _BY_NAME and isinstance(value, dict):
            node[key] = {name: _rewritten(each, edit) for name, each in value.items()}
    return edit(node)


def _intersects(schema: Schema) -> bool:
    """Whether two parts describe one value, so that neither lists all of its properties."""
    found = False

    def look(node: Schema) -> Schema:
        nonlocal found
        parts = len(node.keys() & _BRANCHES) + bool(node.keys() & _SHAPES)
        found |= parts > 1 or (isinstance(every := node.get("allOf"), list) and len(every) > 1)
        return node

    _rewritten(schema, look)
    return found


def _enforceable(node: Schema, rigour: Rigour) -> Schema:
    for key in node.keys() & _NO_EFFECT.keys():
        if node[key] == _NO_EFFECT[key] or (key == "uniqueItems" and rigour != "strict"):
            del node[key]
    # To the standard a format is only a note, and pydantic invents its own.
    if re.fullmatch("uuid[1-8]", str(node.get("format"))):
        version = node["format"][-1]
        node["format"] = "uuid"
        node.setdefault("pattern", f"^.{{14}}{version}.{{4}}[89ab]")
    elif node.get("format") not in _FORMATS:
        node.pop("format", None)
    if rigour == "advice" and _NOT_REGULAR.search(str(node.get("pattern"))):
        del node["pattern"]
    for key in ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum"):
        if isinstance(bound := node.get(key), int | float):
            node[key] = min(bound, _LARGEST) if "aximum" in key else max(bound, -_LARGEST)
    return node


def _narrowed(node: Schema) -> Schema:
    properties, required = node.get("properties"), node.get("required", [])
    if "items" in node or "prefixItems" in node:
        node.setdefault("type", "object" if "properties" in node else "array")
    if isinstance(properties, dict) and isinstance(required, list):
        node.setdefault("type", "object")
        if properties.keys() >= set(map(str, required)) and "minProperties" not in node:
            node.setdefault("additionalProperties", False)
    return node


def _restated(node: Schema) -> Schema:
    """Says in keywords that llguidance has which properties may or must come together."""
    conditions: list[Any] = []
    if not isinstance(node.get("allOf", []), list):
        return node
    match node.get("not"):
        case {"not": twice, **rest} if not rest:
            conditions.append(twice)
            del node["not"]
        case negated if names := _only_requires(negated):
            conditions.append(_lacks_one_of(names))
            del node["not"]
    for key in ("dependencies", "dependentRequired", "dependentSchemas"):
        for name, then in (node.pop(key) if isinstance(node.get(key), dict) else {}).items():
            needed = {"required": then} if isinstance(then, list) else then
            conditions.append({"anyOf": [{"properties": {name: False}}, needed]})
    branches = node.get("oneOf")
    if isinstance(branches, list) and branches and all(sets := [*map(_only_requires, branches)]):
        alone = [
            [{"required": own}, *map(_lacks_one_of, sets[:index] + sets[index + 1 :])]
            for index, own in enumerate(sets)
        ]
        conditions.append({"anyOf": [{"allOf": each} for each in alone]})
        del node["oneOf"]
    if conditions:
        node["allOf"] = [*node.pop("allOf", []), *conditions]  # last, to keep the properties' order
    return node


def _only_requires(node: Any) -> list[str]:
    match node:
        case {"required": [*names], **rest} if rest.keys() <= {"title", "description"}:
            return [name for name in names if isinstance(name, str)]
    return []


def _lacks_one_of(names: list[str]) -> Schema:
    return {"type": "object", "anyOf": [{"properties": {name: False}} for name in names]}
