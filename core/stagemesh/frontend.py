"""Frontends add HTTP routes, and services add tasks. Both see the node as a `Mesh`."""

from collections.abc import AsyncIterable, AsyncIterator, Callable, Coroutine, Sequence
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, Protocol

from msgspec import Struct

from stagemesh.backend import Progress
from stagemesh.callers import Limits, Usage
from stagemesh.errors import RequestError
from stagemesh.presets import Preset
from stagemesh.requests import Event, Request
from stagemesh.status import Status

if TYPE_CHECKING:
    from starlette.routing import BaseRoute


class Mesh(Protocol):
    """In a route it is that request's caller's: it shows and allows only what that caller may."""

    def status(self) -> Status: ...

    def usage(self, *, here: bool = False) -> Sequence[Usage]:
        """What each caller has used in the whole mesh or, with `here`, through this node."""

    def call(self, request: Request) -> AbstractAsyncContextManager[AsyncIterator[Event]]:
        """Run a request wherever its model is served. Leaving the block cancels it.

        Entering, or any step, may raise `RequestError`. Whatever is wrong with the request itself
        is raised before the first event.
        """

    async def pull(self, ref: str, progress: Progress) -> None:
        """Put a model into this node's store, or raise `UsageError`. Only for the operator."""

    async def create(self, preset: Preset, progress: Progress, file_name: str = "") -> list[str]:
        """As `mesh models create`. It returns sentences on what it has left out.

        `preset.model` is a name or a REF. For an upload, `file_name` gives its weights their id.
        This and the next three raise `UsageError`, and are only for the operator.
        """

    async def remove(self, name: str) -> None:
        """A preset, or a model of this node's store."""

    async def upload(self, sha256: str, data: AsyncIterable[bytes]) -> None:
        """Put a file into this node's store, if that is its hash."""

    async def uploaded(self, sha256: str) -> str | None:
        """That file's REF, if the store has it."""

    def invite_clients(
        self, limits: Limits, *, expires: float, ends: float, uses: int | None = None
    ) -> str:
        """A token for the `client` role, or `UsageError` if this node is no owner.

        It admits nodes until `expires`, and they are members until `ends`, in seconds since 1970.
        It is meant for strangers: the clients of all such tokens count as one against `limits`.
        Removing an owner or one of those clients makes it void sooner. Only for the operator.
        """

    def sign(self, message: bytes) -> bytes:
        """With this node's key, for `is_signed_by` and nothing else. Only for the operator."""


class FrontendSpec(Struct, frozen=True):
    name: str
    routes: Callable[[Mesh], Sequence["BaseRoute"]]
    public: tuple[str, ...] = ()
    """Paths that need no API key. They must reveal nothing about the mesh."""
    error: Callable[[RequestError], object] | None = None
    """The JSON body of an error on one of these routes, the runtime's own refusals included."""
    uploads: tuple[str, ...] = ()
    """The starts of paths that are the operator's, and that read a body of any size themselves."""


class ServiceSpec(Struct, frozen=True):
    name: str
    run: Callable[[Mesh], Coroutine[None, None, None]]
    """Starts once the node listens, and is cancelled when it stops."""


def is_signed_by(node: str, message: bytes, signature: bytes) -> bool:
    """Whether `Mesh.sign` made it, at the node with that id."""
    from stagemesh.signatures import FOR_PLUGINS, is_signed  # cryptography is slow to import

    try:
        return is_signed(bytes.fromhex(node), FOR_PLUGINS, message, signature)
    except ValueError:
        return False
