"""`mesh discover`, and what `mesh client --public` does."""

import socket
import time
from collections.abc import Callable
from typing import Annotated

import anyio
import structlog
from cyclopts import Parameter
from msgspec.structs import replace

from stagemesh.cli.flags import configured
from stagemesh.cli.output import Json, err, out, print_json, table
from stagemesh.config.settings import NodeSettings
from stagemesh.errors import UsageError, first_error
from stagemesh.runtime.listed.finding import Found, find, open_boards
from stagemesh.runtime.plugins import Plugins

RETRY_SECONDS = 30.0
WARNING = (
    "Strangers run this mesh. They will read your prompts, see your address and choose the "
    "answers. Send nothing private, and let no program act on an answer unchecked."
)

log = structlog.get_logger()


@configured()
def discover(
    settings: NodeSettings,
    plugins: Plugins,
    relays: Annotated[list[str], Parameter(name="RELAY", json_list=False)],
    /,
    *,
    json: Json = False,
) -> None:
    """Show the meshes that are listed for anyone to use. It contacts none of them.

    Parameters
    ----------
    relays
        A Nostr relay, such as `wss://relay.example.org`, or several.
    """
    found = anyio.run(find, open_boards(relays, plugins))
    if json:
        print_json([_row(each) for each in found])
    elif not found:
        err.print("No mesh is listed there.")
    else:
        rows = table("Id", "Name", "Models", ">At once", ">Tokens a day")
        for each in found:
            counts = each.limits.parallel, each.limits.tokens_per_day
            limits = (f"{count:,}" if count else "any" for count in counts)
            rows.add_row(each.id[:16], each.name, ", ".join(each.limits.models) or "any", *limits)
        out.print(rows)


def _row(found: Found) -> dict[str, object]:
    return {
        "id": found.id,
        "name": found.name,
        "models": found.limits.models,
        "parallel": found.limits.parallel,
        "tokens_per_day": found.limits.tokens_per_day,
        "expires": found.expires,
        "relay": found.relay,
    }


def visit(
    settings: NodeSettings, plugins: Plugins, run: Callable[[NodeSettings, Plugins], None]
) -> None:
    """Run a client of one listed mesh after another, until it is stopped."""
    from stagemesh.runtime.listed.joining import MeshLostError, Visitor

    if settings.name == socket.gethostname():
        settings = replace(settings, name="guest")
    visitor = Visitor(settings, plugins)
    found = anyio.run(visitor.pick)
    while True:
        if settings.log_format == "json":
            log.warning(WARNING, name=found.name, id=found.id)
        else:  # whatever the log's level
            err.print(
                f"Joining {found.id[:16]}, listed as {found.name!r}.\n{WARNING}", soft_wrap=True
            )
        try:
            with visitor.visit(found) as node:
                return run(*node)
        except Exception as errors:
            if not isinstance(error := first_error(errors), MeshLostError):
                raise
            log.warning("the listed mesh was lost; looking again", reason=str(error))
        while True:
            try:
                found = anyio.run(visitor.pick)
                break
            except UsageError as error:
                log.warning("no mesh found; still trying", reason=str(error))
                time.sleep(RETRY_SECONDS)
