"""Who asks, what they may ask for, and what they have used."""

from collections.abc import Iterable
from enum import StrEnum, auto
from typing import Annotated

from msgspec import Meta, Struct

Positive = Annotated[int, Meta(ge=1, le=2**53)]
ModelName = Annotated[str, Meta(min_length=1, max_length=256)]


class Role(StrEnum):
    """A node's standing in its mesh."""

    OWNER = auto()
    WORKER = auto()
    """It computes the stages that it is given."""
    CLIENT = auto()
    """It asks."""


class Limits(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Of a key or a client node. Each holds for the whole mesh, and is no limit if it is unset."""

    parallel: Positive | None = None
    """Requests at once."""
    tokens_per_day: Positive | None = None
    """Of prompts and answers together, from midnight UTC."""
    models: Annotated[tuple[ModelName, ...], Meta(max_length=64)] = ()
    """Ids, aliases or presets, in any letter case."""

    def allows(self, model: str, aliases: Iterable[str] = ()) -> bool:
        allowed = {name.casefold() for name in self.models}
        return not allowed or any(name.casefold() in allowed for name in (model, *aliases))


class Caller(Struct, frozen=True, kw_only=True):
    id: str
    """For `Request.caller`. A key that replaces another has a new one."""
    name: str
    """What the log and `Usage` call it."""
    account: str
    """What its limits and counts go by. That is its name, unless it can change that itself."""
    operator: bool = False
    limits: Limits = Limits()


class Usage(Struct, frozen=True, kw_only=True):
    name: str
    requests: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0
    tokens_today: int = 0
    """What counts against `Limits.tokens_per_day`."""
    active: int = 0
    """Requests that have not ended."""
