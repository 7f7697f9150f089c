"""A board is a place where meshes list themselves for strangers.

It carries listings, and proves which node wrote each. The core decides what goes into one, renews
it, and takes nothing else in it on trust.
"""

from collections.abc import Callable, Sequence
from typing import Protocol

from msgspec import Struct


class Listing(Struct, frozen=True, kw_only=True):
    node: str
    """The id of the owner that publishes it."""
    name: str
    token: str
    """An invitation for the `client` role, which names the models and the limits."""
    expires: int
    """Seconds since 1970."""


class Board(Protocol):
    """Each method raises `LinkError` if the board cannot be reached or refuses, in bounded time."""

    async def post(self, listing: Listing, sign: Callable[[bytes], bytes]) -> None:
        """In place of that node's last one. `sign` is the node's `Mesh.sign`."""

    async def withdraw(self, sign: Callable[[bytes], bytes]) -> None: ...

    async def read(self) -> Sequence[Listing]:
        """Those that their `node` has signed, up to a bounded number and size."""


class BoardSpec(Struct, frozen=True):
    name: str
    schemes: tuple[str, ...]
    """Of the URLs that it takes."""
    open: Callable[[str], Board]
    """Called only for a URL that the user gave. It does no I/O, and may raise `UsageError`."""
