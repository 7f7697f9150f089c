"""Which store a command means: this machine's, that of the node at `--url`, or a member's."""

import os
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path
from typing import Annotated, Any, TypeVar

import httpx
import msgspec
from cyclopts import Parameter
from msgspec import Struct

from stagemesh.cli.flags import configure, flags_for, with_flags
from stagemesh.cli.output import printable
from stagemesh.cli.remote import DEFAULT_URL, connect, segment
from stagemesh.config.installed import Plugins
from stagemesh.config.settings import NodeSettings
from stagemesh.errors import MeshError, UsageError
from stagemesh.runtime.managing.commands import Command, Report, heed
from stagemesh.runtime.managing.site import Site
from stagemesh.runtime.progress import show_progress
from stagemesh.runtime.weights.store import ModelStore

Member = Annotated[
    str | None,
    Parameter(help="Have this member of the node's mesh do it: a name or an id.", metavar="NODE"),
]
_Url = Annotated[
    str | None,
    Parameter(
        help="Use the store of the node with this API, as MESH_URL does too. Its key is read from "
        "MESH_API_KEY.",
        metavar="URL",
    ),
]

T = TypeVar("T")
Function = Callable[..., Awaitable[T]]


class Place(Struct, frozen=True):
    settings: NodeSettings
    plugins: Plugins
    url: str | None
    """None for the store on this machine, which needs no node."""
    node: str | None

    @property
    def on(self) -> str:
        """For the end of a sentence."""
        return f" on {self.node or self.url}" if self.url else ""

    async def run(self, command: Command, returns: type[T]) -> T:
        if self.url:
            return ask(self.url, self.node, command, returns)
        site = Site(self.settings, self.plugins, ModelStore(self.settings.cache_dir))
        with show_progress() as progress:
            result = await command.run(site, progress)
        assert isinstance(result, returns)
        return result


def at_a_store(*names: str) -> Callable[[Function[T]], Function[T]]:
    """As `configured`, for `command(place, ...)`. It adds `--url`, `--node` and `--cache-dir`."""
    parameters = flags_for("cache_dir", *names)

    def decorate(command: Function[T]) -> Function[T]:
        async def bind(
            *arguments: Any,
            url: str | None = None,
            node: str | None = None,
            config: Path | None = None,
            **keywords: Any,
        ) -> T:
            flags = {name: keywords.pop(name, None) for name in parameters if name != "config"}
            url = _url(url, node, flags["cache_dir"] is not None)
            return await command(
                Place(*configure(flags, config), url, node), *arguments, **keywords
            )

        return with_flags(bind, command, 1, {"url": _Url, "node": Member} | parameters)

    return decorate


def _url(url: str | None, node: str | None, has_folder: bool) -> str | None:
    """A flag wins over the variable."""
    if url is not None and not url.strip():
        raise UsageError("--url is empty. Give it a value.")
    if url is None and node is None:
        return None if has_folder else os.environ.get("MESH_URL", "").strip() or None
    if has_folder:
        raise UsageError("A node has its own store. Leave out --cache-dir, or --url and --node.")
    return url or os.environ.get("MESH_URL", "").strip() or DEFAULT_URL


def ask(url: str, node: str | None, command: Command, returns: type[T]) -> T:
    """Have the node at `url` run it, or pass it on to that member."""
    if node is not None and not node.strip():
        raise UsageError("--node is empty. Give it a value.")
    path, body = "/api/manage" + (f"/{segment(node)}" if node else ""), msgspec.to_builtins(command)
    with (
        connect(url) as client,
        client.stream("POST", path, json=body) as response,
        show_progress() as shown,
    ):

        def progress(what: str, done: int, total: int) -> None:
            shown(printable(what), done, total)

        reports = msgspec.json.Decoder[Report](Report)
        try:
            for line in _lines(response):
                if (result := heed(reports.decode(line), progress)) is not None:
                    return msgspec.convert(result, returns)
        except msgspec.DecodeError as error:
            raise MeshError(f"The answer of {node or url} cannot be read: {error}.") from error
        except MeshError as error:
            raise type(error)(printable(str(error))) from None
    raise MeshError(f"{url} stopped before it had finished. Run the command again.")


def _lines(response: httpx.Response) -> Iterator[bytes]:
    """httpx's own would also break at characters that JSON leaves in a string, such as U+2028."""
    rest = b""
    for chunk in response.iter_bytes():
        *lines, rest = (rest + chunk).split(b"\n")
        yield from filter(None, lines)
