"""Each kind of tool that a client runs, offered to the model as a plain function."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any, Literal

import structlog
from msgspec import Struct

from stagemesh import RequestError, Tool
from stagemesh_openai import free_form
from stagemesh_openai.errors import unsupported

log = structlog.get_logger()


class Definition(Struct):
    name: str = ""
    description: str | None = None
    parameters: dict[str, Any] | None = None
    format: free_form.Format | None = None


class ToolEntry(Definition):
    """Chat completions nest the definition, and responses do not."""

    type: str = "function"
    function: Definition | None = None
    custom: Definition | None = None
    namespace: str | None = None
    tools: "list[ToolEntry] | None" = None
    execution: str | None = None

    @property
    def definition(self) -> Definition:
        return self.function or self.custom or self

    def origin(self, namespace: str | None = None) -> "Origin":
        name = self.type if self.type == "tool_search" else self.definition.name
        return Origin(self.type, name, namespace or self.namespace or "")

    @property
    def callable(self) -> bool:
        """False for a tool that only OpenAI's servers run, or that only its models know."""
        searches = self.type == "tool_search" and self.execution == "client"
        return searches or self.type in ("function", "custom")


class Allowed(Struct):
    mode: Literal["auto", "required"] = "auto"
    tools: list[ToolEntry] | None = None


class NamedChoice(ToolEntry):
    """One tool, or a list of them. Again, only chat completions nest it."""

    allowed_tools: Allowed | None = None
    mode: Literal["auto", "required"] = "auto"


ToolChoice = Literal["auto", "none", "required"] | NamedChoice | None


class Origin(Struct, frozen=True):
    """A tool, as the client knows it."""

    kind: str
    name: str
    namespace: str = ""


class Toolbox:
    """One request's tools, and the way between the model's names for them and the client's."""

    def __init__(self, entries: Sequence[ToolEntry] | None) -> None:
        self._tools: dict[Origin, Tool] = {}
        self._origins: dict[str, Origin] = {}
        self._hosted: list[str] = []
        for index, entry in enumerate(entries or ()):
            if entry.callable and (not entry.origin().name or entry.origin().name in self._origins):
                param = f"tools[{index}]"
                raise RequestError(f"{param} needs a name that no other tool has.", param=param)
            if entry.callable:  # a tool outside the namespaces has first claim to its name
                self._origins[entry.origin().name] = entry.origin()
        self.add(entries or ())

    def add(self, entries: Iterable[ToolEntry]) -> list[Origin]:
        """Returns those that are offered. A tool that is already here takes its new definition."""
        offered = []
        for entry in entries:
            grouped = entry.type == "namespace"
            # What a namespace is for is said once, with its first tool.
            heading = ": ".join(filter(None, (entry.name, entry.description)))
            for member in (entry.tools or ()) if grouped else (entry,):
                if member.callable:
                    offered.append(member.origin(entry.name if grouped else None))
                    self._offer(member, offered[-1], f"[{heading}] " if grouped else "")
                    heading = entry.name
                else:
                    self._hosted.append(member.type)
                    _warn_once(member.type[:64])
        return offered

    def name_of(self, origin: Origin) -> str:
        """The model's name for a tool: its own if that is free, as instructions use that one."""
        if origin in self._tools:
            return self._tools[origin].name
        name = origin.name
        while origin.namespace and name in self._origins:
            name = f"{origin.namespace}__{name}"
        return name

    def origin_of(self, name: str) -> Origin:
        return self._origins.get(name) or Origin("function", name)

    def fields(self, choice: ToolChoice, parallel: bool | None) -> dict[str, Any]:
        """The fields of a `Chat` that concern tools."""
        origins, mode = list(self._tools), choice or "auto"
        if isinstance(choice, NamedChoice):
            if choice.type == "allowed_tools":
                allowed = choice.allowed_tools or choice
                mode, named = allowed.mode, allowed.tools or []
            else:
                mode, named, parallel = "required", [choice], False
            chosen = {origin for entry in named for origin in self._named_by(entry)}
            origins = [origin for origin in origins if origin in chosen]
        if mode == "required" and not origins and self._hosted:
            why = f"it forces {self._hosted[-1]}, and this server runs no tools"
            raise unsupported("tool_choice", why)
        return {
            "tools": tuple(self._tools[origin] for origin in origins),
            "tool_choice": mode,
            "parallel_tool_calls": parallel is not False,
        }

    def _named_by(self, entry: ToolEntry) -> list[Origin]:
        wanted = entry.origin()
        if wanted in self._tools:
            return [wanted]
        if entry.type == "namespace":
            found = [origin for origin in self._tools if origin.namespace == wanted.name]
        elif entry.type in ("function", "custom"):
            found = [
                origin
                for origin in self._tools
                if origin.name == wanted.name and wanted.namespace in ("", origin.namespace)
            ]
        else:
            self._hosted.append(entry.type)
            return []
        if not found:
            message = f"tool_choice names {wanted.name!r}, which is not in tools."
            raise RequestError(message, param="tool_choice")
        return found

    def _offer(self, entry: ToolEntry, origin: Origin, heading: str) -> None:
        given, name = entry.definition, self.name_of(origin)
        description = heading + (given.description or "")
        self._origins[name] = origin
        if entry.type == "custom":
            self._tools[origin] = free_form.tool(name, description, given.format)
        else:
            self._tools[origin] = Tool(name, description, given.parameters or {})


@lru_cache(maxsize=64)
def _warn_once(kind: str) -> None:
    log.warning("a tool that only OpenAI's service has is left out of requests", type=kind)
