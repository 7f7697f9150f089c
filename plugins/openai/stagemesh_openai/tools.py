"""Each kind of tool that a client runs, offered to the model as a plain function."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, Literal

import structlog
from msgspec import Struct

from stagemesh import RequestError, Tool, check_count
from stagemesh_openai import free_form
from stagemesh_openai.errors import unsupported

log = structlog.get_logger()

MAX_NAME = 256
"""Characters, with its namespace. That is written into each of a namespace's tools."""


class Definition(Struct):
    name: str = ""
    description: str | None = None
    parameters: dict[str, Any] | None = None
    format: free_form.Format | None = None
    strict: bool | None = None


class ToolEntry(Definition):
    """Chat completions nest the definition, and responses do not."""

    type: str = "function"
    function: Definition | None = None
    custom: Definition | None = None
    namespace: str | None = None
    tools: "list[ToolEntry] | None" = None
    execution: str | None = None
    allowed_callers: list[str] | None = None

    @property
    def definition(self) -> Definition:
        return self.function or self.custom or self

    def origin(self, namespace: str | None = None) -> "Origin":
        name = self.type if self.type == "tool_search" else self.definition.name
        return Origin(self.type, name, namespace or self.namespace or "")

    @property
    def callable(self) -> bool:
        """False for a tool that only OpenAI's servers run or call, or that only its models know."""
        searches = self.type == "tool_search" and self.execution == "client"
        direct = not self.allowed_callers or "direct" in self.allowed_callers
        return direct and (searches or self.type in ("function", "custom"))


class _Change(Struct):
    definition: ToolEntry | None = None
    reference: ToolEntry | None = None


class ToolUpdate(Struct):
    replace: list[_Change] | None = None
    add: list[_Change] | None = None
    remove: list[ToolEntry] | None = None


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
        self._removed: set[Origin] = set()
        self._handled = 0
        check_count("tools", len(entries or ()), "tools")
        for index, entry in enumerate(entries or ()):
            if entry.callable and (not entry.origin().name or entry.origin().name in self._origins):
                param = f"tools[{index}]"
                raise RequestError(f"{param} needs a name that no other tool has.", param=param)
            if entry.callable:  # a tool outside the namespaces has first claim to its name
                self._origins[entry.origin().name] = entry.origin()
        self.add(entries or ())

    def add(self, entries: Sequence[ToolEntry]) -> list[Origin]:
        """Returns those that are offered. A tool that is already here takes its new definition."""
        offered = []
        for entry in entries:
            self._count(1 + len(entry.tools or ()))
            _check_name(entry.name)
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

    def update(self, given: ToolUpdate) -> None:
        """A tool that is removed keeps its name, which earlier calls have."""
        if given.replace is not None:
            self._count(len(self._tools))
            self._removed = set(self._tools)
        for entry in given.remove or ():
            self._removed.update(self._named_by(entry, "input"))
        for change in (*(given.replace or ()), *(given.add or ())):
            self._count(1)
            if change.definition:
                self.add([change.definition])
            if change.reference:
                self._removed.difference_update(self._named_by(change.reference, "input"))

    def name_of(self, origin: Origin) -> str:
        """The model's name for a tool: its own if that is free, as instructions use that one."""
        if origin in self._tools:
            return self._tools[origin].name
        name = origin.name
        while origin.namespace and name in self._origins:
            _check_name(name := f"{origin.namespace}__{name}")
        return name

    def origin_of(self, name: str) -> Origin:
        return self._origins.get(name) or Origin("function", name)

    def fields(self, choice: ToolChoice, parallel: bool | None) -> dict[str, Any]:
        """The fields of a `Chat` that concern tools."""
        origins = [origin for origin in self._tools if origin not in self._removed]
        mode = choice or "auto"
        if isinstance(choice, NamedChoice):
            if choice.type == "allowed_tools":
                allowed = choice.allowed_tools or choice
                mode, named = allowed.mode, allowed.tools or []
            else:
                mode, named, parallel = "required", [choice], False
            check_count("tools", len(named), "tool_choice")
            chosen = {origin for entry in named for origin in self._named_by(entry, "tool_choice")}
            origins = [origin for origin in origins if origin in chosen]
        if mode == "required" and not origins and self._hosted:
            why = f"it forces {self._hosted[-1]}, and this server runs no tools"
            raise unsupported("tool_choice", why)
        if mode == "auto" and self._hosted and not self._tools:
            # With nothing else to call, a model would make up what the tool had found.
            raise unsupported("tools", f"it has only {self._hosted[-1]}, which this server lacks")
        return {
            "tools": tuple(self._tools[origin] for origin in origins),
            "tool_choice": mode,
            "parallel_tool_calls": parallel is not False,
        }

    def _named_by(self, entry: ToolEntry, param: str) -> list[Origin]:
        wanted = entry.origin()
        self._count(1)
        if wanted in self._tools:
            return [wanted]
        self._count(len(self._tools) // 2)  # the search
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
            message = f"{param} names {wanted.name[:MAX_NAME]!r}, which is not in tools."
            raise RequestError(message, param=param)
        return found

    def _count(self, entries: int) -> None:
        """A history may define the same tools again and again."""
        self._handled += entries
        check_count("parts", self._handled, "tools")

    def _offer(self, entry: ToolEntry, origin: Origin, heading: str) -> None:
        given, name = entry.definition, self.name_of(origin)
        description = heading + (given.description or "")
        _check_name(name)
        self._origins[name] = origin
        self._removed.discard(origin)
        if entry.type == "custom":
            self._tools[origin] = free_form.tool(name, description, given.format)
        else:
            parameters = given.parameters or {}
            self._tools[origin] = Tool(name, description, parameters, strict=bool(given.strict))
        check_count("tools", len(self._tools), "tools")


def _check_name(name: str) -> None:
    if len(name) > MAX_NAME:
        message = f"The name {name[:40]!r}... is over the limit of {MAX_NAME} characters."
        raise RequestError(message, code="limit_exceeded", param="tools")


@lru_cache(maxsize=64)
def _warn_once(kind: str) -> None:
    log.warning("a tool that only OpenAI's service has is left out of requests", type=kind)
