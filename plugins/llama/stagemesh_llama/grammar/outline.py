"""What llama.cpp is told of a tool's parameters: their names and types, which shape a call.

Its own schema compiler refuses much of the standard, and takes exponential time on some of it.
"""

from typing import Any
from urllib.parse import unquote

from stagemesh_llama.grammar.schemas import Schema

Path = tuple[str | int, ...]
"""From a tool's parameters: a property's name, an alternative's number, or -1 for the items."""

_DEPTH = 12
_NODES = 1000
"""Past either limit, a value may be anything."""
_TYPES = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}


class Outline:
    def __init__(self, parameters: Schema) -> None:
        self._whole = parameters
        self.parts: dict[Path, Schema] = {}
        """The true schema at each path of the outline."""
        self.schema = self._draw(parameters, ()) if parameters else {}
        if parameters and self.schema.get("type") != "object":
            self.schema = {"type": "object"}
        self.parts[()] = parameters or {"properties": {}}

    def _draw(self, given: Any, path: Path) -> Schema:
        self.parts[path] = given if isinstance(given, dict) else {}
        node = self._resolved(given)
        if len(path) > _DEPTH or (len(path) > 1 and len(self.parts) > _NODES):
            return {}
        kinds = _kinds(node)
        options = node.get("anyOf") or node.get("oneOf")
        if len(kinds) > 1:
            options = [node | {"type": kind} for kind in kinds]
        if len(kinds) != 1 and isinstance(options, list):
            return {"anyOf": [self._draw(each, (*path, n)) for n, each in enumerate(options)]}
        if kinds == ["array"]:
            return {"type": "array", "items": self._draw(node.get("items"), (*path, -1))}
        if kinds == ["object"] and isinstance(properties := node.get("properties"), dict):
            required = node.get("required")
            return {
                "type": "object",
                "properties": {
                    name: self._draw(each, (*path, name))
                    for name, each in properties.items()
                    if each is not False
                },
                "required": required if isinstance(required, list) else [],
                "additionalProperties": bool(node.get("additionalProperties", False) is not False),
            }
        return {"type": kinds[0]} if kinds else {}

    def _resolved(self, node: Any) -> Schema:
        for _ in range(_DEPTH):
            if not isinstance(node, dict):
                break
            if isinstance(ref := node.get("$ref"), str):
                node = self.target(ref)
            elif isinstance(every := node.get("allOf"), list) and every and not _kinds(node):
                node = every[0]
            else:
                return node
        return {}

    def target(self, ref: str) -> Any:
        node: Any = self._whole if ref.startswith("#") else None
        for step in unquote(ref).split("/")[1:]:
            if isinstance(node, list):
                node = {str(index): each for index, each in enumerate(node)}
            key = step.replace("~1", "/").replace("~0", "~")
            node = node.get(key) if isinstance(node, dict) else None
        return node


def _kinds(node: Schema) -> list[str]:
    named = node.get("type")
    if named is None:
        values = [node["const"]] if "const" in node else node.get("enum")
        if isinstance(values, list):
            named = [_TYPES[type(value)] for value in values]
        elif "properties" in node:
            named = "object"
        elif "items" in node:
            named = "array"
        elif node.keys() & {"pattern", "minLength", "maxLength", "format"}:
            named = "string"
    return [
        kind for kind in _TYPES.values() if kind in (named if isinstance(named, list) else [named])
    ]
