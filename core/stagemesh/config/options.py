"""How a setting is declared, and the flag, variable and key that follow from its declaration."""

from collections.abc import Callable, Iterator
from enum import Enum
from types import NoneType, UnionType
from typing import Any, Union, get_args, get_origin, get_type_hints

import msgspec
from msgspec import Struct


class Topic(Enum):
    """A heading in `--help` and in the manual."""

    MODEL = "Models"
    SAMPLING = "Sampling, for requests that set none"
    SPECULATION = "Speculation"
    HTTP = "HTTP API"
    MESH = "Peers"
    HARDWARE = "What this node lends"
    NODE = "This node"


class Option(Struct, frozen=True):
    """Put in a field's `Annotated`, this makes it a flag, a variable and a config key."""

    topic: Topic
    metavar: str
    help: str
    unset: str = ""
    """What happens without it, if the field's default does not say."""
    low: float | None = None
    high: float | None = None
    key: str = ""
    """Its path in the config file, if that is not the field's name."""
    alias: str = ""
    parse: Callable[[str], Any] | None = None
    """Reads its text, in place of the field's type. Raises `ValueError` with what it must be."""


class Setting(Struct, frozen=True):
    """A declared field."""

    name: str
    option: Option
    kind: Any
    """The type of one value."""
    many: bool
    default: Any
    table: str = ""
    """The table whose name is part of its flag, as in `--speculative-KEY`."""

    @property
    def keys(self) -> list[str]:
        names = filter(None, (self.option.key or self.name, self.option.alias))
        return [f"{self.table}.{name}".lstrip(".") for name in names]

    @property
    def flags(self) -> list[str]:
        names = filter(None, (self.name, self.option.alias))
        return ["--" + f"{self.table}_{name}".lstrip("_").replace("_", "-") for name in names]

    @property
    def negative_flags(self) -> list[str]:
        switch = self.kind is bool and not self.name.startswith("no_")
        return [flag.replace("--", "--no-") for flag in self.flags] if switch else []

    @property
    def bounds(self) -> str:
        low, high = self.option.low, self.option.high
        if low is None:
            return ""
        return f"at least {low:,}" if high is None else f"from {low:,} to {high:,}"

    @property
    def shown_default(self) -> str:
        if self.option.unset or self.default in (None, (), msgspec.NODEFAULT):
            return self.option.unset
        return {"True": "on", "False": "off"}.get(str(self.default), str(self.default))


def variable(flag: str) -> str:
    return "MESH_" + flag.removeprefix("--").replace("-", "_").upper()


def declared(shape: type[Struct], table: str = "") -> Iterator[Setting]:
    hints = get_type_hints(shape, include_extras=True)
    for field in msgspec.structs.fields(shape):
        match get_args(hints[field.name]):
            case (kind, Option() as option):
                if get_origin(kind) in (Union, UnionType):
                    (kind,) = set(get_args(kind)) - {NoneType}
                many = get_origin(kind) is tuple
                one = get_args(kind)[0] if many else kind
                yield Setting(field.name, option, one, many, field.default, table)
