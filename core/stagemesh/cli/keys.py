"""`mesh keys`."""

from datetime import datetime
from typing import Annotated, Any

import msgspec
from cyclopts import App, Parameter, validators
from msgspec import Struct

from stagemesh import UsageError
from stagemesh.callers import Limits
from stagemesh.cli.output import Json, err, out, print_json, printable, table
from stagemesh.cli.remote import DEFAULT_URL, StateDir, Url, connect, read, read_status, segment
from stagemesh.config.spelling import match
from stagemesh.runtime.accounts.keys import KeyStatus

keys = App(name="keys", help="Add, list and revoke API keys.")

Count = Annotated[int | None, Parameter(validator=validators.Number(gte=1), metavar="N")]


class _Listing(Struct):
    keys: list[KeyStatus]
    in_files: list[dict[str, Any]]


@keys.command
def add(
    name: str,
    /,
    *,
    admin: Annotated[bool, Parameter(show_default=False)] = False,
    parallel: Count = None,
    tokens_per_day: Count = None,
    model: Annotated[tuple[str, ...], Parameter(show_default=False, metavar="ID")] = (),
    url: Url = DEFAULT_URL,
    state_dir: StateDir = None,
) -> None:
    """Print a new key, which works at once at every owner's node. It cannot be shown again.

    From the first key on, the API needs one, on loopback too.

    Parameters
    ----------
    name
        What `mesh usage` and the log call it.
    admin
        It may do all that the operator may.
    parallel
        The most requests at once.
    tokens_per_day
        The most tokens of prompts and answers, from midnight UTC.
    model
        A model that it may use, or a preset. Repeatable. By default it may use all.
    """
    _check_text(name, *model)
    limits = Limits(parallel=parallel, tokens_per_day=tokens_per_day, models=model)
    with connect(url, state_dir) as client:
        status, first = read_status(client), not read(client, "/api/keys", _Listing).keys
        body = {"name": name, "admin": admin, "limits": msgspec.to_builtins(limits)}
        print(client.post("/api/keys", json=body).json()["key"])
    for unknown in (each for each in model if not match(each, status.names())):
        err.print(f"The mesh has no model {unknown!r} now. `mesh status` lists its models.")
    if first:
        err.print(
            "The API now needs a key, on loopback too. `mesh` on a node's machine needs none."
        )


@keys.command(name="list")
def list_keys(*, url: Url = DEFAULT_URL, state_dir: StateDir = None, json: Json = False) -> None:
    """List the keys and their limits, and then those in the node's key files."""
    with connect(url, state_dir) as client:
        listing = read(client, "/api/keys", _Listing)
    if json:
        print_json(listing.keys)
        return
    rows = table("name", "may", "added")
    for key in listing.keys:
        added = f"{datetime.fromtimestamp(key.created).astimezone():%Y-%m-%d}"
        rows.add_row(*map(printable, (key.name, _powers(key), added)))
    for each in listing.in_files:
        place = f"line {each['line']} of {each['file']}"
        rows.add_row(*map(printable, (each["name"], "manage" if each["admin"] else "ask", place)))
    out.print(rows if rows.row_count else "There are no keys. Add one with `mesh keys add NAME`.")


@keys.command
def revoke(name: str, /, *, url: Url = DEFAULT_URL, state_dir: StateDir = None) -> None:
    """Make a key useless at every node, and end its requests. Its counts stay.

    Parameters
    ----------
    name
        As `mesh keys list` shows it.
    """
    _check_text(name)
    with connect(url, state_dir) as client:
        client.delete(f"/api/keys/{segment(name)}")
    out.print(f"Revoked {printable(name)}.")


def _check_text(*names: str) -> None:
    """Bytes that are not of the terminal's encoding could not be sent."""
    for name in names:
        if not name.isprintable():
            raise UsageError(f"The name {name!r} is not printable text.")


def _powers(key: KeyStatus) -> str:
    if key.void or key.admin:
        return "nothing: the node that made it was removed" if key.void else "manage"
    limits = key.limits
    bounds = [
        f"ask {' or '.join(limits.models)}".strip(),
        limits.parallel and f"{limits.parallel:,} at once",
        limits.tokens_per_day and f"{limits.tokens_per_day:,} tokens a day",
    ]
    return ", ".join(str(each) for each in bounds if each)
